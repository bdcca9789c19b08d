//! A reactor's grants, batches and notices.

use super::Core;
use crate::node::regions::RegionWork;
use crate::{BatchError, BatchId, ConnectionId, ErrorKind, Worker};

impl Core {
    /// Gives back a grant that must wait for the next connection.
    pub(super) fn start_region_work(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        work: RegionWork,
    ) -> Option<RegionWork> {
        match work {
            RegionWork::Grant { region, range, access, promise } => {
                let grant = worker.grant(connection, &region, range.clone(), access);
                if grant.as_ref().is_err_and(|error| error.kind() == ErrorKind::Closed) {
                    return Some(RegionWork::Grant { region, range, access, promise });
                }
                promise.keep(grant);
            }
            RegionWork::Transfer { batch, promise } => match worker.transfer(connection, batch) {
                Ok(batch) => drop(self.batches.insert(batch, promise)),
                Err(error) => promise.keep(Err(error)),
            },
        }
        None
    }

    pub(super) fn on_transferred(&mut self, batch: BatchId, result: Result<(), &BatchError>) {
        if let Some(promise) = self.batches.remove(&batch) {
            promise.keep(Ok(result.map_err(BatchError::clone)));
        }
    }

    pub(super) fn on_notice(&mut self, worker: &mut Worker, connection: ConnectionId, body: &[u8]) {
        let keep = |route| self.shared.notices.update(|notices| notices.push(route, body));
        if !self.route(connection).is_some_and(keep) {
            worker.refuse_notice();
        }
    }
}
