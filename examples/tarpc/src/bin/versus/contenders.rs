//! The servers and clients that are compared. Verbline has its default settings, and tarpc its best.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tarpc::context::{self, Context};
use tarpc::serde_transport::Transport as Framed;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use verbline::{ByteStream, Node, Peer, Transport};

use crate::Failure;

pub const SIZE: usize = 32;
type Payload = [u8; SIZE];

#[tarpc::service]
pub trait Echo {
    async fn echo(payload: Payload) -> Payload;
}

#[derive(Clone)]
struct Echoer;

impl Echo for Echoer {
    async fn echo(self, _: Context, payload: Payload) -> Payload {
        payload
    }
}

/// How a tarpc server runs its handlers. Which is faster depends on the load, so both are measured.
#[derive(Clone, Copy)]
enum Handlers {
    Spawned,
    InPlace,
}

fn attend(stream: impl AsyncRead + AsyncWrite + Send + 'static, handlers: Handlers) {
    let channel = BaseChannel::with_defaults(Framed::from((stream, Bincode::default())));
    let responses = channel.execute(Echoer.serve());
    match handlers {
        Handlers::Spawned => {
            tokio::spawn(responses.for_each(|it| async { drop(tokio::spawn(it)) }))
        }
        Handlers::InPlace => tokio::spawn(responses.for_each(|it| it)),
    };
}

/// Starts every server. Returns the addresses of the two tarpc servers and of the two nodes.
pub async fn serve() -> Result<Vec<SocketAddr>, Failure> {
    let mut addresses = Vec::new();
    for handlers in [Handlers::Spawned, Handlers::InPlace] {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        addresses.push(listener.local_addr()?);
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).expect("it is a TCP socket");
                attend(socket, handlers);
            }
        });
    }
    // A node each, or the one for shared memory would also be polling sockets.
    for _ in [Transport::Shm, Transport::Tcp] {
        let node = Node::builder().start_on(&Handle::current())?;
        node.serve("echo", |request| async { Ok(request.into_body()) })?;
        let mut incoming = node.listener("tarpc")?.into_incoming();
        addresses.push(node.listen("127.0.0.1:0")?);
        tokio::spawn(async move {
            while let Some(Ok(stream)) = incoming.next().await {
                attend(stream, Handlers::InPlace);
            }
        });
    }
    Ok(addresses)
}

#[derive(Clone)]
pub enum Client {
    /// Its context is made once, which spares it a look at the clock and at the current span.
    Tarpc(EchoClient, Context),
    Verbline(Peer),
}

impl Client {
    fn tarpc(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let transport = Framed::from((stream, Bincode::default()));
        let mut context = context::current();
        context.deadline = Instant::now() + Duration::from_secs(24 * 3600);
        Self::Tarpc(EchoClient::new(Default::default(), transport).spawn(), context)
    }

    pub async fn echo(&self, payload: Payload) -> Result<(), Failure> {
        let right = match self {
            Self::Tarpc(client, context) => client.echo(*context, payload).await? == payload,
            Self::Verbline(peer) => peer.call("echo", payload.to_vec()).await? == payload[..],
        };
        if right { Ok(()) } else { Err("a reply differs from its request".into()) }
    }
}

pub struct Contender {
    pub rpc: &'static str,
    pub transport: &'static str,
    /// The best of these counts.
    pub variants: Vec<Client>,
}

/// The first is the one that the others are compared with.
pub async fn connect(addresses: &[SocketAddr]) -> Result<Vec<Contender>, Failure> {
    let &[spawned, in_place, shm, tcp] = addresses else {
        return Err("the server process did not start".into());
    };
    let mut sockets = Vec::new();
    for address in [spawned, in_place] {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        sockets.push(Client::tarpc(socket));
    }
    let node = |transport| Node::builder().transport(transport).start_on(&Handle::current());
    let (shm, tcp) = (node(Transport::Shm)?.peer(shm), node(Transport::Tcp)?.peer(tcp));
    let carried = Client::tarpc(ByteStream::from(shm.open("tarpc").await?));
    tcp.connect().await?;
    let contender = |rpc, transport, variants| Contender { rpc, transport, variants };
    Ok(vec![
        contender("tarpc", "tcp", sockets),
        contender("verbline", "shm", vec![Client::Verbline(shm)]),
        contender("verbline", "tcp", vec![Client::Verbline(tcp)]),
        contender("tarpc", "verbline-shm", vec![carried]),
    ])
}
