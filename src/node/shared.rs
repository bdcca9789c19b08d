//! What a node's handles and threads have in common.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use verbline_transport::block::Blocks;

use super::command::Commands;
use super::events::Events;
use super::messages::Inbox;
use super::meter::Meter;
use super::operation::Home;
use super::peer::Routes;
use super::publisher::Topics;
use super::regions::Notices;
use super::request::Load;
use super::serve::Service;
use super::shutdown::Life;
use super::tasks::Tasks;
use super::watched::Watched;
use crate::environment::Environment;
use crate::settings::Settings;
use crate::wire::name::Name;
use crate::worker::node::Listening;
use crate::{Error, NodeId, QpKind};

pub(super) struct Shared {
    pub id: NodeId,
    pub settings: Arc<Settings>,
    pub environment: Arc<dyn Environment>,
    pub qp: QpKind,
    pub longest_backoff: Duration,
    pub blocks: Blocks,
    /// One for each reactor.
    pub commands: Vec<Arc<Commands>>,
    pub listening: Listening,
    pub addresses: Mutex<Vec<SocketAddr>>,
    pub routes: Mutex<Routes>,
    pub services: RwLock<BTreeMap<Name, Service>>,
    pub load: Load,
    pub tasks: Tasks,
    pub topics: Watched<Topics>,
    pub inbox: Watched<Inbox>,
    pub events: Watched<Events>,
    pub notices: Watched<Notices>,
    pub stopping: AtomicBool,
    pub life: Watched<Life>,
    /// The process whose threads run it. `None` in a simulation, which has none.
    pub process: Option<u32>,
    pub home: Home,
    pub meter: Meter,
}

impl Shared {
    /// Whether this process is a forked child of the node's. It then has none of the threads, and
    /// their locks may be held for ever.
    pub fn is_inherited(&self) -> bool {
        self.process.is_some_and(|process| process != std::process::id())
    }

    pub fn check_running(&self) -> Result<(), Error> {
        if self.stopping.load(Ordering::Acquire) { Err(Error::shut_down()) } else { Ok(()) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A command that was pushed as its queue closed refers to that queue, and would keep it.
        self.commands.iter().for_each(|commands| commands.close());
    }
}

/// Shuts the node down when the program has dropped all that it made with it.
pub(super) struct Owner(pub Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.shut_down_unasked();
    }
}

/// A handle's way to its node.
#[derive(Clone)]
pub(super) struct Handle {
    pub shared: Arc<Shared>,
    /// `None` for what peers have caused, which must not be able to keep the node alive.
    _owner: Option<Arc<Owner>>,
}

impl Handle {
    pub fn owning(shared: Arc<Shared>) -> Self {
        Self { _owner: Some(Arc::new(Owner(Arc::clone(&shared)))), shared }
    }

    pub fn guest(shared: &Arc<Shared>) -> Self {
        Self { shared: Arc::clone(shared), _owner: None }
    }
}

impl std::ops::Deref for Handle {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}
