//! Prometheus's text format, version 0.0.4.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{DeviceMetrics, Metrics, PeerMetrics, TopicMetrics, WorkerMetrics};

/// A family's name without the prefix, its help, and its value. A counter's name ends in `_total`.
type Family<T> = (&'static str, &'static str, fn(&T) -> Option<u64>);

macro_rules! families {
    ($($name:literal $help:literal |$of:ident| $value:expr;)*) => {
        &[$(($name, $help, |$of| u64::try_from($value).ok())),*]
    };
}

const NODE: &[Family<Metrics>] = families! {
    "missed_publications_total" "The gaps that a Node's subscriptions returned." |it| it.missed_publications;
};

const DEVICE: &[Family<DeviceMetrics>] = &[
    ("pinned_bytes", "Memory pinned on the device.", |it| Some(it.pinned_bytes as u64)),
    ("pinned_limit_bytes", "The locked-memory limit.", |it| Some(it.pinned_limit? as u64)),
];

const WORKER: &[Family<WorkerMetrics>] = families! {
    "worker_responsive" "1 if the worker was polled in time to answer." |it| it.responsive;
    "worker_connections" "Connections, from the request to the end." |it| it.stats.connections;
    "worker_channels" "Calls, streams and subscriptions that are open." |it| it.stats.channels;
    "worker_channel_bytes" "Requests, unsent replies and long messages held." |it| it.stats.channel_bytes;
    "worker_transfer_bytes" "Memory that long transfers hold." |it| it.stats.transfer_bytes;
    "worker_grants" "Grants that have not been revoked." |it| it.stats.grants;
    "worker_batches" "Batches that have not been reported." |it| it.stats.batches;
    "worker_abandoned_transfers" "READs and WRITEs that outlived their batches." |it| it.stats.abandoned_transfers;
    "worker_qps" "QPs on the worker's CQs." |it| it.stats.qps;
    "worker_send_buffers_in_use" "Send buffers being filled or read." |it| it.stats.send_buffers_in_use;
    "worker_sends_outstanding" "Work requests that have not been retired." |it| it.stats.sends_outstanding;
    "worker_receive_buffers" "Receive buffers that exist." |it| it.stats.receive_buffers;
    "worker_receives_posted" "Receive buffers that are posted." |it| it.stats.receives_posted;
    "worker_credits_granted" "Packets that peers may send now." |it| it.stats.credits_granted;
    "worker_posts_total" "Lists of work requests posted." |it| it.stats.posts;
    "worker_reads_total" "RDMA READs posted." |it| it.stats.reads;
    "worker_read_bytes_total" "Bytes that READs asked for." |it| it.stats.read_bytes;
    "worker_writes_total" "RDMA WRITEs posted." |it| it.stats.writes;
    "worker_written_bytes_total" "Bytes that WRITEs carried." |it| it.stats.written_bytes;
    "worker_rnr_retries_total" "Sends that found no receive buffer, on the software device only." |it| it.stats.rnr_retries;
    "worker_flushed_sends_total" "Work requests that ended without success." |it| it.stats.flushed_sends;
    "worker_stale_completions_total" "Completions that named no live request." |it| it.stats.stale_completions;
    "worker_stray_packets_total" "Packets that belonged to no connection." |it| it.stats.stray_packets;
    "worker_failed_connects_total" "Connections that ended before they were up." |it| it.stats.failed_connects;
};

const PEER: &[Family<PeerMetrics>] = families! {
    "peer_connections" "Connections that are up." |it| it.connections;
    "peer_connects_total" "Connections that came up." |it| it.connects;
    "peer_reconnects_total" "Dialled connections that followed one that had ended." |it| it.reconnects;
    "peer_failures_total" "Connections that were up and ended with an error." |it| it.failures;
    "peer_sent_messages_total" "Messages of all kinds sent." |it| it.traffic.messages_sent;
    "peer_received_messages_total" "Messages of all kinds received." |it| it.traffic.messages_received;
    "peer_sent_bytes_total" "Bytes sent, with Verbline's headers." |it| it.traffic.bytes_sent;
    "peer_received_bytes_total" "Bytes received, with Verbline's headers." |it| it.traffic.bytes_received;
    "peer_credit_stalls_total" "Times that sending waited for a credit." |it| it.traffic.credit_stalls;
    "peer_retransmissions_total" "UD packets sent again." |it| it.traffic.retransmissions;
    "peer_gaps_total" "The peer's publications that were missed here." |it| it.traffic.gaps;
    "peer_dropped_publications_total" "Publications that the peer missed for lagging." |it| it.traffic.dropped_publications;
};

const TOPIC: &[Family<TopicMetrics>] = families! {
    "topic_messages_total" "Messages published." |it| it.messages;
    "topic_bytes_total" "Payload bytes published." |it| it.bytes;
    "topic_subscribers" "Subscriptions that match the topic." |it| it.subscribers;
    "topic_lagging" "Subscriptions that the publisher is waiting for." |it| it.lagging;
};

