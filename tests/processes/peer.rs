//! The peer that most tests use: a node in a process of its own, which does as it is told.

use futures_lite::future::block_on;
use verbline::{Batch, Descriptor, Error, Lag, Node, Peer, Stream, Subscription, Update};

use crate::probes::{Stuck, all};
use crate::process::{Line, Process};
use crate::traffic::{self, Activity, Traffic};
use crate::world::{World, own_address};

pub const POLICIES: [Lag; 4] = [Lag::Wait, Lag::DropOldest, Lag::KeepLatest, Lag::Evict];

/// Returns it with its address.
pub fn start(world: &World) -> (Process, String) {
    let mut process = Process::start(world, obedient);
    let address = process.line.hear();
    (process, address)
}

pub fn obedient(world: &World, line: &mut Line) {
    // Or each would get counters of its own, which a survivor keeps for its first 256 peers.
    let node = world.start(world.builder().name("obedient"));
    serve(&node).unwrap();
    line.say(node.listen(own_address()).unwrap());
    let (mut subscription, mut sibling) = (None, None);
    while let Some(order) = line.next() {
        match order.split(' ').collect::<Vec<_>>()[..] {
            ["id"] => line.say(format_args!("{:?}", node.id())),
            ["exercise", address] => {
                let (node, peer) = (node.clone(), node.peer(address));
                std::thread::spawn(move || block_on(exercise(&node, &peer)));
            }
            ["subscribe", address, pattern, lag] => {
                let lag = POLICIES.into_iter().find(|each| format!("{each:?}") == lag).unwrap();
                subscription = Some(node.peer(address).subscribe(pattern).lag(lag).wait().unwrap());
                line.say("subscribed");
            }
            ["wait-on", address] => {
                let peer = node.peer(address);
                std::mem::forget((
                    peer.call("stuck", "").start(),
                    peer.open("stuck stream").wait(),
                ));
            }
            ["multiply"] => {
                line.say(sibling.insert(world.server(world.builder())).local_addr().unwrap());
            }
            ["dwindle"] => {
                sibling = None;
                line.say("gone");
            }
            ["visit", address] => {
                match world.start(world.builder()).peer(address).call("echo", vec![0; 2000]).wait()
                {
                    Ok(_) => line.say("welcome"),
                    Err(error) => line.say(format_args!("{:?}: {error}", error.kind())),
                }
            }
            ["read"] => line.say(read_to_the_last(subscription.as_ref().unwrap())),
            _ => panic!("{order}"),
        }
    }
}

fn serve(node: &Node) -> Result<(), Error> {
    traffic::serve(node)?;
    Stuck::serve(node);
    node.serve_stream("sink", |_, stream| async move {
        while stream.recv().await?.is_some() {}
        Ok(())
    })?;
    let allocator = node.clone();
    node.serve("produce", move |request| {
        let buffer = allocator.buffer(str::from_utf8(request.body()).unwrap().parse().unwrap());
        async move { Ok(buffer?) }
    })?;
    node.serve_inline("consume", |request| Ok(request.body().len().to_string()))?;
    let allocator = node.clone();
    node.serve_stream("scribble", move |_, stream| scribble(allocator.clone(), stream))?;
    let allocator = node.clone();
    node.serve_stream("lend", move |_, stream| {
        let page = allocator.region(1 << 20);
        async move {
            let grant = stream.peer().grant(&page?, .., verbline::Access::Read).await?;
            stream.send(grant.descriptor().to_bytes()).await?;
            std::future::pending().await
        }
    })
}

/// Writes to the pages that it is given for as long as it can, and says when it has begun.
async fn scribble(node: Node, stream: Stream) -> Result<(), verbline::HandlerError> {
    let pages = Descriptor::from_bytes(&stream.recv().await?.ok_or("no descriptor")?)?;
    let source = node.region(pages.len())?;
    source.write(..)?.fill(1);
    let writes = |count| (0..count).fold(Batch::new(), |all, _| all.write(&source, .., &pages, 0));
    stream.peer().transfer(writes(1)).await?;
    stream.send("begun").await?;
    loop {
        stream.peer().transfer(writes(100)).await?;
    }
}

/// Every activity at once, each until it fails.
async fn exercise(node: &Node, peer: &Peer) {
    let Ok(traffic) = Traffic::open(node, peer).await else { return };
    all(Activity::ALL.map(async |activity| while traffic.step(activity).await.is_ok() {})).await;
}

/// Reads up to a message that is empty, and says what came.
fn read_to_the_last(subscription: &Subscription) -> String {
    let (mut delivered, mut missing) = (0, 0);
    loop {
        match subscription.recv().wait() {
            Ok(Update::Publication(message)) => {
                delivered += 1;
                if message.payload().is_empty() {
                    return format!("{delivered} delivered, {missing} missing");
                }
            }
            Ok(Update::Gap(gap)) => missing += gap.missing(),
            Ok(other) => return format!("{other:?}"),
            Err(error) => return format!("{:?}", error.kind()),
        }
    }
}
