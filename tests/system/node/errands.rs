//! The tasks that a `Node`'s program starts.

use futures_lite::future::{or, zip};
use verbline::{Call, DatagramAddress, Error, Node, Outcome, Publisher, Stream, Update};

use super::Contact;
use crate::chance::Chance;
use crate::ledger::{Book, CallNumber, Method, PublisherNumber, Request, Side, StreamNumber, Wish};

impl Contact {
    pub(super) async fn send(self, count: usize, book: Book) {
        let flow = book.lock().new_flow(self.pair);
        let mut outcome = Ok(());
        for _ in 0..count {
            let message = book.lock().next_message(flow);
            outcome = self.peer.send(message).await;
            if outcome.is_err() {
                break;
            }
            book.lock().accept(flow);
        }
        if !outcome.as_ref().is_err_and(|error| error.outcome() == Outcome::Unknown) {
            outcome = self.peer.flush().await;
        }
        let mut ledger = book.lock();
        let Err(loss) = outcome else { return ledger.promise(flow, 0) };
        ledger.judge("flush", self.pair, &loss);
        let text = loss.to_string();
        let doubtful = text.strip_prefix("up to ").and_then(|rest| rest.split(' ').next());
        ledger.promise(flow, doubtful.expect(&text).parse().unwrap());
    }

    fn prepare(&self, Request { method, body, timeout, .. }: Request) -> Call {
        timeout.into_iter().fold(self.peer.call(method.name(), body), Call::timeout)
    }

    pub(super) async fn call(self, request: Request, impatient: bool, book: Book) {
        let (number, call) = (request.number, self.prepare(request));
        match unless_bored(call, impatient, &book).await {
            Some(result) => book.lock().end_call(number, result.as_deref()),
            None => book.lock().abandon_call(number),
        }
    }

    pub(super) async fn lend(self, node: Node, book: Book) {
        let request = book.lock().request(self.pair, Method::Transfer, None);
        let number = request.number;
        let (region, access) = book.lock().lend(number, |len| node.region(len));
        let grant = match self.peer.grant(&region, .., access).await {
            Ok(grant) => grant,
            Err(error) => return book.lock().end_call(number, Err(&error)),
        };
        let descriptor = grant.descriptor().to_bytes();
        let result = self.prepare(request).metadata(CallNumber::DESCRIPTOR_KEY, descriptor).await;
        let mut ledger = book.lock();
        ledger.end_call(number, result.as_deref());
        ledger.take_back(number, grant);
    }

    pub(super) async fn talk(self, impatient: bool, book: Book) {
        let side = book.lock().open_stream(self.pair);
        let talk = async {
            let open = self.peer.open(StreamNumber::METHOD);
            let stream = open.metadata(StreamNumber::KEY, side.number.to_bytes()).await?;
            converse(&stream, side, &book).await?;
            stream.close().await
        };
        if let Some(outcome) = unless_bored(talk, impatient, &book).await {
            book.lock().end_stream(side, outcome.as_ref().err());
        }
    }

    pub(super) async fn subscribe(self, wish: Wish, group: DatagramAddress, book: Book) {
        let Wish { number, pattern, lag, multicast } = wish;
        let (first, least) = book.lock().position(number, self.place);
        let subscribe = self.peer.subscribe(pattern).lag(lag);
        let subscription =
            match if multicast { subscribe.multicast(group) } else { subscribe }.await {
                Ok(subscription) => subscription,
                Err(error) => return book.lock().end_subscription(number, Some(&error)),
            };
        let (publisher, most) = book.lock().position(number, self.place);
        book.lock().confirm(number, self.place, if publisher == first { least } else { 0 }..=most);
        loop {
            if book.lock().rng.one_in(16) {
                book.dawdle().await;
            }
            let update = subscription.recv().await;
            let mut ledger = book.lock();
            ledger.narrate(format_args!("{number:?}: {update:?}"));
            match update {
                Ok(Update::Publication(it)) => {
                    ledger.deliver(number, it.topic(), it.sequence(), it.payload());
                }
                Ok(Update::Gap(gap)) => ledger.miss(number, gap.missing()),
                Ok(Update::Interrupted(_)) => ledger.interrupt(number),
                Ok(Update::Restarted) => {
                    ledger.tally.count("subscription restarted");
                    ledger.confirm(number, self.place, 0..=0);
                    ledger.interrupt(number);
                }
                Ok(_) => ledger.tally.count("subscription resumed"),
                Err(error) => return ledger.end_subscription(number, Some(&error)),
            }
        }
    }
}

/// Writes some messages and finishes, while it reads all that come.
pub async fn converse(stream: &Stream, side: Side, book: &Book) -> Result<(), Error> {
    let write = async {
        let count = book.lock().rng.pick(&[0, 1, 5, 20]);
        for _ in 0..count {
            let message = book.lock().next_message(side.writes);
            if stream.send(message).await.is_err() {
                break;
            }
            book.lock().accept(side.writes);
        }
        stream.finish();
    };
    let read = async {
        while let Some(message) = stream.recv().await? {
            book.lock().read(side, &message);
            if book.lock().rng.one_in(16) {
                book.dawdle().await;
            }
        }
        book.lock().complete(side.reads);
        Ok(())
    };
    zip(write, read).await.1
}

pub async fn publish(
    handle: Publisher,
    publisher: PublisherNumber,
    topic: usize,
    count: usize,
    book: Book,
) {
    for _ in 0..count {
        let message = book.lock().next_publication(publisher, topic);
        let Ok(sequence) = handle.publish(message).await else { return };
        book.lock().publish(publisher, topic, sequence);
    }
}

/// If `impatient`, drops `work` after a moment.
async fn unless_bored<T>(work: impl Future<Output = T>, impatient: bool, book: &Book) -> Option<T> {
    if !impatient {
        return Some(work.await);
    }
    let boredom = async {
        book.dawdle().await;
        None
    };
    or(async { Some(work.await) }, boredom).await
}
