//! A two-way stream: the server answers each line with a running total, until the client finishes.

use std::time::Duration;

use verbline::{Error, Node};

fn main() -> Result<(), Error> {
    let server = Node::builder().start()?;
    server.serve_stream("total", |_, stream| async move {
        let mut total = 0;
        while let Some(line) = stream.recv().await? {
            total += str::from_utf8(&line)?.parse::<i64>()?;
            stream.send(total.to_string()).await?;
        }
        Ok(())
    })?;
    let peer = Node::builder().start()?.peer(server.listen("127.0.0.1:0")?);

    // Any executor will do.
    futures_lite::future::block_on(async {
        let stream = peer.open("total").await?;
        for number in ["1", "20", "300"] {
            stream.send(number).await?;
        }
        stream.finish();
        while let Some(total) = stream.recv().await? {
            println!("{total:?}");
        }
        println!("abandoned {}", server.shutdown(Duration::from_secs(1)).await);
        Ok(())
    })
}
