//! A gRPC service and its client. Nothing here knows what carries them.

use std::sync::LazyLock;

use prost::bytes::Bytes;
use tokio_stream::{Stream, StreamExt};
use tonic::codegen::BoxStream;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};

use self::depot_client::DepotClient;
pub use self::depot_server::DepotServer;

include!(concat!(env!("OUT_DIR"), "/example.Depot.rs"));

const CHUNK_LEN: usize = 64 << 10;
const CHUNKS_IN_A_MIB: u64 = (1 << 20) / CHUNK_LEN as u64;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Text {
    #[prost(string, tag = "1")]
    pub text: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Chunk {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
}

#[derive(Clone, Copy, Debug)]
enum Direction {
    Up,
    Down,
}

/// Each chunk is cut from another place in a mebibyte of noise, so both ends know its every byte.
fn chunk(direction: Direction, number: u64) -> Chunk {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
        let mut noise = vec![0; 1 << 20];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise.into()
    });
    let mut random = fastrand::Rng::with_seed(2 * number + direction as u64);
    let start = random.usize(..NOISE.len() - CHUNK_LEN);
    Chunk { number, data: NOISE.slice(start..start + CHUNK_LEN) }
}

fn chunks(direction: Direction, count: u64) -> impl Stream<Item = Chunk> {
    tokio_stream::iter((0..count).map(move |number| chunk(direction, number)))
}

async fn check(direction: Direction, count: u64, mut from: Streaming<Chunk>) -> Result<(), Status> {
    for number in 0..=count {
        if from.message().await? != (number < count).then(|| chunk(direction, number)) {
            return Err(Status::data_loss(format!("chunk {number} going {direction:?} is wrong")));
        }
    }
    Ok(())
}

pub struct Depot;

#[tonic::async_trait]
impl depot_server::Depot for Depot {
    type SwapStream = BoxStream<Chunk>;

    async fn greet(&self, request: Request<Text>) -> Result<Response<Text>, Status> {
        match request.into_inner().text.as_str() {
            "" => Err(Status::invalid_argument("a name is needed")),
            name => Ok(Response::new(Text { text: format!("hello, {name}") })),
        }
    }

    /// Sends as many chunks as it is sent, without waiting for them, and then its verdict on those.
    async fn swap(
        &self,
        request: Request<Streaming<Chunk>>,
    ) -> Result<Response<Self::SwapStream>, Status> {
        let count = request.metadata().get("chunks").and_then(|it| it.to_str().ok()?.parse().ok());
        let count = count.ok_or_else(|| Status::invalid_argument("say how many `chunks`"))?;
        let checking = tokio::spawn(check(Direction::Up, count, request.into_inner()));
        let verdict =
            tokio_stream::once(checking).then(|checking| checking).filter_map(|checked| {
                checked.unwrap_or_else(|panic| Err(Status::from_error(panic.into()))).err().map(Err)
            });
        Ok(Response::new(Box::pin(chunks(Direction::Down, count).map(Ok).chain(verdict))))
    }
}

pub async fn greet(channel: Channel, name: &str) -> Result<String, Status> {
    Ok(DepotClient::new(channel).greet(Text { text: name.into() }).await?.into_inner().text)
}

/// Streams that much each way at once. It fails unless both ends have found every byte right.
pub async fn swap(channel: Channel, mebibytes: u32) -> Result<(), Status> {
    let count = u64::from(mebibytes) * CHUNKS_IN_A_MIB;
    let mut request = Request::new(chunks(Direction::Up, count));
    request.metadata_mut().insert("chunks", count.into());
    check(Direction::Down, count, DepotClient::new(channel).swap(request).await?.into_inner()).await
}
