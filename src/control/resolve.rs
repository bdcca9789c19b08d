//! Calls that resolve a remote address.
//!
//! On RoCE the kernel waits for ARP within them, for about a second if nobody answers. One such
//! wait is well within a peer's patience, but a row of them would not be.

use std::time::Duration;

use verbline_transport::device::{self, Gid};

use super::Control;
use crate::{Error, ErrorKind};

const SLOW: Duration = Duration::from_millis(50);
/// For so long after a slow failure, the same address fails at once.
const REMEMBERED_FOR: Duration = Duration::from_secs(2);

impl Control {
    pub(crate) fn resolving<T>(
        &mut self,
        remote: Gid,
        call: impl FnOnce() -> device::Result<T>,
    ) -> Result<T, Error> {
        let start = self.environment.now();
        self.silent.retain(|_, (until, _)| *until > start);
        if let Some((_, why)) = self.silent.get(&remote) {
            return Err(why.clone());
        }
        let outcome = call().map_err(Error::device);
        let end = self.environment.now();
        if end - start >= SLOW {
            self.show_life();
            if let Err(why) = &outcome
                && why.kind() == ErrorKind::Transport
            {
                self.silent.insert(remote, (end + REMEMBERED_FOR, why.clone()));
            }
        }
        outcome
    }

    /// Sends heartbeats from the middle of a step, where no session may be ended.
    fn show_life(&mut self) {
        let now = self.environment.now();
        for (&id, session) in self.sessions.iter_mut().filter(|(_, each)| each.peer().is_some()) {
            session.send_heartbeat(now);
            if session.write(id, &mut *self.network).is_err() {
                self.unwritten.insert(id);
            }
        }
    }
}
