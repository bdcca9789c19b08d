//! How channels' frames get onto a link: straight from the program's bytes if nothing is in the
//! way, and otherwise from their queues. They leave as plain messages do.

use bytes::Bytes;
use verbline_transport::{copy_short, usually};

use super::Worker;
use super::link::{Link, Outlet};
use super::transfers::{self, Reads};
use crate::SendError;
use crate::proto::mux::{Exposed, Ledger, Mux, Piece, Sink, Unread};
use crate::wire::packet::{FrameKind, Token};

pub(super) struct Frames<'a, 'b> {
    pub link: &'a mut Link,
    pub outlet: &'a mut Outlet<'b>,
    pub reads: &'a mut Reads,
}

impl Sink for Frames<'_, '_> {
    fn longest(&self) -> usize {
        self.link.longest_body()
    }

    fn put(&mut self, kind: FrameKind, head: &[u8], body: &[u8]) -> Option<()> {
        let len = head.len() + body.len();
        self.link.packet_for(len, self.outlet)?.add(kind, len, fill(head, body));
        Some(())
    }

    fn put_chunk(&mut self, head: &[u8], bytes: &[u8], least: usize) -> Option<usize> {
        let packet = self.link.packet_for(head.len() + least, self.outlet)?;
        let len = bytes.len().min(packet.room() - head.len());
        packet.add(FrameKind::Chunk, head.len() + len, fill(head, &bytes[..len]));
        Some(len)
    }

    fn make_room(&mut self, len: usize) -> Option<()> {
        self.link.packet_for(len, self.outlet).map(drop)
    }

    fn can_read(&self) -> bool {
        transfers::can_read(self.link, self.outlet.queue)
    }

    fn read(&mut self, piece: Piece) -> Result<(), Unread> {
        // Short frames go ahead of it.
        self.link.seal(self.outlet);
        self.reads.post(self.link, self.outlet.queue, piece)
    }

    fn expose(&mut self, bytes: Bytes) -> Option<Exposed> {
        transfers::expose(self.link, self.outlet.queue, bytes)
    }
}

#[inline(always)]
pub(super) fn fill<'a>(head: &'a [u8], body: &'a [u8]) -> impl FnOnce(&mut [u8]) + Copy + 'a {
    #[inline(always)]
    move |frame| {
        let (start, rest) = frame.split_at_mut(head.len());
        start.copy_from_slice(head);
        copy_short(body, rest);
    }
}

impl Worker {
    /// The channels of a connection that has any.
    #[inline(always)]
    pub(super) fn mux(&mut self, token: Token) -> Option<&mut Mux> {
        self.connections.get_mut(token)?.mux.as_deref_mut()
    }

    /// Writes a frame now, or returns false. Unless it has left, the connection is then due.
    #[inline(always)]
    pub(super) fn write_frame<const HEAD: usize>(
        &mut self,
        token: Token,
        kind: FrameKind,
        head: [u8; HEAD],
        body: &[u8],
    ) -> bool {
        let Some(connection) = self.connections.get_mut(token) else { return false };
        let clear = usually(connection.backlog.is_empty())
            && connection.takes_messages()
            && usually(body.len() <= connection.max_message_len);
        let Some(link) = connection.link.as_mut().filter(|_| clear) else { return false };
        let (len, fill) = (HEAD + body.len(), fill(&head, body));
        if let Some(packet) = &mut link.open
            && connection.listed.due
            && self.outlets.packing
            && packet.fits(len)
        {
            packet.add(kind, len, fill);
            return true;
        }
        if connection.last_prompt_turn != self.turn {
            let mut outlet = self.outlets.of(link);
            outlet.queue.expect_send();
            let sent = match link.reliable.is_some() {
                true => link.send_inline::<true, _>(kind, len, fill, &mut outlet),
                false => link.send_inline::<false, _>(kind, len, fill, &mut outlet),
            };
            if sent.is_ok() {
                connection.last_prompt_turn = self.turn;
                self.agenda.follow(
                    connection,
                    &*self.outlets.environment,
                    self.settings.idle_after,
                );
                return true;
            }
        }
        // A copy, so that the paths above can keep theirs in registers.
        self.begin_packet_with(token, kind, &{ head }, body)
    }

    #[inline(never)]
    fn begin_packet_with(
        &mut self,
        token: Token,
        kind: FrameKind,
        head: &[u8],
        body: &[u8],
    ) -> bool {
        let link = self.connections.get_mut(token).and_then(|connection| connection.link.as_mut());
        let written =
            link.filter(|link| link.fits_whole(head.len() + body.len())).and_then(|link| {
                let (outlet, reads) = &mut self.outlets.with_reads(link);
                Frames { link, outlet, reads }.put(kind, head, body)
            });
        written.map(|()| self.see_off(token)).is_some()
    }

    /// Changes a connection's channels, and sees to whatever they then have to send.
    pub(super) fn with_mux<T>(
        &mut self,
        token: Token,
        change: impl FnOnce(&mut Mux, &mut Ledger) -> T,
    ) -> Option<T> {
        let connection = self.connections.get_mut(token)?;
        let mux = connection.mux(&self.settings);
        let outcome = change(mux, &mut self.ledger);
        if mux.needs_serving() {
            self.agenda.mark_due(connection);
            if std::mem::replace(&mut connection.last_prompt_turn, self.turn) != self.turn {
                self.serve_due();
            }
        }
        Some(outcome)
    }

    /// Like [`with_mux`](Self::with_mux), for what a closing connection refuses.
    pub(super) fn with_open_mux<T>(
        &mut self,
        token: Token,
        change: impl FnOnce(&mut Mux) -> Result<T, SendError>,
    ) -> Result<T, SendError> {
        let open = |mux: &mut Mux, _: &mut Ledger| (!mux.closing).then(|| change(mux));
        self.with_mux(token, open).flatten().unwrap_or(Err(SendError::Closed))
    }
}
