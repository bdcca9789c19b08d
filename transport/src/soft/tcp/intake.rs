//! The one buffer that an engine reads all its streams into.
//!
//! It serves one stream until the whole frames in it are used up. The stream keeps what is left of
//! a frame, so an idle stream costs next to nothing and a busy one is read in large pieces.

use std::net::TcpStream;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::wire::{Corrupt, Frame, HEADER_LEN, MAX_FRAME_LEN};

/// Enough to make the system call cheap, and little enough to stay in the cache.
const MAX_READ_LEN: usize = 256 << 10;

/// The peer has closed the stream, or it has failed.
pub(super) struct Ended;

#[derive(Default)]
pub(super) struct Intake {
    /// Empty until the first read.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Intake {
    /// Reads once, after the `partial` frame that was left over. Returns whether there may be
    /// frames to take. Anything that is still in the buffer is lost.
    #[inline]
    pub fn fill(&mut self, socket: &TcpStream, partial: &mut Vec<u8>) -> Result<bool, Ended> {
        if self.buffer.is_empty() {
            self.buffer = vec![0; MAX_FRAME_LEN + MAX_READ_LEN];
        }
        let (front, back) = self.buffer.split_at_mut(partial.len());
        let len = match net::recv(socket, &mut back[..MAX_READ_LEN], RecvFlags::empty()) {
            Ok((len @ 1.., _)) => len,
            Err(Errno::AGAIN) => return Ok(false),
            Ok(_) => return Err(Ended),
            Err(error) => {
                tracing::debug!(%error, "a data stream failed");
                return Err(Ended);
            }
        };
        // A long frame that trickles in must not be copied to and fro for each byte.
        if let Ok(Some(frame)) = Frame::decode(partial)
            && frame.len() > partial.len() + len
        {
            if partial.capacity() < partial.len() + len {
                // It doubles as bytes come, but never beyond the frame.
                partial.reserve_exact(len.max(partial.len()).min(frame.len() - partial.len()));
            }
            partial.extend_from_slice(&back[..len]);
            return Ok(false);
        }
        front.copy_from_slice(partial);
        (self.start, self.end) = (0, partial.len() + len);
        partial.clear();
        Ok(true)
    }

    /// The next whole frame, and its payload.
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<(Frame, &[u8])>, Corrupt> {
        let bytes = &self.buffer[self.start..self.end];
        let frame = Frame::decode(bytes)?.filter(|frame| frame.len() <= bytes.len());
        Ok(frame.map(|frame| {
            self.start += frame.len();
            (frame, &bytes[HEADER_LEN..frame.len()])
        }))
    }

    /// Saves what is left once there is no whole frame.
    #[inline]
    pub fn keep_rest(&self, partial: &mut Vec<u8>) {
        partial.reserve_exact(self.end - self.start);
        partial.extend_from_slice(&self.buffer[self.start..self.end]);
    }
}
