//! One gRPC service, unary and streaming, on TCP and on Verbline. Only `over_tcp.rs` and
//! `over_verbline.rs` differ.
//!
//! `cargo run -p example-tonic -- [MEBIBYTES]` streams that much each way; the default is 64.

mod over_tcp;
mod over_verbline;
mod service;

use tonic::transport::Channel;

type Failure = Box<dyn std::error::Error + Send + Sync>;

async fn exercise(name: &str, channel: Channel, mebibytes: u32) -> Result<(), Failure> {
    println!("{}", service::greet(channel.clone(), name).await?);
    service::swap(channel, mebibytes).await?;
    println!("  streamed {mebibytes} MiB each way, and checked every byte");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Failure> {
    let mebibytes = std::env::args().nth(1).map_or(Ok(64), |text| text.parse());
    let mebibytes = mebibytes.map_err(|_| "the argument must be a whole number of mebibytes")?;
    exercise("TCP", over_tcp::connect(&over_tcp::serve()?).await?, mebibytes).await?;
    let name = format!("Verbline with a window of {} KiB", over_verbline::WINDOW >> 10);
    exercise(&name, over_verbline::connect(&over_verbline::serve()?).await?, mebibytes).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn calls_statuses_and_streams_are_the_same_on_both() -> Result<(), Failure> {
        let tcp = over_tcp::connect(&over_tcp::serve()?).await?;
        for channel in [tcp, over_verbline::connect(&over_verbline::serve()?).await?] {
            let (swapped, greeted, refused) = tokio::join!(
                service::swap(channel.clone(), 16),
                service::greet(channel.clone(), "Ada"),
                service::greet(channel, ""),
            );
            swapped?;
            assert_eq!(greeted?, "hello, Ada");
            assert_eq!(refused.unwrap_err().code(), tonic::Code::InvalidArgument);
        }
        Ok(())
    }
}
