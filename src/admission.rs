//! The program's say in who may connect.

use std::fmt;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::NodeId;

/// A peer that asks to be [admitted](crate::Builder::admit). If the node has a key, the peer has
/// proven that it holds it. Its name and id are its own word.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Applicant {
    /// Its end of the TCP session.
    pub address: SocketAddr,
    /// The [name](crate::Builder::name) that it gives itself, and keeps for the session.
    pub name: Option<String>,
    /// The node, in this life of it.
    pub node: NodeId,
}

type Decide = dyn Fn(&Applicant) -> Result<(), String> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Hook(pub Arc<Decide>);

impl Hook {
    /// A panic's own text is not for the peer.
    pub fn ask(&self, applicant: &Applicant) -> Result<(), String> {
        catch_unwind(AssertUnwindSafe(|| self.0(applicant)))
            .unwrap_or_else(|_| Err("its admission hook panicked".into()))
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook(..)")
    }
}
