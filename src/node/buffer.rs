//! Memory for long payloads.

use super::Node;
use crate::{Buffer, Error};

impl Node {
    /// Allocates `len` bytes that any of this node's handles can send without a copy.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if there is not that much memory.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        Buffer::new(&self.0.blocks, len)
    }
}
