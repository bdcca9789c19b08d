//! Handlers and readers that let a test see what has happened.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::future::{pending, poll_fn};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::task::Poll;

use parking_lot::Mutex;
use verbline::{Bytes, Error, ErrorKind, HandlerError, Node, Outcome, Responder};
use verbline::{Subscription, Update};

use crate::world::PATIENCE;

/// A message of eight bytes or more, all of which depend on its number.
pub fn numbered(number: u64, len: usize) -> Bytes {
    let mut bytes = number.to_le_bytes().repeat(len.div_ceil(8));
    bytes.truncate(len);
    bytes.into()
}

pub fn number_of(message: &[u8]) -> u64 {
    u64::from_le_bytes(*message.first_chunk().unwrap())
}

#[track_caller]
pub fn failure<T: Debug>(result: Result<T, Error>) -> (ErrorKind, Outcome) {
    let error = result.unwrap_err();
    (error.kind(), error.outcome())
}

/// Runs them all at once.
pub async fn all<F: Future<Output = ()>>(futures: impl IntoIterator<Item = F>) {
    let mut left: Vec<_> = futures.into_iter().map(Box::pin).collect();
    poll_fn(|context| {
        left.retain_mut(|future| future.as_mut().poll(context).is_pending());
        if left.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Counts handlers that never finish by themselves.
#[derive(Clone, Default)]
pub struct Stuck(Arc<[AtomicU64; 2]>);

struct Alive(Stuck);

impl Drop for Alive {
    fn drop(&mut self) {
        self.0.0[1].fetch_add(1, Ordering::SeqCst);
    }
}

impl Stuck {
    /// As the method `stuck` and the stream `stuck stream`.
    pub fn serve(node: &Node) -> Self {
        let stuck = Self::default();
        let (calls, streams) = (stuck.clone(), stuck.clone());
        node.serve("stuck", move |_| calls.clone().run::<Bytes>()).unwrap();
        node.serve_stream("stuck stream", move |_, _| streams.clone().run()).unwrap();
        stuck
    }

    async fn run<T>(self) -> Result<T, HandlerError> {
        self.0[0].fetch_add(1, Ordering::SeqCst);
        let _alive = Alive(self);
        pending().await
    }

    pub fn begun(&self) -> u64 {
        self.0[0].load(Ordering::SeqCst)
    }

    pub fn dropped(&self) -> u64 {
        self.0[1].load(Ordering::SeqCst)
    }
}

/// The calls to the method `hold`, each with its body, until the test answers them.
#[derive(Clone, Default)]
pub struct Held(Arc<Mutex<Vec<(Bytes, Responder)>>>);

impl Held {
    pub fn serve(node: &Node) -> Self {
        let held = Self::default();
        let list = Arc::clone(&held.0);
        node.serve_deferred("hold", move |request, responder| {
            list.lock().push((request.into_body(), responder));
        })
        .unwrap();
        held
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn take(&self) -> Vec<(Bytes, Responder)> {
        std::mem::take(&mut self.0.lock())
    }

    pub fn echo_all(&self) {
        self.take().into_iter().for_each(|(body, responder)| responder.reply(body));
    }
}

/// Blocks a handler's thread until the test lets it go.
pub struct Turnstile {
    entered: mpsc::Receiver<()>,
    release: mpsc::Sender<()>,
}

impl Turnstile {
    /// The handler calls the closure.
    pub fn new() -> (Self, impl Fn() + Clone + Send + Sync + 'static) {
        let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel());
        let released = Arc::new(Mutex::new(released));
        let pass = move || {
            let _ = enter.send(());
            let _ = released.lock().recv();
        };
        (Self { entered, release }, pass)
    }

    pub fn until_entered(&self) {
        self.entered.recv_timeout(PATIENCE).unwrap();
    }

    pub fn release(&self) {
        self.release.send(()).unwrap();
    }
}

/// What a subscription has said. Payloads must be [`numbered`] by their sequence.
#[derive(Debug, Default)]
pub struct Tally {
    pub delivered: u64,
    pub missing: u64,
    pub interruptions: u64,
    pub resumptions: u64,
    pub latest: BTreeMap<String, u64>,
}

impl Tally {
    pub fn accounted(&self) -> u64 {
        self.delivered + self.missing
    }

    pub fn note(&mut self, update: Update) {
        match update {
            Update::Publication(message) => {
                if !self.latest.contains_key(message.topic()) {
                    self.latest.insert(message.topic().to_owned(), 0);
                }
                let latest = self.latest.get_mut(message.topic()).unwrap();
                assert!(message.sequence() > *latest, "{message:?} after {latest}");
                assert_eq!(number_of(message.payload()), message.sequence());
                *latest = message.sequence();
                self.delivered += 1;
            }
            Update::Gap(gap) => self.missing += gap.missing(),
            Update::Interrupted(_) => self.interruptions += 1,
            Update::Resumed => self.resumptions += 1,
            other => panic!("{other:?}"),
        }
    }

    /// Reads until exactly `total` are accounted for.
    pub async fn read_to(&mut self, subscription: &Subscription, total: u64) {
        while self.accounted() < total {
            self.note(subscription.recv().await.unwrap());
        }
        assert_eq!(self.accounted(), total, "{self:?}");
    }
}
