//! Counters by worker, peer and topic.
