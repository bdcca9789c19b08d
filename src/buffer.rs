//! Memory from the library, for long payloads.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use verbline_transport::block::{Blocks, WriteLease};

use crate::{Error, ErrorKind};

/// Zeroed, page-aligned memory that a long payload is sent from without being copied on this side:
/// an adapter reads it in place, and a peer on shared memory copies it once.
///
/// Fill it, turn it into [`Bytes`], and send those or any slice of them as often as you like,
/// through the node that made it. Making one takes system calls and a descriptor, so it pays only
/// for long payloads.
///
/// **A peer on shared memory that has been sent any part of a buffer can read all of it.** Such a
/// peer is always a process of the same user.
///
/// ```
/// let worker = verbline::Worker::builder().build()?;
/// let mut buffer = worker.buffer(4 << 20)?;
/// buffer.fill(7);
/// let message = verbline::Bytes::from(buffer); // for `Worker::send_bytes`
/// assert_eq!(message.len(), 4 << 20);
/// # Ok::<(), verbline::Error>(())
/// ```
pub struct Buffer(WriteLease);

impl Buffer {
    pub(crate) fn new(blocks: &Blocks, len: usize) -> Result<Self, Error> {
        let failed = |why: &dyn fmt::Display| {
            Error::new(ErrorKind::Exhausted, format!("{why}; ask for less, or free some memory"))
        };
        let block = blocks.shareable(len).map_err(|why| failed(&why))?;
        block.write(0..len).map(Self).map_err(|why| failed(&why))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        buffer.0.freeze().into_bytes()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}
