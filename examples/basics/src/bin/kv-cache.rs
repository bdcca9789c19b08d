//! Moves a prompt's KV cache from a prefill node to a decode node, with regions.
//!
//! The prompt's pages are scattered over both nodes' pools. Only descriptors travel in messages:
//! the decode node READs each page straight into its place.
//!
//! A stream frames the transfer, and its handler holds the grants. If the decode node gives up or
//! dies, the handler is dropped, and that revokes them too.

use std::ops::Range;
use std::time::Duration;

use verbline::{Access, Batch, Descriptor, ErrorKind, HandlerError, Node, Peer, Region, Stream};

const PAGE_LEN: usize = 64 << 10;
const POOL_PAGES: usize = 128;
const PROMPT_PAGES: usize = 24;
const BATCH_PAGES: usize = 8;
const PROMPT: &str = "Explain queue pairs";

fn main() -> Result<(), HandlerError> {
    let prefill_node = Node::builder().start()?;
    let pool = prefill_node.region(POOL_PAGES * PAGE_LEN)?;
    prefill_node.serve_stream("prefill", move |_, stream| prefill(pool.clone(), stream))?;
    let address = prefill_node.listen("127.0.0.1:0")?;

    let decode_node = Node::builder().start()?;
    decode(&decode_node.region(POOL_PAGES * PAGE_LEN)?, &decode_node.peer(address))
}

async fn prefill(pool: Region, stream: Stream) -> Result<(), HandlerError> {
    let prompt = stream.recv().await?.ok_or("the stream has no prompt")?;
    let slots = allocate(37);
    println!("prefill: granting slots {slots:?}");

    // A grant for each page keeps the peer out of the other prompts' pages between them, and lets
    // it read the first while the last is being computed.
    let mut grants = Vec::new();
    for (page, &slot) in slots.iter().enumerate() {
        pool.write(bytes_of(slot))?.copy_from_slice(&compute(&prompt, page));
        let grant = stream.peer().grant(&pool, bytes_of(slot), Access::Read).await?;
        stream.send(grant.descriptor().to_bytes()).await?;
        grants.push(grant);
    }
    let refusal = pool.write(bytes_of(slots[0])).expect_err("a granted page cannot change");
    assert_eq!(refusal.kind(), ErrorKind::InUse);
    println!("prefill: cannot reuse a granted page: {refusal}");

    // A READ that races a revocation fails the connection, so wait for the peer to finish.
    while stream.recv().await?.is_some() {}
    for (grant, &slot) in grants.into_iter().zip(&slots) {
        grant.revoke()?;
        pool.write(bytes_of(slot))?.fill(0);
    }
    println!("prefill: revoked {} grants, and cleared their pages", slots.len());
    Ok(())
}

fn decode(pool: &Region, prefill: &Peer) -> Result<(), HandlerError> {
    let stream = prefill.open("prefill").timeout(Duration::from_secs(60)).wait()?;
    stream.send(PROMPT).wait()?;

    let slots = allocate(11);
    for slots in slots.chunks(BATCH_PAGES) {
        let mut batch = Batch::new();
        for &slot in slots {
            let descriptor = stream.recv().wait()?.ok_or("a page is missing")?;
            batch = batch.read(pool, bytes_of(slot), &Descriptor::from_bytes(&descriptor)?, 0);
        }
        prefill.transfer(batch).wait()?;
        println!("decode:  read a batch into slots {slots:?}");
    }
    stream.finish();
    while stream.recv().wait()?.is_some() {} // it ends once the handler has returned

    for (page, &slot) in slots.iter().enumerate() {
        assert!(*pool.read(bytes_of(slot))? == compute(PROMPT.as_bytes(), page), "page {page}");
    }
    let transport = prefill.info().expect("it has connected").transport;
    println!("decode:  verified {} pages of {} KiB, over {transport}", slots.len(), PAGE_LEN >> 10);
    Ok(())
}

/// The slot of each page of a prompt, as scattered as in a pool that has long been in use.
fn allocate(odd_stride: usize) -> Vec<usize> {
    (1..=PROMPT_PAGES).map(|page| page * odd_stride % POOL_PAGES).collect()
}

fn bytes_of(slot: usize) -> Range<usize> {
    slot * PAGE_LEN..(slot + 1) * PAGE_LEN
}

/// Stands in for the model. Every page differs, so one in the wrong place is noticed.
fn compute(prompt: &[u8], page: usize) -> Vec<u8> {
    [prompt, &page.to_le_bytes()].concat().into_iter().cycle().take(PAGE_LEN).collect()
}
