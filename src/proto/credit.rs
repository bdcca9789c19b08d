//! Buffer credits, which keep a shared receive queue from running dry.
//!
//! A credit stands for one receive buffer that is really posted. Each connection's window has a
//! small floor, doubles while its sender runs out, and never keeps more than an equal share of
//! what is spare.
//!
//! Credits ride on any packet. When none is going their way they go in a control packet, for
//! which each connection has one buffer apart. Only one is on its way at a time, and it always
//! grants something: so either the peer has a credit, or it has spent one on a packet that frees
//! the control buffer. Neither side can be left waiting for the other.

use verbline_transport::rarely;

use crate::wire::packet::Flow;

/// Two, so that in a ping-pong the next request need not wait for a credit.
const FLOOR: u8 = 2;
const MAX_WINDOW: u8 = 64;
/// The floor, and the control buffer.
pub(crate) const BUFFERS_PER_CONNECTION: u32 = FLOOR as u32 + 1;

/// The peer sent a packet that no buffer was promised for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Overdrawn;

/// The buffers of one SRQ, as shared out among its connections.
#[derive(Debug, Default)]
pub(crate) struct CreditPool {
    /// Buffers that may be promised.
    capacity: u32,
    /// What all connections' floors take, and what their windows take beyond that.
    floors: u32,
    extras: u32,
    /// Connections that have asked for more than the floor, and each one's share beyond it.
    bidders: u32,
    share: u8,
}

impl CreditPool {
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn add_capacity(&mut self, buffers: u32) {
        self.capacity += buffers;
        self.divide();
    }

    /// Whether one more connection's floor would be backed by buffers.
    pub fn has_room_for_connection(&self) -> bool {
        self.free() >= BUFFERS_PER_CONNECTION
    }

    /// Whether more buffers would let a window grow, if windows may take `headroom` in all.
    #[inline]
    pub fn is_short(&self, headroom: u32) -> bool {
        self.bidders > 0
            && self.share < MAX_WINDOW - FLOOR
            && self.capacity < self.floors + headroom
    }

    fn free(&self) -> u32 {
        self.capacity.saturating_sub(self.floors + self.extras)
    }

    fn divide(&mut self) {
        let each = self.capacity.saturating_sub(self.floors) / self.bidders.max(1);
        self.share = each.min((MAX_WINDOW - FLOOR).into()) as u8;
    }
}

/// Both directions of one connection's credits.
#[derive(Debug)]
pub(crate) struct Credits {
    /// Packets that we may send.
    available: u32,
    may_send_control: bool,
    /// The most that the peer may hold, and what it holds or has spent on packets still to come.
    window: u8,
    granted: u8,
    saw_control: bool,
    bidding: bool,
    /// Grant nothing for now.
    pub paused: bool,
}

impl Credits {
    /// Takes a floor from the pool, overcommitting it if it has no room.
    pub fn open(pool: &mut CreditPool) -> Self {
        pool.floors += BUFFERS_PER_CONNECTION;
        pool.divide();
        Self {
            available: 0,
            may_send_control: true,
            window: FLOOR,
            granted: 0,
            saw_control: false,
            bidding: false,
            paused: false,
        }
    }

    pub fn close(mut self, pool: &mut CreditPool) {
        self.rest(pool);
        self.resize(FLOOR, pool);
        pool.floors -= BUFFERS_PER_CONNECTION;
        pool.divide();
    }

    /// How many packets the peer could send without hearing from us again.
    pub fn promised(&self) -> u32 {
        u32::from(self.granted) + u32::from(!self.saw_control)
    }

    pub fn available(&self) -> u32 {
        self.available
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.available > 0
    }

    /// Whether one more packet could follow the next.
    #[inline]
    pub fn can_send_two(&self) -> bool {
        self.available > 1
    }

    /// Spends a credit on a packet of frames.
    #[inline]
    pub fn spend(&mut self) -> Flow {
        self.available -= 1;
        Flow { hungry: self.available == 0, ..self.grant() }
    }

    /// Whether the peer is running low with no packet of ours to carry credits.
    #[inline]
    pub fn control_due(&self) -> bool {
        2 * self.granted < self.window && self.may_send_control && !self.paused
    }

    /// The header of a control packet, which must be [due](Self::control_due).
    pub fn control(&mut self) -> Flow {
        self.may_send_control = false;
        Flow { control: true, ..self.grant() }
    }

    #[inline]
    fn grant(&mut self) -> Flow {
        let credits = if rarely(self.paused) { 0 } else { self.window - self.granted };
        self.granted += credits;
        Flow { credits, control_seen: std::mem::take(&mut self.saw_control), ..Flow::default() }
    }

    /// Accounts for a packet from the peer.
    #[inline(always)]
    pub fn receive(&mut self, flow: Flow, pool: &mut CreditPool) -> Result<(), Overdrawn> {
        self.available = self.available.saturating_add(flow.credits.into());
        self.may_send_control |= flow.control_seen;
        if rarely(flow.control) {
            return if std::mem::replace(&mut self.saw_control, true) {
                Err(Overdrawn)
            } else {
                Ok(())
            };
        }
        if rarely(self.granted == 0) {
            return Err(Overdrawn);
        }
        self.granted -= 1;
        if rarely(self.window > FLOOR + pool.share) {
            self.resize(self.window - 1, pool);
        } else if rarely(flow.hungry) {
            self.grow(pool);
        }
        Ok(())
    }