/// Renders metrics in Prometheus's text format, to be served as `text/plain; version=0.0.4`.
///
/// They may be of several nodes, or of several workers of one. The label `node` is a node's name,
/// or its id if it has no name of its own among them.
///
/// ```
/// let worker = verbline::Worker::builder().name("billing").build()?;
/// let text = verbline::metrics::prometheus([&worker.metrics()]);
/// assert!(text.contains("verbline_worker_connections{node=\"billing\",worker=\"0\"} 0\n"));
/// # Ok::<(), verbline::Error>(())
/// ```
pub fn prometheus<'a>(metrics: impl IntoIterator<Item = &'a Metrics>) -> String {
    let all: Vec<_> = metrics.into_iter().collect();
    // By their labels, so that no series can appear twice.
    let (mut nodes, mut devices, mut workers) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    let (mut peers, mut topics) = (BTreeMap::new(), BTreeMap::new());
    for metrics in &all {
        let shared = all.iter().any(|it| it.name == metrics.name && it.node != metrics.node);
        let node =
            label("node", metrics.name.as_ref().filter(|_| !shared).unwrap_or(&metrics.node));
        for device in &metrics.devices {
            devices.insert(format!("{node},{}", label("device", &device.device)), device);
        }
        for worker in &metrics.workers {
            let labels = format!("{node},worker=\"{}\"", worker.worker);
            let with = |name, value| format!("{labels},{}", label(name, value));
            peers.extend(worker.peers.iter().map(|it| (with("peer", &it.peer), it)));
            topics.extend(worker.topics.iter().map(|it| (with("topic", &it.topic), it)));
            workers.insert(labels, worker);
        }
        nodes.insert(node, *metrics);
    }
    let mut text = String::new();
    render(&mut text, NODE, &nodes);
    render(&mut text, DEVICE, &devices);
    render(&mut text, WORKER, &workers);
    render(&mut text, PEER, &peers);
    render(&mut text, TOPIC, &topics);
    text
}

fn render<T>(text: &mut String, families: &[Family<T>], rows: &BTreeMap<String, &T>) {
    for (name, help, value) in families {
        let samples = rows.iter().filter_map(|(labels, row)| Some((labels, value(row)?)));
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        for (place, (labels, value)) in samples.enumerate() {
            if place == 0 {
                let _ =
                    writeln!(text, "# HELP verbline_{name} {help}\n# TYPE verbline_{name} {kind}");
            }
            let _ = writeln!(text, "verbline_{name}{{{labels}}} {value}");
        }
    }
}

/// The format has escapes for three characters only. Others that a terminal would obey are spelt
/// out in the value itself.
fn label(name: &str, value: &str) -> String {
    let mut label = format!("{name}=\"");
    for character in value.chars() {
        match character {
            '"' | '\\' | '\n' => label.extend(character.escape_default()),
            '\u{61c}'
            | '\u{200e}'
            | '\u{200f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => {
                label.extend(['\\'].into_iter().chain(character.escape_unicode()));
            }
            _ if character.is_control() => {
                label.extend(['\\'].into_iter().chain(character.escape_unicode()));
            }
            _ => label.push(character),
        }
    }
    label + "\""
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(id: &str, name: Option<&str>, worker: usize, peer: &str) -> Metrics {
        let peers = vec![PeerMetrics { peer: peer.into(), connects: 7, ..Default::default() }];
        Metrics {
            node: id.into(),
            name: name.map(Into::into),
            devices: vec![DeviceMetrics { device: "shm".into(), ..Default::default() }],
            workers: vec![WorkerMetrics { worker, peers, ..Default::default() }],
            missed_publications: 0,
        }
    }

    #[test]
    fn a_name_cannot_leave_its_label() {
        let text = prometheus([&node("1", None, 0, "a\"} 9\n\\é\u{1b}\u{202e}")]);
        let line = r#"verbline_peer_connects_total{node="1",worker="0",peer="a\"} 9\n\\é\\u{1b}\\u{202e}"} 7"#;
        assert!(text.lines().any(|each| each == line), "{text}");
    }

    #[test]
    fn no_series_or_family_appears_twice() {
        let all = [("1", "a", 0), ("1", "a", 1), ("2", "b", 0), ("3", "b", 0)]
            .map(|(id, name, worker)| node(id, Some(name), worker, "p"));
        let text = prometheus(&all);
        let lines: std::collections::BTreeSet<_> = text.lines().collect();
        assert_eq!(lines.len(), text.lines().count());
        let pinned = text.lines().filter_map(|line| line.strip_prefix("verbline_pinned_bytes"));
        let nodes = ["2", "3", "a"].map(|node| format!("{{node=\"{node}\",device=\"shm\"}} 0"));
        assert_eq!(pinned.collect::<Vec<_>>(), nodes);
        assert!(!text.contains("pinned_limit"));
    }
}
