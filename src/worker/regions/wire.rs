//! How regions' frames, READs and WRITEs get onto a link.

use verbline_transport::device::Remote;
use verbline_transport::queue::{Refusal, SendTag};

use super::progress::Cargo;
use crate::wire::packet::{FrameKind, Token};
use crate::wire::region::Head;
use crate::worker::link::{Link, Outlet};

/// Bytes begin a new packet rather than make do with less room than this.
const LEAST_CHUNK: usize = 128;

/// Whose a READ or WRITE is, and its place among that connection's.
#[derive(Clone, Copy)]
pub(in crate::worker) struct PieceTag {
    pub(super) connection: Token,
    pub(super) place: u8,
}

impl PieceTag {
    const MARK: u64 = 1 << 63;

    /// `None` if the transfer is not for a region.
    pub fn of(SendTag(bits): SendTag) -> Option<Self> {
        let tag = Self { connection: bits.into(), place: (bits >> Token::BITS) as u8 };
        (bits & Self::MARK != 0).then_some(tag)
    }

    fn encode(self) -> SendTag {
        SendTag(Self::MARK | u64::from(self.place) << Token::BITS | self.connection.bits())
    }
}

pub(super) struct Wire<'a, 'b> {
    pub link: &'a mut Link,
    pub outlet: &'a mut Outlet<'b>,
}

impl Wire<'_, '_> {
    /// Writes a frame, unless it has to wait.
    pub fn put(&mut self, head: Head, bytes: &[u8]) -> Option<()> {
        self.put_at_least(bytes.len(), head, bytes).map(drop)
    }

    /// Writes a frame with as many of the bytes as fit, and returns how many that was.
    pub fn put_some(&mut self, head: Head, bytes: &[u8]) -> Option<usize> {
        self.put_at_least(bytes.len().min(LEAST_CHUNK), head, bytes)
    }

    fn put_at_least(&mut self, least: usize, head: Head, bytes: &[u8]) -> Option<usize> {
        let mut buffer = [0; Head::LONGEST];
        let head = head.encode(&mut buffer);
        let packet = self.link.packet_for(head.len() + least, self.outlet)?;
        let len = bytes.len().min(packet.room() - head.len());
        packet.add(FrameKind::Region, head.len() + len, |body| {
            body[..head.len()].copy_from_slice(head);
            body[head.len()..].copy_from_slice(&bytes[..len]);
        });
        Some(len)
    }

    /// Posts a READ or a WRITE, or gives its memory back.
    pub fn post(
        &mut self,
        cargo: Cargo,
        remote: Remote,
        tag: PieceTag,
    ) -> Result<(), (Cargo, Refusal)> {
        // What has been packed is short, and should not wait behind this.
        self.link.seal(self.outlet);
        let (queue, link) = (&mut *self.outlet.queue, &mut *self.link);
        match cargo {
            Cargo::Sink(sink) => queue
                .read(link.qp, &link.destination, sink, remote, tag.encode())
                .map_err(|refused| (Cargo::Sink(refused.memory), refused.reason))?,
            Cargo::Source(source) => queue
                .write(link.qp, &link.destination, source, remote, tag.encode())
                .map_err(|refused| (Cargo::Source(refused.memory), refused.reason))?,
        }
        link.outstanding += 1;
        Ok(())
    }
}
