//! Adding up a worker's resources and counters.

use super::Worker;
use crate::Stats;

impl Worker {
    /// Takes a snapshot. It visits every connection and buffer, so keep it off a hot path.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats {
            connections: self.connections.len(),
            channel_bytes: self.ledger.bytes_held(),
            transfer_bytes: self.transfer_bytes(),
            retransmissions: self.past_retransmissions,
            stray_packets: self.stray_packets,
            failed_connects: self.accounts.failed_connects,
            ..Stats::default()
        };
        for link in self.connections.iter().filter_map(|connection| connection.link.as_ref()) {
            stats.credits_granted += link.credits.promised() as usize;
            stats.retransmissions += link.reliable.as_ref().map_or(0, |ud| ud.retransmissions());
        }
        for mux in self.connections.iter().filter_map(|connection| connection.mux.as_ref()) {
            stats.channels += mux.channels();
            stats.channel_bytes += mux.request_bytes();
        }
        for regions in self.connections.iter().filter_map(|each| each.regions.as_ref()) {
            regions.count(&mut stats);
        }
        for port in &self.outlets.ports {
            let (census, counters) = (port.queue.census(), port.queue.counters());
            stats.qps += census.qps;
            stats.send_buffers_in_use += census.send_buffers_in_use;
            stats.sends_outstanding += census.send_slots_in_use;
            stats.receive_buffers += census.receive_buffers;
            stats.receives_posted += census.receives_posted;
            stats.posts += counters.posts;
            stats.reads += counters.reads;
            stats.read_bytes += counters.read_bytes;
            stats.writes += counters.writes;
            stats.written_bytes += counters.written_bytes;
            stats.rnr_retries += counters.rnr_retries;
            stats.flushed_sends += counters.flushed_sends;
            stats.stale_completions += counters.stale_completions;
        }
        stats
    }
}
