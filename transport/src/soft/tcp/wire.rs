//! What crosses the network. Numbers are little-endian.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::device::{Gid, QpNumber, RnrTimer, Secret, SrqNumber};
use crate::soft::link::{Incoming, MAX_MESSAGE, Magic, Route, Service, Verdict};
use crate::soft::operation::{MAX_TRANSFER, Operation};

pub(super) const HEADER_LEN: usize = size_of::<Header>();
pub(super) const MAX_FRAME_LEN: usize = HEADER_LEN + MAX_MESSAGE;

/// The peer has broken the protocol.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Corrupt;

/// The dialler's first bytes on a stream. It gets no answer, and frames follow at once.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Hello {
    pub magic: Magic,
    pub secret: Secret,
    pub from_endpoint: u8,
    pub to_endpoint: u8,
}

impl Hello {
    pub const MAGIC: Magic = Magic(*b"VERBTCP1");
}

/// What precedes the payload of a UDP datagram.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct DatagramHeader {
    pub secret: Secret,
    source: U32,
    destination: U32,
    qkey: U32,
}

impl DatagramHeader {
    pub fn new(secret: Secret, route: &Route) -> Self {
        let (source, destination) = (route.source.get().into(), route.destination.get().into());
        Self { secret, source, destination, qkey: route.key.into() }
    }

    pub fn route(&self) -> Route {
        Route {
            service: Service::Ud,
            source: QpNumber::new(self.source.get()),
            destination: QpNumber::new(self.destination.get()),
            srq: SrqNumber::default(),
            key: self.qkey.get(),
        }
    }
}

/// One unit of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// Its payload follows. `round` flips at each rewind.
    Packet { route: Route, round: bool, len: usize },
    /// A packet of a READ or WRITE. Its `len` bytes begin with an [`OperationHeader`].
    Transfer { route: Route, round: bool, len: usize },
    /// Answers the oldest unanswered packets: so many were delivered, and perhaps the next was not.
    Receipt { delivered: u32, refusal: Option<Verdict> },
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    kind: u8,
    round: u8,
    refusal: u8,
    rnr_timer: u8,
    /// Of the payload's bytes, or of the packets delivered.
    count: U32,
    source: U32,
    destination: U32,
    srq: U32,
    key: U32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct OperationHeader([U64; 4]);

impl OperationHeader {
    pub const LEN: usize = size_of::<Self>();

    pub fn new(operation: Operation) -> Self {
        Self(operation.encode().map(U64::new))
    }

    /// The operation that `bytes` begin with, and its payload.
    pub fn split(bytes: &[u8]) -> Result<(Operation, &[u8]), Corrupt> {
        let (Self(words), payload) = Self::read_from_prefix(bytes).map_err(|_| Corrupt)?;
        let operation = Operation::decode(words.map(U64::get));
        Ok((operation.filter(|_| payload.len() <= MAX_TRANSFER).ok_or(Corrupt)?, payload))
    }
}

const RC: u8 = 1;
const XRC: u8 = 2;
const RECEIPT: u8 = 3;
const RC_TRANSFER: u8 = 4;
const XRC_TRANSFER: u8 = 5;

const NO_REFUSAL: u8 = 0;
const NO_BUFFER: u8 = 1;
const NOT_READY: u8 = 2;
const UNREACHABLE: u8 = 3;
const INVALID: u8 = 4;
const DENIED: u8 = 5;
const RNR_TIMERS: u8 = 32;

impl Frame {
    #[inline]
    pub fn encode(&self) -> Header {
        match *self {
            Self::Packet { route, round, len } => Header {
                kind: if route.service == Service::Xrc { XRC } else { RC },
                round: round.into(),
                count: (len as u32).into(),
                source: route.source.get().into(),
                destination: route.destination.get().into(),
                srq: route.srq.get().into(),
                key: route.key.into(),
                ..Header::new_zeroed()
            },
            Self::Transfer { route, round, len } => Header {
                kind: if route.service == Service::Xrc { XRC_TRANSFER } else { RC_TRANSFER },
                ..Self::Packet { route, round, len }.encode()
            },
            Self::Receipt { delivered, refusal } => {
                let (refusal, rnr_timer) = match refusal {
                    None => (NO_REFUSAL, 0),
                    Some(Verdict::NoBuffer(timer)) => (NO_BUFFER, timer.0),
                    Some(Verdict::NotReady) => (NOT_READY, 0),
                    Some(Verdict::Invalid) => (INVALID, 0),
                    Some(Verdict::Denied) => (DENIED, 0),
                    Some(_) => (UNREACHABLE, 0),
                };
                let count = delivered.into();
                Header { kind: RECEIPT, refusal, rnr_timer, count, ..Header::new_zeroed() }
            }
        }
    }

    /// The frame that `bytes` begin with, if its header is all there.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, Corrupt> {
        let Ok((header, _)) = Header::ref_from_prefix(bytes) else { return Ok(None) };
        let count = header.count.get();
        let service = match header.kind {
            RC | RC_TRANSFER if count as usize <= MAX_MESSAGE => Service::Rc,
            XRC | XRC_TRANSFER if count as usize <= MAX_MESSAGE => Service::Xrc,
            RECEIPT => {
                return Ok(Some(Self::Receipt { delivered: count, refusal: header.refusal()? }));
            }
            _ => return Err(Corrupt),
        };
        let route = Route {
            service,
            source: QpNumber::new(header.source.get()),
            destination: QpNumber::new(header.destination.get()),
            srq: SrqNumber::new(header.srq.get()),
            key: header.key.get(),
        };
        let (round, len) = (header.round != 0, count as usize);
        Ok(Some(match header.kind {
            RC | XRC => Self::Packet { route, round, len },
            _ => Self::Transfer { route, round, len },
        }))
    }

    /// With its header.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Packet { len, .. } | Self::Transfer { len, .. } => HEADER_LEN + len,
            Self::Receipt { .. } => HEADER_LEN,
        }
    }
}

impl Header {
    fn refusal(&self) -> Result<Option<Verdict>, Corrupt> {
        Ok(Some(match self.refusal {
            NO_REFUSAL => return Ok(None),
            NO_BUFFER if self.rnr_timer < RNR_TIMERS => Verdict::NoBuffer(RnrTimer(self.rnr_timer)),
            NOT_READY => Verdict::NotReady,
            UNREACHABLE => Verdict::Unreachable,
            INVALID => Verdict::Invalid,
            DENIED => Verdict::Denied,
            _ => return Err(Corrupt),
        }))
    }
}

/// A packet that has been read from a socket.
pub(super) struct Arrival<'a> {
    pub source: Gid,
    pub route: Route,
    pub payload: &'a [u8],
}

impl Incoming for Arrival<'_> {
    fn source(&self) -> Gid {
        self.source
    }

    fn route(&self) -> &Route {
        &self.route
    }

    fn len(&self) -> usize {
        self.payload.len()
    }

    fn may_be_from(&self, port: Gid) -> bool {
        self.source == port
    }

    unsafe fn copy_to(&self, to: *mut u8) -> bool {
        // SAFETY: the caller vouches for the destination, which is never the link's own buffer.
        unsafe { self.payload.as_ptr().copy_to_nonoverlapping(to, self.payload.len()) };
        true
    }
}
