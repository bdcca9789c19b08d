//! A decoder has a prefill node write two pages of a KV cache straight into its memory.

use verbline::{Access, Batch, Descriptor, Error, Node};

const PAGE: usize = 1 << 20;

fn main() -> Result<(), Error> {
    let prefill = Node::builder().start()?;
    let cache = prefill.region(8 * PAGE)?;
    cache.write(5 * PAGE..6 * PAGE)?.fill(5);
    cache.write(2 * PAGE..3 * PAGE)?.fill(2);
    prefill.serve("fetch", move |request| {
        let cache = cache.clone();
        async move {
            let pages = Descriptor::from_bytes(request.body())?;
            let batch = Batch::new().write(&cache, 5 * PAGE..6 * PAGE, &pages, 0).write(
                &cache,
                2 * PAGE..3 * PAGE,
                &pages,
                PAGE,
            );
            request.peer().transfer(batch).await?;
            Ok("done")
        }
    })?;
    let address = prefill.listen("127.0.0.1:0")?;

    let decoder = Node::builder().start()?;
    let (peer, pages) = (decoder.peer(address), decoder.region(2 * PAGE)?);
    let grant = peer.grant(&pages, .., Access::Write).wait()?;
    let fetched = peer.call("fetch", grant.descriptor().to_bytes()).wait();
    grant.revoke()?; // whatever became of the call, nothing changes the pages from here on
    fetched?;

    let bytes = pages.read(..)?;
    println!("received pages {} and {}", bytes[0], bytes[PAGE]);
    Ok(())
}
