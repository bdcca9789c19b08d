//! Brokerless calls, streams, pub/sub and messages over RDMA queue pairs, shared memory and TCP.
//!
//! ```
//! use verbline::Node;
//!
//! let server = Node::builder().start()?;
//! server.serve("echo", |request| async move { Ok(request.into_body()) })?;
//! let address = server.listen("127.0.0.1:0")?;
//!
//! let peer = Node::builder().start()?.peer(address);
//! assert_eq!(peer.call("echo", "hi").wait()?, "hi"); // or `.await`, on any runtime
//! # Ok::<(), verbline::Error>(())
//! ```
//!
//! There are two ways in, which talk to each other:
//!
//! - A [`Node`] runs reactors on threads of its own. Its handles work from any thread, and its
//!   [`Peer`]s dial and resubscribe by themselves.
//! - A [`Worker`] is one reactor that the program polls. It never blocks, and lends what arrives
//!   to a callback. It is the faster of the two, since nothing changes threads.
//!
//! An [`Error`] has a [kind](ErrorKind) for what went wrong, and an [outcome](Outcome) for what
//! became of the request. Dropping a [`Call`], an [`Open`] or a [`Subscribe`] cancels it, and
//! dropping an [`Operation`] neither sends nor takes a message unless its method says so.
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `cli`, the default | the `verbline` command; a library can leave it out |
//! | `serde` | typed calls |
//! | `tokio` | reactors as tasks, and the async I/O, stream and sink traits |
//! | `tower` | methods as services, and services as handlers |
//! | `sim` | whole systems in one process, on a virtual clock and a seed |
//! | `rdma-sys` | libibverbs linked at build time, instead of loaded at run time |

#![forbid(unsafe_code)]

mod admission;
mod buffer;
mod compat;
mod control;
mod datagram_address;
mod device_event;
pub mod doctor;
mod environment;
mod error;
pub mod fabric;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod golden;
mod identity;
pub mod inspect;
mod key;
mod kinds;
mod metadata;
pub mod metrics;
mod node;
mod options;
mod proto;
mod region;
mod settings;
#[cfg(feature = "sim")]
pub mod sim;
mod wire;
mod worker;

pub use admission::Applicant;
pub use buffer::Buffer;
pub use bytes::Bytes;
#[cfg(feature = "serde")]
pub use compat::TypedCall;
#[cfg(feature = "tokio")]
pub use compat::{Incoming, MessageSink, TokioWorker};
pub use datagram_address::DatagramAddress;
pub use device_event::{DeviceEvent, DeviceEventKind};
pub use error::{Error, ErrorKind, Outcome, SendError, SendToError};
pub use identity::{ConnectionInfo, NodeId, SkippedTransport};
pub use key::SharedKey;
pub use kinds::{QpKind, Transport};
pub use metadata::Metadata;
pub use metrics::stats::Stats;
#[cfg(feature = "tokio")]
pub use node::ByteStream;
#[cfg(feature = "tower")]
pub use node::Method;
pub use node::{Abandoned, Call, Gap, HandlerError, Listener, Message, Node, NodeBuilder};
pub use node::{NodeEvent, Notice, Open, Operation, Peer, Publication, Publisher, Request};
pub use node::{Responder, Stream, Subscribe, Subscription, Task, Update};
pub use options::{CallOptions, ConnectOptions, Lag, SubscribeOptions};
pub use region::{Access, Batch, BatchError, Descriptor, ReadGuard, Region, WriteGuard};
pub use settings::PollMode;
pub use worker::{BatchId, Builder, CallId, ConnectionId, Event, Grant, StreamId};
pub use worker::{SubscriptionId, TopicId, Worker};

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/bulk.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/metrics.md")]
#[doc = include_str!("../docs/pubsub.md")]
#[doc = include_str!("../docs/regions.md")]
#[doc = include_str!("../docs/tokio.md")]
#[doc = include_str!("../docs/worker.md")]
struct Manual;
