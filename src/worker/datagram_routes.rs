//! What is known of the way to each remote port, within a bound that no number of them can raise.

use std::collections::{BTreeMap, VecDeque};

use verbline_transport::device::Address;

const MOST_ROUTES: usize = 1024;

/// When it is full, the oldest entry that has not been used since it was last passed over goes.
pub(super) struct Routes<T> {
    entries: BTreeMap<Address, Entry<T>>,
    oldest_first: VecDeque<Address>,
}

struct Entry<T> {
    route: T,
    used: bool,
}

impl<T> Routes<T> {
    pub fn new() -> Self {
        Self { entries: BTreeMap::new(), oldest_first: VecDeque::new() }
    }

    pub fn get(&mut self, remote: &Address) -> Option<&T> {
        let entry = self.entries.get_mut(remote)?;
        entry.used = true;
        Some(&entry.route)
    }

    /// Returns the route that had to make way, if one did.
    pub fn insert(&mut self, remote: Address, route: T) -> Option<T> {
        if let Some(entry) = self.entries.get_mut(&remote) {
            return Some(std::mem::replace(&mut entry.route, route));
        }
        let evicted = if self.entries.len() < MOST_ROUTES { None } else { self.evict() };
        self.entries.insert(remote, Entry { route, used: false });
        self.oldest_first.push_back(remote);
        evicted
    }

    fn evict(&mut self) -> Option<T> {
        loop {
            let oldest = self.oldest_first.pop_front()?;
            if !std::mem::take(&mut self.entries.get_mut(&oldest)?.used) {
                return self.entries.remove(&oldest).map(|entry| entry.route);
            }
            self.oldest_first.push_back(oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use verbline_transport::device::{Gid, Lid, LinkLayer};

    use super::*;

    fn port(number: usize) -> Address {
        let gid = Gid((number as u128).to_be_bytes());
        Address { link_layer: LinkLayer::Ethernet, lid: Lid(0), gid, requires_grh: false }
    }

    #[test]
    fn a_stream_of_strangers_neither_grows_the_table_nor_displaces_a_busy_peer() {
        let mut routes = Routes::new();
        routes.insert(port(0), 0);
        for stranger in 1..10 * MOST_ROUTES {
            assert_eq!(routes.get(&port(0)), Some(&0));
            let evicted = routes.insert(port(stranger), stranger);
            assert_eq!(evicted.is_some(), stranger >= MOST_ROUTES);
        }
        assert_eq!((routes.entries.len(), routes.oldest_first.len()), (MOST_ROUTES, MOST_ROUTES));
    }
}
