//! One connection's channels, found by id.
//!
//! Frames carry no generation. The accepting side ends each channel exactly once, and only then
//! does the opener reuse the slot, so an old frame always comes before the new channel's first.

use super::channel::{Channel, Pipe};
use crate::wire::channel::ChannelId;
use crate::wire::packet::Token;

/// Names one channel within a worker, and none after it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub connection: Token,
    /// How often the slot has been used, above the id.
    bits: u64,
}

impl Key {
    const ID_BITS: u32 = u16::BITS;

    /// For a notice that is about no channel.
    pub fn of_connection(connection: Token) -> Self {
        Self { connection, bits: 0 }
    }

    #[inline]
    pub fn id(self) -> ChannelId {
        ChannelId(self.bits as u16)
    }

    #[inline]
    pub fn generation(self) -> u64 {
        self.bits >> Self::ID_BITS
    }
}

#[derive(Default)]
struct Slot {
    generation: u64,
    /// It is on the ready list, perhaps for an earlier channel.
    listed: bool,
    channel: Option<Channel>,
}

/// What is left to see to when a channel has been removed.
pub(super) struct Remains {
    pub request_len: u32,
    pub uncounted: bool,
    pub pipe: Option<Box<Pipe>>,
}

pub(super) struct Table {
    connection: Token,
    /// The peer's channels, then ours.
    slots: [Vec<Slot>; 2],
    vacant: Vec<ChannelId>,
    open: usize,
}

impl Table {
    pub fn new(connection: Token) -> Self {
        Self { connection, slots: Default::default(), vacant: Vec::new(), open: 0 }
    }

    pub fn len(&self) -> usize {
        self.open
    }

    #[inline]
    fn slot(&self, id: ChannelId) -> Option<&Slot> {
        self.slots[usize::from(id.is_ours())].get(id.slot())
    }

    #[inline]
    fn slot_mut(&mut self, id: ChannelId) -> Option<&mut Slot> {
        self.slots[usize::from(id.is_ours())].get_mut(id.slot())
    }

    #[inline]
    pub fn get(&self, id: ChannelId) -> Option<&Channel> {
        self.slot(id)?.channel.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: ChannelId) -> Option<&mut Channel> {
        self.slot_mut(id)?.channel.as_mut()
    }

    #[inline]
    pub fn find(&mut self, key: Key) -> Option<&mut Channel> {
        self.slot_mut(key.id()).filter(|slot| slot.generation == key.generation())?.channel.as_mut()
    }

    /// The key of the channel that is in a slot, or was last.
    #[inline(always)]
    pub fn key(&self, id: ChannelId) -> Key {
        let generation = self.slot(id).map_or(0, |slot| slot.generation);
        Key { connection: self.connection, bits: generation << Key::ID_BITS | u64::from(id.0) }
    }

    /// The id that our next channel gets, unless there are too many.
    #[inline]
    pub fn next_id(&self) -> Option<ChannelId> {
        let used = self.slots[usize::from(true)].len();
        let unused = || (used < ChannelId::MAX_OPEN).then(|| ChannelId::new(true, used));
        // Made afresh, so that the compiler knows whose it is.
        self.vacant.last().map(|id| ChannelId::new(true, id.slot())).or_else(unused)
    }

    /// Whether the peer may open a channel with this id.
    #[inline]
    pub fn is_open_to_peer(&self, id: ChannelId) -> bool {
        !id.is_ours() && id.slot() < ChannelId::MAX_OPEN && self.get(id).is_none()
    }

    /// `id` is the [next](Self::next_id), or [open to the peer](Self::is_open_to_peer).
    #[inline(always)]
    pub fn insert(&mut self, id: ChannelId, channel: Channel) -> Key {
        if id.is_ours() {
            self.vacant.pop();
        }
        let slots = &mut self.slots[usize::from(id.is_ours())];
        if slots.len() <= id.slot() {
            grow(slots, id.slot() + 1);
        }
        let slot = &mut slots[id.slot()];
        slot.generation = (slot.generation + 1) % (1 << (u64::BITS - Key::ID_BITS));
        slot.channel = Some(channel);
        self.open += 1;
        Key { connection: self.connection, bits: slot.generation << Key::ID_BITS | u64::from(id.0) }
    }

    #[inline(always)]
    pub fn remove(&mut self, id: ChannelId) -> Option<Remains> {
        let place = &mut self.slot_mut(id)?.channel;
        let Channel { request_len, uncounted, ref mut pipe, .. } = *place.as_mut()?;
        let remains = Remains { request_len, uncounted, pipe: pipe.take() };
        *place = None;
        if id.is_ours() {
            self.vacant.push(id);
        }
        self.open -= 1;
        Some(remains)
    }

    /// Call after a removal, so that no other kind of channel gets the spare slot.
    pub fn withhold_spare(&mut self) {
        self.vacant.pop_if(|id| *id == ChannelId::SPARE);
    }

    /// Returns whether that changes it.
    #[inline]
    pub fn set_listed(&mut self, id: ChannelId, listed: bool) -> bool {
        self.slot_mut(id).is_some_and(|slot| std::mem::replace(&mut slot.listed, listed) != listed)
    }

    /// The id of every slot, in use or not.
    pub fn ids(&self) -> impl Iterator<Item = ChannelId> + use<> {
        let side = |ours: bool| {
            (0..self.slots[usize::from(ours)].len()).map(move |slot| ChannelId::new(ours, slot))
        };
        side(true).chain(side(false))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Channel> {
        self.slots.iter().flatten().filter_map(|slot| slot.channel.as_ref())
    }
}

#[cold]
fn grow(slots: &mut Vec<Slot>, len: usize) {
    slots.resize_with(len, Slot::default);
}

#[cfg(test)]
mod tests {
    use super::super::channel::Purpose;
    use super::*;
    use crate::wire::channel::Timeout;

    #[test]
    fn a_key_finds_its_own_channel_alone_as_generations_cross_each_power_of_two() {
        for bits in [16, 24, 32, 48] {
            let mut table = Table::new(Token::new(0, 0));
            let id = table.next_id().unwrap();
            let open =
                |table: &mut Table| table.insert(id, Channel::new(Purpose::Call, Timeout::NONE));
            let mut old = vec![open(&mut table)];
            table.slot_mut(id).unwrap().generation = (1 << bits) - 3;
            // After 2^48 channels in one slot, the first key would come again.
            for _ in 0..if bits < 48 { 6 } else { 3 } {
                table.remove(id);
                let key = open(&mut table);
                assert!(key.id() == id && table.find(key).is_some());
                assert!(old.iter().all(|&key| table.find(key).is_none()));
                old.push(key);
            }
        }
    }
}
