//! What moves regions along: frames, completions, revocations, deadlines and endings.

use std::time::Instant;

use super::owner::Answer;
use super::{BatchId, PieceTag};
use crate::proto::mux::Violation;
use crate::wire::packet::Token;
use crate::wire::region::{GrantId, Head};
use crate::worker::{ConnectionId, Event, Handler, Worker};
use crate::{Error, ErrorKind};

impl Worker {
    pub(in crate::worker) fn on_region_frame(
        &mut self,
        token: Token,
        body: &[u8],
        handler: &mut impl Handler,
    ) -> Result<(), Violation> {
        if !self.connections.get(token).is_some_and(|connection| connection.known) {
            return Ok(());
        }
        let (head, payload) = Head::decode(body).ok_or("a malformed frame for regions")?;
        if head == Head::Notice {
            self.batches.notice_refused = false;
            handler(self, Event::Notice { connection: ConnectionId(token), payload });
        }
        self.obey_region_frame(token, head, payload)
    }

    fn obey_region_frame(
        &mut self,
        token: Token,
        head: Head,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let notice_taken = !self.batches.notice_refused;
        let Some(regions) = self.regions(token) else { return Ok(()) };
        let (owner, holder) = (&mut regions.owner, &mut regions.holder);
        match head {
            Head::Put { grant, offset } => {
                return owner.grants.get(grant).map_or(Ok(()), |hold| hold.put(offset, bytes));
            }
            Head::Data => return holder.on_data(bytes),
            Head::Revoked(grant) => {
                holder.revoked.insert(grant).ok_or("a revocation beyond the last slot")?;
            }
            Head::Confirm(grant) => {
                let succeeded = owner.grants.get(grant).is_some_and(|hold| hold.is_live());
                owner.owe(Answer::Done { succeeded })?;
            }
            Head::Get { grant, offset, len } => {
                owner.owe(Answer::Data { grant, offset, len: len as usize })?;
            }
            Head::Notice => owner.owe(Answer::Done { succeeded: notice_taken })?,
            Head::Done { succeeded } => holder.on_done(succeeded)?,
        }
        self.attend_regions(token);
        Ok(())
    }

    /// For a callback that has no room for the notice that it is being given.
    pub(crate) fn refuse_notice(&mut self) {
        self.batches.notice_refused = true;
    }

    pub(in crate::worker) fn on_piece_transferred(&mut self, tag: PieceTag, succeeded: bool) {
        let Some(connection) = self.connections.get_mut(tag.connection) else { return };
        if let (Some(link), Some(regions)) = (&mut connection.link, &mut connection.regions) {
            link.outstanding -= 1;
            // It is progress, which the check for stalls looks for here.
            link.packets_sent = link.packets_sent.wrapping_add(1);
            regions.holder.on_transferred(tag.place, succeeded);
            self.attend_regions(tag.connection);
        }
    }

    pub(in crate::worker) fn on_revoked(&mut self, token: Token, grant: GrantId) {
        if let Some(regions) = self.regions(token) {
            regions.owner.grants.revoke(grant);
            self.attend_regions(token);
        }
    }

    pub(in crate::worker) fn expire_batches(&mut self, now: Instant) {
        while let Some(&(deadline, BatchId(token, serial))) = self.batches.deadlines.first() {
            if deadline > now {
                return self.agenda.wake_at(deadline);
            }
            self.batches.deadlines.pop_first();
            if let Some(holder) = self.regions(token).map(|regions| &mut regions.holder)
                && let Some(timeout) = holder.running.get(&serial).map(|batch| batch.timeout)
            {
                holder.cut_short(serial, &Error::timed_out(timeout));
                self.attend_regions(token);
            }
        }
    }

    /// Fails the batches of a connection that is about to be reported closed.
    pub(in crate::worker) fn end_batches(
        &mut self,
        token: Token,
        error: Option<Error>,
        handler: &mut impl Handler,
    ) {
        let error = error.unwrap_or_else(|| Error::new(ErrorKind::Closed, "the connection closed"));
        let Some(holder) = self.regions(token).map(|regions| &mut regions.holder) else { return };
        while let Some(&serial) = holder.running.keys().next() {
            holder.cut_short(serial, &error);
        }
        self.report_batches(token, handler);
    }

    /// Only those that have ended by now, since the handler may end one with each that it hears.
    pub(in crate::worker) fn report_batches(&mut self, token: Token, handler: &mut impl Handler) {
        let Some(regions) = self.regions(token) else { return };
        regions.announced = false;
        for _ in 0..regions.holder.ended.len() {
            let ended = self.regions(token).and_then(|regions| regions.holder.ended.pop_front());
            let Some((serial, progress)) = ended else { return };
            let batch = BatchId(token, serial);
            if let Some(deadline) = progress.deadline {
                self.batches.deadlines.remove(&(deadline, batch));
            }
            // First, so that the rest are reported even if the handler panics.
            self.attend_regions(token);
            let result = progress.into_result();
            handler(self, Event::Transferred { batch, result: result.as_ref().copied() });
        }
    }
}
