//! The same service on Verbline: each HTTP/2 connection is one stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Handle;
use tokio_stream::StreamExt;
use tonic::transport::server::Connected;
use tonic::transport::{Channel, Endpoint, Server};
use verbline::{ByteStream, Node, Peer};

use crate::Failure;
use crate::service::{Depot, DepotServer};

/// A quarter of one chunk, to show back-pressure at work. The default window is faster.
pub const WINDOW: usize = 16 << 10;

fn start_node() -> Result<Node, verbline::Error> {
    Node::builder().stream_window(WINDOW).send_backlog(WINDOW).start_on(&Handle::current())
}

/// Returns the address that it serves at.
pub fn serve() -> Result<String, Failure> {
    let node = start_node()?;
    let incoming = node.listener("grpc")?.into_incoming().map(|stream| stream.map(Accepted));
    let address = node.listen("127.0.0.1:0")?;
    tokio::spawn(Server::builder().serve_with_incoming(DepotServer::new(Depot), incoming));
    Ok(address.to_string())
}

pub async fn connect(address: &str) -> Result<Channel, Failure> {
    let peer = start_node()?.peer(address);
    let connector = tower::service_fn(move |_| {
        let opening = peer.open("grpc");
        async { opening.await.map(|stream| TokioIo::new(ByteStream::from(stream))) }
    });
    Ok(Endpoint::try_from(format!("http://{address}"))?.connect_with_connector(connector).await?)
}

/// tonic wants a trait of its own on what it serves, and only a type of this crate can have it.
struct Accepted(ByteStream);

impl Connected for Accepted {
    /// Handlers find it in `request.extensions()`.
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.0.peer().clone()
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
