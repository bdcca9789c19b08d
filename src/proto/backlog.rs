//! Accepted messages that no packet has had room for yet, in one reusable allocation.

use std::collections::VecDeque;

use bytes::Bytes;
use verbline_transport::copy_short;

/// Each entry is two of these and then its bytes: the message's length, and how much is left.
const FIELD_LEN: usize = size_of::<u32>();
const ENTRY_HEADER_LEN: usize = 2 * FIELD_LEN;

/// What remains to be sent of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unsent<'a> {
    pub total_len: usize,
    pub rest: &'a [u8],
}

impl<'a> Unsent<'a> {
    pub fn whole(message: &'a [u8]) -> Self {
        Self { total_len: message.len(), rest: message }
    }

    pub fn is_whole(&self) -> bool {
        self.rest.len() == self.total_len
    }

    /// Whether it only keeps the place of a [long message](Backlog::push_long).
    #[inline]
    pub fn is_long(&self) -> bool {
        self.rest.is_empty() && self.total_len > 0
    }
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    bytes: Vec<u8>,
    /// Where the first entry begins, and where the last ends.
    start: usize,
    end: usize,
    /// The long messages that have not been started.
    long: VecDeque<Bytes>,
    /// The length of those, and of one that is under way.
    long_bytes: usize,
    long_under_way: bool,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// The bytes that count against its limit.
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start + self.long_bytes
    }

    /// Whether a message fits within `limit` bytes. An empty backlog takes any one message.
    #[inline]
    pub fn admits(&self, len: usize, limit: usize) -> bool {
        self.is_empty() || self.has_room(len, limit)
    }

    #[inline(always)]
    fn has_room(&self, len: usize, limit: usize) -> bool {
        self.len() + ENTRY_HEADER_LEN + len <= limit
    }

    /// Adds a message after others, unless that takes more than a copy or exceeds `limit`.
    #[inline(always)]
    pub fn try_append(&mut self, message: &[u8], limit: usize) -> bool {
        !self.is_empty()
            && self.has_room(message.len(), limit)
            && self.write(Unsent::whole(message))
    }

    /// Returns whether the allocation had room.
    #[inline(always)]
    fn write(&mut self, Unsent { total_len, rest }: Unsent<'_>) -> bool {
        let end = self.end + ENTRY_HEADER_LEN + rest.len();
        let Some(entry) = self.bytes.get_mut(self.end..end) else { return false };
        let (head, body) = entry.split_at_mut(ENTRY_HEADER_LEN);
        head.copy_from_slice(&header(total_len, rest.len()));
        copy_short(rest, body);
        self.end = end;
        true
    }

    #[inline]
    pub fn push(&mut self, message: Unsent<'_>) {
        // Moving what is left costs no more than did adding what has gone.
        if self.start > 0 && self.start >= self.end - self.start {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if !self.write(message) {
            self.bytes.truncate(self.end);
            self.bytes.extend_from_slice(&header(message.total_len, message.rest.len()));
            self.bytes.extend_from_slice(message.rest);
            self.end = self.bytes.len();
        }
    }

    /// Adds a message that is not copied, and leaves by other means.
    pub fn push_long(&mut self, message: Bytes) {
        self.push(Unsent { total_len: message.len(), rest: &[] });
        self.long_bytes += message.len();
        self.long.push_back(message);
    }

    /// A long message whose turn has come. It stays in the way until it is
    /// [finished](Self::finish_long).
    #[inline]
    pub fn start_long(&mut self) -> Option<Bytes> {
        if self.long.is_empty() || self.long_under_way || !self.front()?.is_long() {
            return None;
        }
        self.long_under_way = true;
        self.long.pop_front()
    }

    pub fn is_long_under_way(&self) -> bool {
        self.long_under_way
    }

    pub fn finish_long(&mut self) {
        if std::mem::take(&mut self.long_under_way) {
            self.long_bytes -= self.front().map_or(0, |message| message.total_len);
            self.shorten_front(None);
        }
    }

    #[inline]
    pub fn front(&self) -> Option<Unsent<'_>> {
        first_of(&self.bytes[self.start..self.end])
    }

    /// Offers whole messages from the front, and removes each that is taken.
    #[inline]
    pub fn take_while(&mut self, mut take: impl FnMut(&[u8]) -> bool) {
        let mut entries = &self.bytes[self.start..self.end];
        while let Some(message) = first_of(entries).filter(Unsent::is_whole)
            && take(message.rest)
        {
            entries = &entries[ENTRY_HEADER_LEN + message.rest.len()..];
        }
        self.start = self.end - entries.len();
    }

    /// Leaves only the last `left` bytes of the first message, or with `None` nothing of it.
    #[inline]
    pub fn shorten_front(&mut self, left: Option<usize>) {
        let Some(Unsent { total_len, rest }) = self.front() else { return };
        let end = self.start + ENTRY_HEADER_LEN + rest.len();
        self.start = left.map_or(end, |left| end - left - ENTRY_HEADER_LEN);
        if let Some(left) = left {
            self.bytes[self.start..][..ENTRY_HEADER_LEN].copy_from_slice(&header(total_len, left));
        }
    }

    /// Frees the allocation if nothing waits.
    pub fn shrink(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        }
    }
}

#[inline(always)]
fn first_of(entries: &[u8]) -> Option<Unsent<'_>> {
    let (header, bytes) = entries.split_first_chunk()?;
    let header = u64::from_ne_bytes(*header);
    Some(Unsent { total_len: (header >> 32) as usize, rest: &bytes[..header as u32 as usize] })
}

#[inline]
fn header(total_len: usize, left: usize) -> [u8; ENTRY_HEADER_LEN] {
    ((total_len as u64) << 32 | left as u64).to_ne_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_back_in_order_from_where_they_were_left() {
        let mut backlog = Backlog::default();
        backlog.push(Unsent { total_len: 9, rest: b"defghi" });
        backlog.push(Unsent::whole(b""));
        backlog.shorten_front(Some(2));
        assert_eq!(backlog.front(), Some(Unsent { total_len: 9, rest: b"hi" }));
        backlog.shorten_front(None);
        backlog.push(Unsent::whole(b"last"));
        assert_eq!(backlog.front(), Some(Unsent::whole(b"")));
        backlog.shorten_front(None);
        assert_eq!(backlog.front(), Some(Unsent::whole(b"last")));
        backlog.shorten_front(None);
        assert!(backlog.is_empty() && backlog.front().is_none());
    }

    #[test]
    fn empty_messages_count_against_the_limit_and_only_an_empty_backlog_exceeds_it() {
        let mut backlog = Backlog::default();
        assert!(backlog.admits(1000, 16));
        backlog.push(Unsent::whole(b""));
        assert!(backlog.admits(0, 16) && !backlog.admits(1, 16));
    }
}
