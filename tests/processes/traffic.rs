//! Every kind of traffic between two nodes, checked byte for byte.

use std::cell::Cell;

use verbline::{Access, Batch, Bytes, Descriptor, Error, Node, Peer, Request};
use verbline::{Stream, Subscription, Update};

/// Long enough to be pulled by READ, in more than one piece.
const BULK_LEN: usize = 600_000;
const PAGE_LEN: usize = 300_000;
pub const TOPIC: &str = "ticks";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Calls,
    Stream,
    Subscription,
    Bulk,
    Regions,
}

impl Activity {
    pub const ALL: [Self; 5] =
        [Self::Calls, Self::Stream, Self::Subscription, Self::Bulk, Self::Regions];
}

/// Serves the far end of a [`Traffic`]. The node then lasts until it is shut down.
pub fn serve(node: &Node) -> Result<(), Error> {
    node.serve_inline("echo", |request| Ok(request.into_body()))?;
    node.serve_stream("mirror", |_, stream| async move {
        while let Some(message) = stream.recv().await? {
            stream.send(message).await?;
        }
        Ok(())
    })?;
    let topic = node.publisher(TOPIC)?;
    node.serve("tick", move |_| {
        let topic = topic.clone();
        async move { Ok(topic.publish(TOPIC).await?.to_string()) }
    })?;
    let allocator = node.clone();
    node.serve("copy", move |request: Request| {
        let page = allocator.region(PAGE_LEN);
        async move {
            let (from, to) = request.body().split_at(request.body().len() / 2);
            let (from, to) = (Descriptor::from_bytes(from)?, Descriptor::from_bytes(to)?);
            let (peer, page) = (request.peer(), page?);
            peer.transfer(Batch::new().read(&page, .., &from, 0)).await?;
            peer.transfer(Batch::new().write(&page, .., &to, 0)).await?;
            Ok("")
        }
    })
}

/// A stream and a subscription that last, beside what comes and goes on the same connection.
pub struct Traffic {
    node: Node,
    peer: Peer,
    stream: Stream,
    subscription: Subscription,
    last_tick: Cell<Option<u64>>,
    steps: Cell<u8>,
}

impl Traffic {
    pub async fn open(node: &Node, peer: &Peer) -> Result<Self, Error> {
        let (stream, subscription) = (peer.open("mirror").await?, peer.subscribe(TOPIC).await?);
        let (node, peer, (last_tick, steps)) = (node.clone(), peer.clone(), Default::default());
        Ok(Self { node, peer, stream, subscription, last_tick, steps })
    }

    /// One exchange. Anything that is wrong, late or missing without an error panics.
    pub async fn step(&self, activity: Activity) -> Result<(), Error> {
        self.steps.update(|steps| steps.wrapping_add(1));
        let filled = |len| Bytes::from(vec![self.steps.get(); len]);
        match activity {
            Activity::Calls => {
                let request = filled(1000);
                assert!(self.peer.call("echo", request.clone()).await? == request);
            }
            Activity::Stream => {
                let messages = [8, 20_000, 100].map(filled);
                for message in &messages {
                    self.stream.send(message.clone()).await?;
                }
                for message in messages {
                    assert!(self.stream.recv().await? == Some(message));
                }
            }
            Activity::Subscription => self.read_to_a_new_tick().await?,
            Activity::Bulk => {
                let mut buffer = self.node.buffer(BULK_LEN)?;
                buffer.fill(self.steps.get());
                let request = Bytes::from(buffer);
                assert!(self.peer.call("echo", request.clone()).await? == request);
            }
            Activity::Regions => self.have_a_page_copied().await?,
        }
        Ok(())
    }

    pub async fn step_each(&self) -> Result<(), Error> {
        for activity in Activity::ALL {
            self.step(activity).await?;
        }
        Ok(())
    }

    async fn read_to_a_new_tick(&self) -> Result<(), Error> {
        let reply = self.peer.call("tick", "").await?;
        let newest = str::from_utf8(&reply).unwrap().parse().ok();
        while self.last_tick.get() < newest {
            match self.subscription.recv().await? {
                Update::Publication(tick) => {
                    let last = self.last_tick.replace(Some(tick.sequence()));
                    assert!(last.is_none_or(|last| last + 1 == tick.sequence()));
                }
                Update::Interrupted(error) => return Err(error),
                other => panic!("{other:?}"),
            }
        }
        Ok(())
    }

    async fn have_a_page_copied(&self) -> Result<(), Error> {
        let (from, to) = (self.node.region(PAGE_LEN)?, self.node.region(PAGE_LEN)?);
        from.write(..)?.fill(self.steps.get() | 1);
        let grants = [
            self.peer.grant(&from, .., Access::Read).await?,
            self.peer.grant(&to, .., Access::Write).await?,
        ];
        let descriptors = grants.each_ref().map(|grant| grant.descriptor().to_bytes());
        let copied = self.peer.call("copy", descriptors.concat()).await;
        drop(grants);
        // Whatever became of the peer, both are ours again.
        let same = *from.write(..).unwrap() == *to.write(..).unwrap();
        copied.map(|_| assert!(same))
    }
}
