//! What can be said of a simulated network and its adapters.

use std::time::Duration;

use verbline_transport::device::Mtu;
use verbline_transport::soft::sim::{self, Adapter, Addressing, Model, Profile};

const DAY: Duration = Duration::from_secs(86_400);

/// How the network behaves. Start from the default: 25 Gb/s with a 10 µs round trip, losing only
/// the datagrams that overflow a 1 MiB switch buffer.
///
/// Only UD packets are lost, repeated or reordered, as on a fabric with link-level flow control.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Conditions {
    /// The delay one way, beside the time spent on the wire and in queues.
    pub latency: Duration,
    /// The most that is added to it at random. This reorders nothing.
    pub jitter: Duration,
    /// The speed of every port.
    pub bits_per_second: u64,
    /// The bytes that may wait for one port before datagrams are dropped.
    pub switch_buffer: usize,
    /// The share of datagrams that are lost, from 0 to 1.
    pub loss: f64,
    /// The share that arrive twice.
    pub duplication: f64,
    /// The share that are held back, for up to 50 µs.
    pub reordering: f64,
}

impl Default for Conditions {
    fn default() -> Self {
        let Model { latency, jitter, bits_per_second, switch_buffer, .. } = Model::default();
        let [loss, duplication, reordering] = [0.0; 3];
        Self { latency, jitter, bits_per_second, switch_buffer, loss, duplication, reordering }
    }
}

impl Conditions {
    pub(super) fn model(self) -> Model {
        let Self { latency, jitter, bits_per_second, switch_buffer, loss, duplication, reordering } =
            self;
        for (name, share) in
            [("loss", loss), ("duplication", duplication), ("reordering", reordering)]
        {
            assert!((0.0..=1.0).contains(&share), "`{name}` is {share}; it must be from 0 to 1");
        }
        assert!(bits_per_second > 0, "`bits_per_second` is 0; use a partition to stop traffic");
        assert!(latency.max(jitter) <= DAY, "`latency` and `jitter` must be a day at most");
        let usual = Model::default();
        Model {
            latency,
            jitter,
            bits_per_second,
            switch_buffer,
            loss,
            duplication,
            reordering,
            ..usual
        }
    }
}

/// A way in which a host differs from the usual one, which has RoCE v2 over IPv4, a 4 KiB MTU,
/// XRC, 96 bytes inline and 1 GiB of lockable memory.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Quirk {
    /// InfiniBand, where datagrams come without a global route header.
    InfiniBand,
    /// RoCE v2 over IPv6.
    Ipv6,
    /// The usable RoCE GID is at this index. From 3 up it follows holes, and link-local and RoCE v1
    /// entries from which nothing is routed.
    GidIndex(u8),
    /// A 1 KiB MTU, as on Ethernet without jumbo frames.
    SmallMtu,
    /// No XRC.
    NoXrc,
    /// No inline sends.
    NoInline,
    /// A CQ has at most this many entries.
    MaxCqEntries(u32),
    /// A send queue has at most this many slots.
    MaxSendDepth(u32),
    /// Each send completes this much later, and so perhaps after its answer has arrived.
    LateCompletions(Duration),
    /// Every connection's PSNs or UD sequence numbers begin here, instead of at random.
    FirstSequence(u32),
    /// The locked-memory limit, in bytes. Rings count as much as they do on mlx5.
    LockedMemory(usize),
    /// A destroyed QP's completions stay in the CQ, instead of being deleted.
    KeptCompletions,
    /// An unsignalled send that is flushed gets no completion.
    SilentFlush,
    /// A send that is posted to a failed QP never completes.
    LostMarkers,
    /// A failed QP raises `LAST_WQE_REACHED` this many times, instead of once.
    LastWqeEvents(u8),
}

pub(super) fn profile(quirks: &[Quirk]) -> Profile {
    let mut profile = Profile::default();
    for &quirk in quirks {
        match quirk {
            Quirk::InfiniBand => profile.addressing = Addressing::InfiniBand,
            Quirk::Ipv6 => profile.addressing = Addressing::RoceIpv6,
            Quirk::GidIndex(index) => profile.gid_index = index,
            Quirk::SmallMtu => profile.mtu = Mtu::B1024,
            Quirk::NoXrc => profile.xrc = false,
            Quirk::NoInline => profile.max_inline = 0,
            Quirk::MaxCqEntries(entries) => profile.max_cq_entries = entries,
            Quirk::MaxSendDepth(slots) => profile.max_send_depth = slots,
            Quirk::LateCompletions(delay) => profile.completion_delay = delay.min(DAY),
            Quirk::FirstSequence(_) => {}
            Quirk::LockedMemory(bytes) => profile.lockable_bytes = bytes,
            Quirk::KeptCompletions => profile.purges_completions = false,
            Quirk::SilentFlush => profile.reports_unsignalled_flushes = false,
            Quirk::LostMarkers => profile.loses_markers = true,
            Quirk::LastWqeEvents(count) => profile.last_wqe_events = count,
        }
    }
    profile
}

pub(super) fn first_sequence(quirks: &[Quirk]) -> Option<u32> {
    quirks.iter().rev().find_map(|quirk| match *quirk {
        Quirk::FirstSequence(first) => Some(first),
        _ => None,
    })
}

/// Something that goes wrong on an adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// A QP fails and is flushed.
    Qp,
    /// Every QP fails at once.
    AllQps,
    /// An SRQ fails, and its QPs with it.
    Srq,
    /// A CQ fails and falls silent.
    Cq,
    /// The whole device fails and falls silent. It cannot be opened again until it is
    /// [repaired](super::Simulation::repair).
    Device,
    /// The port goes down until it is [repaired](super::Simulation::repair). Heartbeats still pass.
    PortDown,
    /// The port's GID moves to another index, and what was made with the old one falls silent.
    GidMoved,
    /// An InfiniBand port gets a new LID.
    LidChanged,
    /// The async event with this `ibv_event_type` is raised.
    Event(u32),
    /// This many calls that make, change or post something succeed, and then one fails.
    CallAfter(u64),
    /// The last 256 packets that partitions have kept from it arrive after all, even those of
    /// connections and nodes that have ended.
    Stragglers,
}

/// What an adapter holds now, and what has gone wrong on it so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Counters {
    /// RC QPs.
    pub rc_qps: usize,
    /// UD QPs.
    pub ud_qps: usize,
    /// XRC QPs, sending and receiving.
    pub xrc_qps: usize,
    /// Bytes that count against the locked-memory limit.
    pub pinned_bytes: usize,
    /// RC and XRC packets that found no receive buffer here.
    pub rnr_naks: u64,
    /// CQs that overran.
    pub cq_overruns: u64,
}

impl Counters {
    pub(super) fn of(adapter: &Adapter) -> Self {
        let all = adapter.counters();
        let sim::Counters { rc_qps, ud_qps, pinned_bytes, rnr_naks, cq_overruns, .. } = all;
        let xrc_qps = all.xrc_send_qps + all.xrc_recv_qps;
        Self { rc_qps, ud_qps, xrc_qps, pinned_bytes, rnr_naks, cq_overruns }
    }
}
