//! How many of a device's links each peer holds, so that no one peer can take them all.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rustix::process::{Resource, getrlimit};

/// Counts against its holder until it is dropped.
#[derive(Debug, Default)]
pub(super) struct Share(#[expect(dead_code, reason = "its clones are counted")] Arc<()>);

#[derive(Debug)]
pub(super) struct Shares<K> {
    pub most: usize,
    held: BTreeMap<K, Weak<()>>,
}

impl<K: Ord> Shares<K> {
    pub fn new(most: usize) -> Self {
        Self { most, held: BTreeMap::new() }
    }

    /// `None` if the holder has the most, or three quarters of this process's descriptors.
    pub fn take(&mut self, holder: K) -> Option<Share> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = (descriptors / 4 * 3).min(self.most as u64) as usize;
        if let Some(share) = self.held.get(&holder).and_then(Weak::upgrade) {
            return (Arc::strong_count(&share) <= most).then_some(Share(share));
        }
        self.held.retain(|_, share| share.strong_count() > 0);
        let first = Arc::default();
        self.held.insert(holder, Arc::downgrade(&first));
        Some(Share(first))
    }
}
