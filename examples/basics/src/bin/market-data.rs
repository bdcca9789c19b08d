//! An exchange fans an order book out to subscribers, of which one stalls and one joins late.
//!
//! Ticks are changes, so a subscriber that misses one, or applies one twice, has a wrong book. One
//! rule recovers from every gap: call for a snapshot, then skip the ticks that it already covers.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use verbline::{Lag, Node, Publisher, Subscription, Update};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TOPIC: &str = "book.acme";
/// Far more than a subscriber's window and the publisher's backlog for it can hold.
const BURST: u64 = 20_000;
/// Few enough to fit a window.
const TRICKLE: u64 = 50;
const BUFFER_LEN: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let (exchange, address) = Exchange::start()?;
    let mut subscribers = vec![
        Subscriber::join("trader", address, Lag::Wait)?,
        Subscriber::join("recorder", address, Lag::Wait)?,
    ];
    // With `Lag::Wait` it would hold up the topic, and so the other two.
    let mut dashboard = Subscriber::join("dashboard", address, Lag::DropOldest)?;

    println!("-- {BURST} ticks, while the dashboard reads nothing");
    exchange.trade(BURST, &mut subscribers)?;
    assert!(subscribers.iter().all(|subscriber| subscriber.applied == BURST));

    println!("-- the dashboard wakes, and another subscriber joins");
    dashboard.follow_until(BURST)?;
    assert!(dashboard.missed > 0);
    subscribers.extend([dashboard, Subscriber::join("latecomer", address, Lag::Wait)?]);

    println!("-- {TRICKLE} more ticks");
    exchange.trade(TRICKLE, &mut subscribers)?;

    let truth = exchange.book.lock().unwrap();
    println!("\nsubscriber  applied  skipped   missed");
    for Subscriber { name, book, applied, skipped, missed, .. } in &subscribers {
        println!("{name:10} {applied:8} {skipped:8} {missed:8}");
        assert_eq!(*book, *truth, "{name}'s book");
        assert!(*applied >= TRICKLE, "{name} has not resumed");
    }
    println!("all {} books equal the exchange's at tick {}", subscribers.len(), truth.sequence);
    Ok(())
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Tick {
    price: u64,
    change: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Book {
    /// That of the last tick in it.
    sequence: u64,
    quantities: BTreeMap<u64, i64>,
}

impl Book {
    fn apply(&mut self, tick: Tick) {
        self.sequence += 1;
        *self.quantities.entry(tick.price).or_default() += tick.change;
    }
}

struct Exchange {
    book: Arc<Mutex<Book>>,
    publisher: Publisher,
}

impl Exchange {
    fn start() -> Result<(Self, SocketAddr)> {
        let node = Node::builder().send_backlog(BUFFER_LEN).start()?;
        let book = Arc::new(Mutex::new(Book::default()));
        let exchange = Self { book: Arc::clone(&book), publisher: node.publisher(TOPIC)? };
        node.serve_typed("snapshot", move |(): (), _| {
            let snapshot = book.lock().unwrap().clone();
            async move { Ok(snapshot) }
        })?;
        Ok((exchange, node.listen("127.0.0.1:0")?))
    }

    /// Publishes `count` ticks, while each subscriber follows on a thread of its own.
    fn trade(&self, count: u64, subscribers: &mut [Subscriber]) -> Result<()> {
        let before = self.book.lock().unwrap().sequence;
        let last = before + count;
        thread::scope(|scope| {
            let threads: Vec<_> = subscribers
                .iter_mut()
                .map(|subscriber| scope.spawn(move || subscriber.follow_until(last)))
                .collect();
            for sequence in before + 1..=last {
                let tick =
                    Tick { price: 1000 + sequence * 7 % 64, change: sequence as i64 % 9 + 1 };
                // The book changes first, so that a snapshot covers every tick that was missed.
                // Its lock is free while `publish` waits, perhaps for one who wants a snapshot.
                self.book.lock().unwrap().apply(tick);
                assert_eq!(self.publisher.publish(postcard::to_stdvec(&tick)?).wait()?, sequence);
            }
            threads.into_iter().try_for_each(|thread| thread.join().expect("a subscriber panicked"))
        })
    }
}

struct Subscriber {
    name: &'static str,
    ticks: Subscription,
    book: Book,
    applied: u64,
    skipped: u64,
    missed: u64,
}

impl Subscriber {
    fn join(name: &'static str, exchange: SocketAddr, lag: Lag) -> Result<Self> {
        let node = Node::builder().stream_window(BUFFER_LEN).start()?;
        // Subscribing comes before the snapshot, so that no tick falls between the two.
        let ticks = node.peer(exchange).subscribe(TOPIC).lag(lag).wait()?;
        let book = Book::default();
        let mut subscriber = Self { name, ticks, book, applied: 0, skipped: 0, missed: 0 };
        subscriber.take_snapshot("joined")?;
        Ok(subscriber)
    }

    fn follow_until(&mut self, last: u64) -> Result<()> {
        loop {
            match self.ticks.recv().wait_timeout(PATIENCE)? {
                Update::Publication(tick) => {
                    if tick.sequence() <= self.book.sequence {
                        self.skipped += 1;
                    } else {
                        self.book.apply(postcard::from_bytes(tick.payload())?);
                        assert_eq!(self.book.sequence, tick.sequence(), "a gap was not reported");
                        self.applied += 1;
                    }
                    if tick.sequence() == last {
                        return Ok(());
                    }
                }
                Update::Gap(gap) => {
                    self.missed += gap.missing();
                    self.take_snapshot(&format!("missed {} ticks", gap.missing()))?;
                }
                Update::Restarted => self.take_snapshot("the exchange has restarted")?,
                _ => {} // what is lost while the node redials comes as a gap
            }
        }
    }

    fn take_snapshot(&mut self, why: &str) -> Result<()> {
        self.book = self.ticks.peer().call_typed("snapshot", &()).wait()?;
        println!("{}: {why}, and took a snapshot at tick {}", self.name, self.book.sequence);
        Ok(())
    }
}
