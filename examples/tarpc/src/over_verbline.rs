//! The same service on Verbline: each of tarpc's connections is one stream.

use std::net::SocketAddr;

use futures_util::StreamExt;
use tarpc::serde_transport::Transport;
use tarpc::tokio_serde::formats::Bincode;
use tokio::runtime::Handle;
use verbline::{ByteStream, Node};

use crate::Failure;
use crate::service::{TallyClient, Totals};

pub async fn serve() -> Result<SocketAddr, Failure> {
    let node = Node::builder().start_on(&Handle::current())?;
    let mut incoming = node.listener("tally")?.into_incoming();
    let (address, totals) = (node.listen("127.0.0.1:0")?, Totals::default());
    tokio::spawn(async move {
        while let Some(Ok(stream)) = incoming.next().await {
            totals.attend(Transport::from((stream, Bincode::default())));
        }
    });
    Ok(address)
}

pub async fn connect(address: SocketAddr) -> Result<TallyClient, Failure> {
    let stream = Node::builder().start_on(&Handle::current())?.peer(address).open("tally").await?;
    let transport = Transport::from((ByteStream::from(stream), Bincode::default()));
    Ok(TallyClient::new(Default::default(), transport).spawn())
}
