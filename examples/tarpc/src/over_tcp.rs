//! The service as tarpc's own manual would start it.

use std::net::SocketAddr;

use futures_util::StreamExt;
use tarpc::serde_transport::tcp;
use tarpc::tokio_serde::formats::Bincode;

use crate::Failure;
use crate::service::{TallyClient, Totals};

pub async fn serve() -> Result<SocketAddr, Failure> {
    let mut incoming = tcp::listen("127.0.0.1:0", Bincode::default).await?;
    let (address, totals) = (incoming.local_addr(), Totals::default());
    tokio::spawn(async move {
        while let Some(Ok(transport)) = incoming.next().await {
            totals.attend(transport);
        }
    });
    Ok(address)
}

pub async fn connect(address: SocketAddr) -> Result<TallyClient, Failure> {
    let transport = tcp::connect(address, Bincode::default).await?;
    Ok(TallyClient::new(Default::default(), transport).spawn())
}
