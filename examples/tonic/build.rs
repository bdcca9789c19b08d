//! Describes the service in Rust, so that the build needs no protoc.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name, route, message: &str| {
        let method = Method::builder().name(name).route_name(route);
        let message = format!("crate::service::{message}");
        method.input_type(&message).output_type(&message).codec_path("tonic_prost::ProstCodec")
    };
    let service = Service::builder()
        .name("Depot")
        .package("example")
        .method(method("greet", "Greet", "Text").build())
        .method(method("swap", "Swap", "Chunk").client_streaming().server_streaming().build());
    Builder::new().build_transport(false).compile(&[service.build()]);
}
