//! The service as tonic's own manual would start it.

use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};

use crate::Failure;
use crate::service::{Depot, DepotServer};

/// Returns the address that it serves at.
pub fn serve() -> Result<String, Failure> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    let address = incoming.local_addr()?;
    tokio::spawn(Server::builder().serve_with_incoming(DepotServer::new(Depot), incoming));
    Ok(address.to_string())
}

pub async fn connect(address: &str) -> Result<Channel, Failure> {
    Ok(Endpoint::try_from(format!("http://{address}"))?.connect().await?)
}
