//! Regions: a batch that succeeds has moved every byte, and none moves after a revocation.
//!
//! A caller grants a region and sends its descriptor with a call, whose handler runs the batch.

use verbline::{Access, Batch, BatchError, Descriptor, Error, ErrorKind, Grant, Metadata, Region};

use super::{CallNumber, Ledger};
use crate::chance::Chance;
use crate::payload::{Label, any_len};

const CONTENT: u64 = 2;
const NOTICE: u64 = 3;
/// What the owner puts in a region when it has it back.
const REUSED: u64 = 4;

pub(super) struct Transfer {
    granted: Region,
    access: Access,
    reused: bool,
    local: Option<Region>,
    succeeded: bool,
    noticed: bool,
}

impl CallNumber {
    pub const DESCRIPTOR_KEY: &str = "descriptor";

    fn label(self, sequence: u64) -> Label {
        Label { owner: self.0, sequence }
    }

    fn fill(self, region: &Region, sequence: u64) {
        let mut bytes = region.write(..).expect("nothing else has the region");
        bytes.copy_from_slice(&self.label(sequence).payload(region.len()));
    }

    fn check(self, region: &Region, sequence: u64) {
        let bytes = region.write(..).expect("nothing else has the region");
        assert_eq!(Label::of(&bytes), self.label(sequence));
    }
}

impl Ledger {
    /// What to grant for a call.
    pub fn lend(
        &mut self,
        call: CallNumber,
        allocate: impl FnOnce(usize) -> Result<Region, Error>,
    ) -> (Region, Access) {
        let len = any_len(&mut self.rng).max(any_len(&mut self.rng));
        let (granted, access) =
            (allocate(len).unwrap(), self.rng.pick(&[Access::Read, Access::Write]));
        if access == Access::Read {
            call.fill(&granted, CONTENT);
        }
        let (reused, local, succeeded, noticed) = Default::default();
        let region = granted.clone();
        self.transfers
            .insert(call, Transfer { granted, access, reused, local, succeeded, noticed });
        (region, access)
    }

    /// Once the call has ended, whether or not its batch has.
    pub fn take_back(&mut self, call: CallNumber, grant: Grant) {
        drop(grant);
        let answered = self.was_answered(call) == Some(true);
        let transfer = self.transfers.get_mut(&call).unwrap();
        if answered {
            call.check(&transfer.granted, CONTENT);
        }
        call.fill(&transfer.granted, REUSED);
        transfer.reused = true;
    }

    pub fn batch(
        &mut self,
        call: CallNumber,
        metadata: &Metadata,
        allocate: impl FnOnce(usize) -> Result<Region, Error>,
    ) -> Batch {
        let remote = metadata.get(CallNumber::DESCRIPTOR_KEY).unwrap();
        let remote = Descriptor::from_bytes(remote).unwrap();
        let (len, hasty) =
            (remote.len(), !self.is_sheltered(self.pair_of(call)) && self.rng.one_in(5));
        let (local, cut) = (allocate(len).unwrap(), self.rng.usize(1..len));
        let batch = if remote.access() == Access::Read {
            Batch::new().read(&local, cut.., &remote, cut).read(&local, ..cut, &remote, 0)
        } else {
            call.fill(&local, CONTENT);
            Batch::new().write(&local, cut.., &remote, cut).write(&local, ..cut, &remote, 0)
        };
        self.transfers.get_mut(&call).unwrap().local = Some(local);
        let batch = batch.notice(call.label(NOTICE).payload(self.rng.usize(12..=200)));
        if hasty { batch.timeout(self.rng.moment()) } else { batch }
    }

    pub fn end_batch(&mut self, call: CallNumber, result: Result<(), &BatchError>) {
        if let Err(failure) = result {
            // A `Node` may have dialled again between the grant and the call.
            if failure.error().kind() != ErrorKind::InvalidInput {
                self.judge("batch", self.pair_of(call), failure.error());
            }
            return;
        }
        let transfer = self.transfers.get_mut(&call).unwrap();
        transfer.succeeded = true;
        call.check(transfer.local.as_ref().unwrap(), CONTENT);
        self.tally.count(format_args!("batch succeeded: {:?}", transfer.access));
    }

    pub fn notice(&mut self, payload: &[u8]) {
        let Label { owner, sequence } = Label::of(payload);
        let transfer = self.transfers.get_mut(&CallNumber(owner)).unwrap();
        let repeated = std::mem::replace(&mut transfer.noticed, true);
        assert!(sequence == NOTICE && !repeated, "call {owner} has a wrong or second notice");
    }

    /// While the workers live: none has held on to a region, or written one that was taken back.
    pub fn audit_regions(&self) {
        for (call, transfer) in &self.transfers {
            for region in transfer.local.iter().chain([&transfer.granted]) {
                assert!(region.write(..).is_ok(), "a region of {call:?} is still in use");
            }
            if transfer.reused {
                call.check(&transfer.granted, REUSED);
            }
        }
    }

    /// It also frees the regions, which stay pinned for as long as they live.
    pub(super) fn audit_notices(&mut self) {
        for (call, transfer) in std::mem::take(&mut self.transfers) {
            assert!(transfer.noticed || !transfer.succeeded, "the notice of {call:?} was lost");
        }
    }
}
