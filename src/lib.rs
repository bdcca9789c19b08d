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

#![forbid(unsafe_code)]

mod admission;
mod buffer;
mod compat;
mod control;
pub mod doctor;
mod environment;
mod error;
pub mod fabric;
#[cfg(test)]
mod fuzz;
pub mod inspect;
mod key;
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
#[cfg(any(feature = "serde", feature = "tokio", feature = "tower"))]
pub use compat::*;
pub use control::mail::{ConnectionInfo, NodeId};
pub use error::{Error, ErrorKind, Outcome, SendError};
pub use key::SharedKey;
pub use metadata::Metadata;
pub use node::{Abandoned, Call, Gap, HandlerError, Message, Node, NodeBuilder, NodeEvent, Open};
pub use node::{Listener, Notice};
pub use node::{Operation, Peer, Publication, Publisher, Request, Responder, Stream, Subscribe};
pub use node::{Subscription, Task, Update};
pub use options::{CallOptions, Lag, SubscribeOptions};
pub use region::{Access, Batch, BatchError, Descriptor, ReadGuard, Region, WriteGuard};
pub use settings::{ConnectOptions, PollMode, QpKind, Transport};
pub use worker::{BatchId, Grant};
pub use worker::{Builder, ConnectionId, DeviceEvent, DeviceEventKind, Event, Stats, Worker};
pub use worker::{CallId, StreamId, SubscriptionId, TopicId};
pub use worker::{DatagramAddress, SendToError};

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
