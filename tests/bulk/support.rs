//! What the tests of long payloads do in a world.

use verbline::{Bytes, QpKind, SendError};

use crate::record::pattern;
use crate::world::{End, Fabric, World};

pub const MIB: usize = 1 << 20;
/// The shortest payload that goes by READ.
pub const THRESHOLD: usize = 512 << 10;

pub fn payload(seed: usize, len: usize) -> Bytes {
    pattern(seed, len).into()
}

impl Fabric {
    /// How many of a payload's bytes its receiver should READ.
    pub fn read_of(self, len: usize) -> u64 {
        if self.qp != QpKind::Ud && len >= THRESHOLD { len as u64 } else { 0 }
    }
}

impl World {
    /// If it is refused, it tries again only once it has been told to.
    #[track_caller]
    pub fn send(&mut self, End(member, connection): End, message: &Bytes) {
        loop {
            match self.worker(member).send_bytes(connection, message) {
                Err(SendError::Full) => {}
                outcome => return outcome.unwrap(),
            }
            self.until("it is writable", |world| world.record(member).writable.remove(&connection));
        }
    }

    #[track_caller]
    pub fn next_message(&mut self, member: usize) -> Bytes {
        self.until("a message arrives", |world| !world.record(member).messages.is_empty());
        self.record(member).messages.remove(0)
    }

    /// Sends a message, checks it, and returns how many of its bytes went by READ.
    #[track_caller]
    pub fn carry(&mut self, from: End, to: End, len: usize) -> u64 {
        let (message, before) = (payload(len, len), self.stats(to.0).read_bytes);
        self.send(from, &message);
        assert!(self.next_message(to.0) == message, "a message of {len} bytes was damaged");
        self.stats(to.0).read_bytes - before
    }

    /// Waits until a sender has exposed a slice, or on UD until its receiver has made room.
    #[track_caller]
    pub fn until_under_way(&mut self, sender: usize, receiver: usize) {
        self.until("the transfer is under way", |world| world.is_under_way(sender, receiver));
    }

    pub fn is_under_way(&self, sender: usize, receiver: usize) -> bool {
        self.stats(if self.fabric.qp == QpKind::Ud { receiver } else { sender }).transfer_bytes > 0
    }

    /// Waits until no worker holds anything for a channel or a transfer.
    #[track_caller]
    pub fn until_released(&mut self) {
        self.until_quiet();
        self.until("the gauges are at zero", |world| {
            let mut workers = world.members.iter().filter_map(|member| member.worker.as_ref());
            workers.all(|worker| worker.stats().transfer_bytes == 0)
        });
    }
}
