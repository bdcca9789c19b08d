//! Memory for long payloads.

use verbline_transport::block::Blocks;

use super::Worker;
use crate::{Buffer, Error};

impl Worker {
    /// Allocates `len` bytes that any worker of this node can send without a copy.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if there is not that much memory.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        Buffer::new(self.blocks(), len)
    }

    /// The node's, which all its devices share.
    pub(crate) fn blocks(&self) -> &Blocks {
        self.outlets.ports[0].queue.supplier().blocks()
    }
}
