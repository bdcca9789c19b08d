//! What a subscription is given and what it is told that it has missed add up to what was published.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use verbline::{Bytes, Error, ErrorKind, Lag};

use super::{Ledger, Pair, Place};
use crate::chance::Chance;
use crate::payload::{Label, any_len, short_len};

/// Every publisher has these.
pub const TOPICS: [&str; 3] = ["news.home", "news.world", "ticks"];
/// The one that goes to the group.
pub const MULTICAST: usize = 2;

/// Each with the topics that it matches.
const PATTERNS: [(&str, &[usize]); 4] =
    [("news.home", &[0]), ("news.*", &[0, 1]), ("ticks", &[2]), (">", &[0, 1, 2])];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublisherNumber(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReaderNumber(usize);

/// What to subscribe with.
#[derive(Clone, Copy, Debug)]
pub struct Wish {
    pub number: ReaderNumber,
    pub pattern: &'static str,
    pub lag: Lag,
    pub multicast: bool,
}

#[derive(Debug)]
struct Reader {
    pair: Pair,
    wish: Wish,
    matches: &'static [usize],
    /// `None` until it is confirmed.
    account: Option<Account>,
}

/// A subscription's dealings with one life of a publisher.
#[derive(Debug)]
struct Account {
    place: Place,
    /// How many had been published before it. A `Node` does not say exactly.
    position: RangeInclusive<u64>,
    publisher: Option<PublisherNumber>,
    delivered: u64,
    missing: u64,
    /// How many the sequence numbers have passed over.
    skipped: u64,
    last: [Option<u64>; TOPICS.len()],
    interrupted: bool,
    /// It has had a gap that only its eviction can explain.
    doomed: bool,
}

#[derive(Default)]
pub(super) struct Topics {
    /// For each publisher that there has been, the count on each topic.
    published: Vec<[u64; TOPICS.len()]>,
    current: BTreeMap<Place, PublisherNumber>,
    readers: BTreeMap<ReaderNumber, Reader>,
    readers_made: usize,
}

impl Topics {
    fn matching(&self, publisher: PublisherNumber, matches: &[usize]) -> u64 {
        matches.iter().map(|&topic| self.published[publisher.0][topic]).sum()
    }

    fn reader(&mut self, number: ReaderNumber) -> (Wish, &'static [usize], &mut Account) {
        let reader = self.readers.get_mut(&number).expect("the subscription has ended");
        (reader.wish, reader.matches, reader.account.as_mut().expect("it is not confirmed"))
    }
}

impl Ledger {
    pub fn new_publisher(&mut self, places: impl IntoIterator<Item = Place>) -> PublisherNumber {
        let number = PublisherNumber(self.topics.published.len());
        self.topics.published.push(Default::default());
        self.topics.current.extend(places.into_iter().map(|place| (place, number)));
        number
    }

    pub fn next_publication(&mut self, publisher: PublisherNumber, topic: usize) -> Bytes {
        let len = if topic == MULTICAST { short_len } else { any_len }(&mut self.rng);
        let sequence = self.topics.published[publisher.0][topic] + 1;
        Label { owner: publisher.0 * TOPICS.len() + topic, sequence }.payload(len)
    }

    pub fn publish(&mut self, publisher: PublisherNumber, topic: usize, sequence: u64) {
        let count = &mut self.topics.published[publisher.0][topic];
        *count += 1;
        assert_eq!(sequence, *count, "a topic skipped or repeated a number");
    }

    pub fn wish(&mut self, pair: Pair) -> Wish {
        let (pattern, matches) = self.rng.pick(&PATTERNS);
        let lag = self.rng.pick(&[Lag::Wait, Lag::DropOldest, Lag::KeepLatest, Lag::Evict]);
        let multicast = matches.contains(&MULTICAST) && !self.rng.one_in(3);
        self.topics.readers_made += 1;
        let wish = Wish { number: ReaderNumber(self.topics.readers_made), pattern, lag, multicast };
        self.topics.readers.insert(wish.number, Reader { pair, wish, matches, account: None });
        self.narrate(format_args!("{pair:?} {wish:?}"));
        wish
    }

    /// Who publishes at `place` now, and how much of that the reader would match.
    pub fn position(&self, number: ReaderNumber, place: Place) -> (PublisherNumber, u64) {
        let publisher = self.topics.current[&place];
        (publisher, self.topics.matching(publisher, self.topics.readers[&number].matches))
    }

    /// The subscription is in force, for the first time or with a new life of its publisher.
    pub fn confirm(&mut self, number: ReaderNumber, place: Place, position: RangeInclusive<u64>) {
        let (publisher, delivered, missing, skipped, last, interrupted, doomed) =
            Default::default();
        self.topics.readers.get_mut(&number).unwrap().account = Some(Account {
            place,
            position,
            publisher,
            delivered,
            missing,
            skipped,
            last,
            interrupted,
            doomed,
        });
    }

    pub fn deliver(&mut self, number: ReaderNumber, name: &str, sequence: u64, payload: &[u8]) {
        let label = Label::of(payload);
        let (publisher, topic) = (label.owner / TOPICS.len(), label.owner % TOPICS.len());
        assert_eq!((name, sequence), (TOPICS[topic], label.sequence));
        let (wish, matches, account) = self.topics.reader(number);
        let source = *account.publisher.get_or_insert(PublisherNumber(publisher));
        assert!(source.0 == publisher && matches.contains(&topic), "{wish:?} got {label:?}");
        if let Some(last) = account.last[topic].replace(sequence) {
            assert!(sequence > last, "{wish:?} got {sequence} after {last} on {name}");
            account.skipped += sequence - last - 1;
        }
        assert!(!account.doomed, "{wish:?} went on after a gap");
        account.delivered += 1;
        assert!(account.skipped <= account.missing, "{wish:?} lost some silently: {account:?}");
        match wish.multicast && topic == MULTICAST {
            true => self.tally.count("publication arrived: multicast"),
            false => self.tally.count(format_args!("publication arrived: {:?}", wish.lag)),
        }
    }

    pub fn miss(&mut self, number: ReaderNumber, missing: u64) {
        if let Reader { wish: Wish { lag: Lag::Evict | Lag::Wait, .. }, account: None, .. } =
            self.topics.readers[&number]
        {
            // Its eviction has overtaken its confirmation.
            return;
        }
        let (wish, _, account) = self.topics.reader(number);
        account.missing += missing;
        let cause = match wish.lag {
            _ if account.interrupted => "an interruption",
            _ if wish.multicast => "multicast",
            Lag::DropOldest => "DropOldest",
            Lag::KeepLatest => "KeepLatest",
            _ => {
                account.doomed = true;
                "eviction"
            }
        };
        self.tally.count(format_args!("gap: {cause}"));
    }

    pub fn interrupt(&mut self, number: ReaderNumber) {
        let (.., account) = self.topics.reader(number);
        (account.interrupted, account.doomed) = (true, false);
    }

    pub fn end_subscription(&mut self, number: ReaderNumber, error: Option<&Error>) {
        let Reader { pair, wish, .. } =
            self.topics.readers.remove(&number).expect("it ended twice");
        let Some(error) = error else { return };
        let evicted = error.kind() == ErrorKind::Evicted;
        assert!(!evicted || matches!(wish.lag, Lag::Evict | Lag::Wait), "{wish:?} was evicted");
        self.judge("subscription", pair, error);
    }

    pub(super) fn reader_behind(&self) -> Option<String> {
        self.topics.readers.values().find_map(|reader| {
            let Some(account) = &reader.account else { return Some(format!("{reader:?} waits")) };
            let published =
                self.topics.matching(self.topics.current[&account.place], reader.matches);
            let before = published.checked_sub(account.delivered + account.missing);
            let is_level = before.is_some_and(|before| account.position.contains(&before));
            (!is_level || account.doomed)
                .then(|| format!("{published} were published for {reader:?}"))
        })
    }
}
