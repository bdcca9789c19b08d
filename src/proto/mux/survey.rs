//! What a connection's channels are waiting for, for those who look into it.

use super::Mux;
use super::channel::Purpose;
use crate::metrics::flow::Flow;

impl Mux {
    /// Adds the channels' part to `flow`. Returns whether a long parcel waits for the peer.
    pub fn survey(&self, flow: &mut Flow) -> bool {
        let mut transferring = false;
        for (id, channel) in self.table.ids().filter_map(|id| Some((id, self.table.get(id)?))) {
            flow.channels += 1;
            if channel.purpose == Purpose::Call && channel.known {
                *if id.is_ours() { &mut flow.calls_out } else { &mut flow.calls_in } += 1;
            }
            let Some(pipe) = &channel.pipe else { continue };
            let outlet = &pipe.outlet;
            let fed = outlet.feed.as_ref().map_or(0, |feed| feed.queue.cost());
            flow.backlog_bytes += outlet.queued + outlet.reply_len + fed;
            flow.blocked_channels += usize::from(
                outlet.uncredited >= self.limits.peer_window && outlet.queued + fed > 0,
            );
            flow.paused |= pipe.inlet.paused;
            transferring |= outlet.sending.as_ref().is_some_and(|it| it.awaits_leave || it.pulled);
        }
        transferring
    }
}
