//! The topics' counters.

use super::Topics;
use crate::metrics::{OTHERS, TopicMetrics};

const MAX_NAMED: usize = 1024;

impl Topics {
    pub fn metrics(&self) -> Vec<TopicMetrics> {
        let mut rows = Vec::new();
        let mut others = None;
        for (place, topic) in self.all.iter().enumerate() {
            let new = |name: &str| TopicMetrics { topic: name.into(), ..TopicMetrics::default() };
            let row = match place < MAX_NAMED && &*topic.name != OTHERS {
                true => rows.push_mut(new(&topic.name)),
                false => others.get_or_insert_with(|| new(OTHERS)),
            };
            row.messages += topic.sequence;
            row.bytes += topic.bytes;
            row.subscribers += topic.subscribers();
            row.lagging +=
                topic.direct.iter().filter(|(key, _)| self.holders.contains(key)).count();
        }
        rows.extend(others);
        rows
    }
}
