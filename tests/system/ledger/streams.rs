//! A stream is served at most once, and has a flow each way.

use verbline::{Error, Metadata, Outcome};

use super::{FlowNumber, Ledger, Pair};

#[derive(Clone, Copy, Debug)]
pub struct StreamNumber(usize);

impl StreamNumber {
    pub const METHOD: &str = "talk";
    pub const KEY: &str = "stream";

    pub fn to_bytes(self) -> impl AsRef<[u8]> {
        self.0.to_le_bytes()
    }
}

/// One end of a stream.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    pub number: StreamNumber,
    pub opened_here: bool,
    pub writes: FlowNumber,
    pub reads: FlowNumber,
}

#[derive(Debug)]
pub(super) struct Stream {
    pair: Pair,
    opener: Side,
    served: bool,
    /// What its opener was told.
    failure: Option<Error>,
}

impl Ledger {
    pub fn open_stream(&mut self, pair: Pair) -> Side {
        let writes = self.new_flow(pair);
        let reads = self.new_flow(Pair { from: pair.to, to: pair.from });
        let opener =
            Side { number: StreamNumber(self.streams.len()), opened_here: true, writes, reads };
        self.streams.push(Stream { pair, opener, served: false, failure: None });
        self.narrate(format_args!("{pair:?} {opener:?}"));
        opener
    }

    pub fn serve_stream(&mut self, metadata: &Metadata) -> Side {
        let number = metadata.get(StreamNumber::KEY).unwrap().try_into().unwrap();
        let stream = &mut self.streams[usize::from_le_bytes(number)];
        assert!(!std::mem::replace(&mut stream.served, true), "served twice: {stream:?}");
        let Side { number, writes, reads, .. } = stream.opener;
        Side { number, opened_here: false, writes: reads, reads: writes }
    }

    pub fn read(&mut self, side: Side, message: &[u8]) {
        assert_eq!(self.arrive("stream message", message), side.reads, "it is another stream's");
    }

    pub fn end_stream(&mut self, side: Side, error: Option<&Error>) {
        let Some(error) = error else { return self.tally.count("stream ended well") };
        let stream = &mut self.streams[side.number.0];
        if side.opened_here {
            stream.failure = Some(error.clone());
        }
        let pair = stream.pair;
        self.judge("stream", pair, error);
    }

    pub(super) fn audit_streams(&self) {
        for stream in self.streams.iter().filter(|stream| stream.served) {
            let outcome = stream.failure.as_ref().map(Error::outcome);
            let denied = matches!(outcome, Some(Outcome::NotSent | Outcome::Refused));
            assert!(!denied, "the end of a stream belies its handler: {stream:?}");
        }
    }
}
