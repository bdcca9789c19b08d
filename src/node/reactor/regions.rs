//! A reactor's grants, batches and notices.

use super::Core;
use crate::node::regions::RegionWork;
use crate::{BatchError, BatchId, ConnectionId, Worker};

impl Core {
    pub(super) fn start_region_work(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        work: RegionWork,
    ) {
        match work {
            RegionWork::Grant { region, range, access, promise } => {
                promise.keep(worker.grant(connection, &region, range, access));
            }
            RegionWork::Transfer { batch, promise } => match worker.transfer(connection, batch) {
                Ok(batch) => drop(self.batches.insert(batch, promise)),
                Err(error) => promise.keep(Err(error)),
            },
        }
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
