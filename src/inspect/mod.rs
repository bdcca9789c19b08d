//! Looking into running Verbline processes: who owns each queue, and what each connection waits for.
//!
//! A node that was built with [`inspect`](crate::Builder::inspect) opens a read-only socket, which
//! only processes of the same user and network namespace can reach. These functions are its client.
//!
//! ```no_run
//! for process in verbline::inspect::processes()? {
//!     for node in verbline::inspect::snapshot(process.pid)?.nodes {
//!         for connection in node.connections {
//!             println!("QP {:?}: {}", connection.lqpn, connection.diagnosis());
//!         }
//!     }
//! }
//! # Ok::<(), verbline::Error>(())
//! ```
//!
//! Every type here serializes. Later releases may add fields and variants: unknown fields are
//! ignored, and unknown variants are read as `Unknown`. Names come from peers, so escape them
//! before printing. [`Event`]'s `Display` and [`Connection::diagnosis`] do.

/// An enum that serializes and displays as a word, and reads a word that it lacks as `Unknown`.
macro_rules! vocabulary {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] $variant,)*
            /// It is not known, or is something from a later release.
            #[default]
            #[serde(other, rename = "unknown")]
            Unknown,
        }

        impl $crate::inspect::Vocabulary for $name {
            const WORDS: &[&str] = &[$($word,)* "unknown"];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)*
                    Self::Unknown => "unknown",
                })
            }
        }
    };
}

pub(crate) trait Vocabulary {
    const WORDS: &[&str];
}

mod client;
mod connection;
pub(crate) mod directory;
mod event;
pub(crate) mod protocol;
mod rows;

pub use self::client::{Watch, snapshot, watch};
pub use self::connection::{Connection, ConnectionState, Peer, Skipped, Wait};
pub use self::directory::{Process, processes};
pub use self::event::{Event, EventKind};
pub use self::rows::{Context, Cq, Mr, NodeSnapshot, Qp, QpPhase, Snapshot, Srq, Thread};
pub use crate::metrics::flow::Flow;
