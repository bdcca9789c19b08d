//! A server and a client in one process.

use verbline::{Error, Node};

fn main() -> Result<(), Error> {
    let server = Node::builder().start()?;
    server.serve("echo", |request| async move { Ok(request.into_body()) })?;
    let address = server.listen("127.0.0.1:0")?;

    let peer = Node::builder().start()?.peer(address);
    println!("{:?}", peer.call("echo", "hi").wait()?);
    Ok(())
}
