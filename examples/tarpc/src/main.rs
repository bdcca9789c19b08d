//! One tarpc service, on TCP and on Verbline: `cargo run -p example-tarpc`. Only `over_tcp.rs` and
//! `over_verbline.rs` differ.

mod over_tcp;
mod over_verbline;
mod service;

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Failure> {
    let client = over_tcp::connect(over_tcp::serve().await?).await?;
    println!("on TCP, 500 calls add up to {}", service::add_up(client).await?);
    let client = over_verbline::connect(over_verbline::serve().await?).await?;
    println!("on Verbline, 500 calls add up to {}", service::add_up(client).await?);
    Ok(())
}
