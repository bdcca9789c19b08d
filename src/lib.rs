//! Brokerless messaging over RDMA queue pairs and shared memory.
//!
//! A [`Worker`] is one core's reactor. It listens, connects and sends without blocking, and hands
//! what happens to a callback when it is polled.
//!
//! ```
//! use verbline::{Event, Worker};
//!
//! let mut server = Worker::builder().build()?;
//! let address = server.listen("127.0.0.1:0")?;
//!
//! let mut client = Worker::builder().build()?;
//! let connection = client.connect(address)?;
//! client.send(connection, b"hello")?;
//!
//! let mut reply = None;
//! while reply.is_none() {
//!     server.poll(|server, event| {
//!         if let Event::Message { connection, payload, .. } = event {
//!             server.send(connection, payload).expect("there is room for one reply");
//!         }
//!     });
//!     client.poll(|_, event| match event {
//!         Event::Message { payload, .. } => reply = Some(payload.to_vec()),
//!         Event::Closed { error, .. } => panic!("closed early: {error:?}"),
//!         _ => {}
//!     });
//! }
//! assert_eq!(reply.as_deref(), Some(&b"hello"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

#[cfg(feature = "serde")]
mod compat;
mod control;
mod environment;
mod error;
mod key;
mod metadata;
mod node;
mod options;
mod proto;
mod settings;
#[cfg(feature = "sim")]
pub mod sim;
mod wire;
mod worker;

pub use bytes::Bytes;
#[cfg(feature = "serde")]
pub use compat::serde::TypedCall;
pub use control::mail::{ConnectionInfo, NodeId};
pub use error::{Error, ErrorKind, Outcome, SendError};
pub use key::SharedKey;
pub use metadata::Metadata;
pub use node::{Abandoned, Call, Gap, HandlerError, Message, Node, NodeBuilder, NodeEvent, Open};
pub use node::{Operation, Peer, Publication, Publisher, Request, Responder, Stream, Subscribe};
pub use node::{Subscription, Task, Update};
pub use options::{CallOptions, Lag, SubscribeOptions};
pub use settings::{ConnectOptions, PollMode, QpKind, Transport};
pub use worker::{Builder, ConnectionId, DeviceEvent, Event, Stats, Worker};
pub use worker::{CallId, StreamId, SubscriptionId, TopicId};
pub use worker::{DatagramAddress, SendToError};

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/guide.md"))]
struct Manual;