    fn grow(&mut self, pool: &mut CreditPool) {
        if !std::mem::replace(&mut self.bidding, true) {
            pool.bidders += 1;
            pool.divide();
        }
        let affordable = u32::from(self.window) + pool.free().min(self.window.into());
        self.resize((affordable as u8).min(FLOOR + pool.share).max(self.window), pool);
    }

    fn resize(&mut self, window: u8, pool: &mut CreditPool) {
        pool.extras = pool.extras + u32::from(window) - u32::from(self.window);
        self.window = window;
    }

    /// Whether we hold more than an idle connection should.
    pub fn has_surplus(&self) -> bool {
        self.available > FLOOR.into()
    }

    /// Gives up the surplus, but for the credit that the packet which says so will spend.
    pub fn take_surplus(&mut self) -> u8 {
        let surplus = self.available.saturating_sub(u32::from(FLOOR) + 1).min(u8::MAX.into());
        self.available -= surplus;
        surplus as u8
    }

    /// The peer has given up credits.
    pub fn take_back(&mut self, credits: u8, pool: &mut CreditPool) -> Result<(), Overdrawn> {
        self.granted = self.granted.checked_sub(credits).ok_or(Overdrawn)?;
        self.rest(pool);
        Ok(())
    }

    /// The peer has gone quiet: the window keeps only what the peer already holds.
    pub fn rest(&mut self, pool: &mut CreditPool) {
        self.resize(self.granted.max(FLOOR), pool);
        if std::mem::take(&mut self.bidding) {
            pool.bidders -= 1;
            pool.divide();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    /// One end of a connection, with the packets on their way to it.
    struct End {
        credits: Credits,
        arriving: VecDeque<(Flow, u8)>,
    }

    /// Several connections between two workers.
    struct World {
        pools: [CreditPool; 2],
        connections: Vec<[End; 2]>,
    }

    impl World {
        fn new(connections: usize, spare: u32) -> Self {
            let mut pools = [CreditPool::default(), CreditPool::default()];
            for pool in &mut pools {
                pool.add_capacity(connections as u32 * BUFFERS_PER_CONNECTION + spare);
            }
            let end = |pool: &mut CreditPool| End {
                credits: Credits::open(pool),
                arriving: VecDeque::new(),
            };
            let connections = (0..connections).map(|_| pools.each_mut().map(end)).collect();
            Self { pools, connections }
        }

        fn send(&mut self, connection: usize, side: usize, give_back: bool) {
            let ends = &mut self.connections[connection];
            if ends[side].credits.can_send() {
                let returned = if give_back { ends[side].credits.take_surplus() } else { 0 };
                let flow = ends[side].credits.spend();
                ends[1 - side].arriving.push_back((flow, returned));
            }
        }

        /// Takes one packet, and sends a control packet if one is due. Returns whether it did
        /// either.
        fn poll(&mut self, connection: usize, side: usize) -> bool {
            let (ends, pool) = (&mut self.connections[connection], &mut self.pools[side]);
            let packet = ends[side].arriving.pop_front();
            if let Some((flow, returned)) = packet {
                ends[side].credits.receive(flow, pool).unwrap();
                if returned > 0 {
                    ends[side].credits.take_back(returned, pool).unwrap();
                }
            }
            let due = ends[side].credits.control_due();
            if due {
                let flow = ends[side].credits.control();
                ends[1 - side].arriving.push_back((flow, 0));
            }
            due || packet.is_some()
        }

        fn settle(&mut self) {
            let ends: Vec<_> = (0..self.connections.len()).flat_map(|c| [(c, 0), (c, 1)]).collect();
            while ends.iter().filter(|&&(connection, side)| self.poll(connection, side)).count() > 0
            {
            }
        }
    }

    proptest! {
        #[test]
        fn promises_never_exceed_buffers_and_no_sender_is_left_without_credit(
            spare in 0..100u32,
            steps in prop::collection::vec((0..3usize, 0..2usize, 0..20u8), 0..600),
        ) {
            let mut world = World::new(3, spare);
            for (connection, side, action) in steps {
                match action {
                    0 => world.connections[connection][side].credits.rest(&mut world.pools[side]),
                    1..10 => world.send(connection, side, action == 1),
                    _ => _ = world.poll(connection, side),
                }
                let promised: u32 = world.connections.iter().map(|c| c[side].credits.promised()).sum();
                let arriving: usize = world.connections.iter().map(|c| c[side].arriving.len()).sum();
                prop_assert!(arriving as u32 <= promised && promised <= world.pools[side].capacity);
            }
            world.settle();
            for ends in world.connections {
                for (end, pool) in ends.into_iter().zip(&mut world.pools) {
                    prop_assert!(end.credits.can_send());
                    end.credits.close(pool);
                }
            }
            prop_assert!(world.pools.iter().all(|pool| pool.floors + pool.extras + pool.bidders == 0));
        }
    }

    #[test]
    fn a_late_flooder_gets_the_same_window_as_an_early_one() {
        let mut world = World::new(2, 40);
        for flooders in [1, 2] {
            for connection in (0..flooders).cycle().take(100) {
                (0..MAX_WINDOW).for_each(|_| world.send(connection, 0, false));
                world.settle();
            }
        }
        assert!(world.connections.iter().all(|ends| ends[1].credits.window == FLOOR + 20));
    }

    #[test]
    fn a_ping_pong_needs_no_control_packets() {
        let mut world = World::new(1, 40);
        world.settle();
        for side in [0, 1].repeat(20) {
            world.send(0, side, false);
            world.poll(0, 1 - side);
            assert!(world.connections[0].iter().all(|end| end.arriving.is_empty()));
        }
    }
}
