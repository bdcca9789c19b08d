//! The node that answers calls and streams, publishes, and keeps a ledger of what it has handled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use verbline::{DatagramAddress, Error, Node, Publisher, Request, Stream};

use crate::PACE;
use crate::payload::{seal, seal_up_to, unseal};

/// The key of the metadata that names a request's flow.
pub const FLOW: &str = "flow";
pub const TOPIC: &str = "reliable";
pub const MULTICAST_TOPIC: &str = "multicast";

/// What one life of the server has handled, by flow.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Ledger {
    pub life: u64,
    pub calls: BTreeMap<String, BTreeSet<u64>>,
    pub open_streams: usize,
    pub published: BTreeMap<String, u64>,
}

pub fn start(node: &Node, group: DatagramAddress) -> Result<(), Error> {
    let life = fastrand::u64(..);
    let shared = Arc::new(Mutex::new(Ledger { life, ..Ledger::default() }));

    let ledger = Arc::clone(&shared);
    node.serve_inline("call", move |request| {
        let flow = flow_of(&request);
        let number = unseal(&flow, request.body());
        let is_new = ledger.lock().calls.entry(flow.clone()).or_default().insert(number);
        assert!(is_new, "call {number} of {flow} came twice");
        Ok([&life.to_be_bytes()[..], request.body()].concat())
    })?;

    let ledger = Arc::clone(&shared);
    node.serve_stream("stream", move |request, stream| {
        let open = OpenStream::count(&ledger);
        async move {
            let _open = open;
            Ok(echo(&flow_of(&request), &stream).await?)
        }
    })?;

    let ledger = Arc::clone(&shared);
    node.serve_typed("ledger", move |(): (), _| std::future::ready(Ok(ledger.lock().clone())))?;

    publish(node.publisher(TOPIC)?, seal, &shared);
    let fit_a_datagram = |flow: &str, number| seal_up_to(1000, flow, number);
    publish(node.multicast(MULTICAST_TOPIC, group)?, fit_a_datagram, &shared);
    Ok(())
}

fn flow_of(request: &Request) -> String {
    String::from_utf8(request.metadata().get(FLOW).unwrap().to_vec()).unwrap()
}

async fn echo(flow: &str, stream: &Stream) -> Result<(), Error> {
    for expected in 0.. {
        let message = stream.recv().await?.expect("no client finishes its stream");
        assert_eq!(unseal(flow, &message), expected, "{flow} is out of order");
        stream.send(message).await?;
    }
    Ok(())
}

/// Counts a stream's handler until it returns or is cancelled.
struct OpenStream(Arc<Mutex<Ledger>>);

impl OpenStream {
    fn count(ledger: &Arc<Mutex<Ledger>>) -> Self {
        ledger.lock().open_streams += 1;
        Self(Arc::clone(ledger))
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.lock().open_streams -= 1;
    }
}

fn publish(publisher: Publisher, seal: fn(&str, u64) -> bytes::Bytes, ledger: &Arc<Mutex<Ledger>>) {
    let ledger = Arc::clone(ledger);
    thread::spawn(move || {
        let topic = publisher.topic();
        for number in 1.. {
            match publisher.publish(seal(topic, number)).wait() {
                Ok(sequence) => assert_eq!(sequence, number),
                Err(error) => return crate::expect_stopping(&error),
            }
            ledger.lock().published.insert(topic.into(), number);
            thread::sleep(PACE);
        }
    });
}
