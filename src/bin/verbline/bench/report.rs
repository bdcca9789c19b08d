//! Results on stdout, as a table or as JSON. Both name the transport that was really used.

use std::io::{self, Write};

use hdrhistogram::Histogram;
use serde::Serialize;
use verbline::{ConnectionInfo, Worker};

use super::args::{Args, Test};
use super::measure::Measurement;
use crate::units;

pub struct Report {
    setting: Setting,
    json: bool,
    has_heading: bool,
}

/// What all sizes have in common.
#[derive(Serialize)]
struct Setting {
    test: Test,
    transport: String,
    qp: String,
    poll: String,
    packing: bool,
    verified: bool,
    connections: u64,
    window: Option<u64>,
    rate: Option<u64>,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    setting: &'a Setting,
    size: usize,
    count: u64,
    seconds: f64,
    messages_per_sec: f64,
    bytes_per_sec: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    by_read: Option<u64>,
    #[serde(flatten)]
    latency: Option<Latency>,
}

#[derive(Serialize)]
struct Latency {
    timing: &'static str,
    min_ns: u64,
    mean_ns: f64,
    p50_ns: u64,
    p90_ns: u64,
    p99_ns: u64,
    p999_ns: u64,
    max_ns: u64,
}

impl Report {
    pub fn new(args: &Args, connection: &ConnectionInfo, worker: &Worker) -> Self {
        let setting = Setting {
            test: args.test,
            transport: connection.transport.to_string(),
            qp: connection.qp.to_string(),
            poll: worker.poll_mode().to_string(),
            packing: worker.packing(),
            verified: args.verify,
            connections: args.connections,
            window: args.window(),
            rate: args.rate,
        };
        Self { setting, json: args.json, has_heading: false }
    }

    pub fn heading(&self) -> String {
        self.setting.heading()
    }

    pub fn print(&mut self, measurement: &Measurement) -> io::Result<()> {
        let row = Row::new(&self.setting, measurement);
        let mut out = io::stdout().lock();
        if self.json {
            return writeln!(out, "{}", serde_json::to_string(&row)?);
        }
        let (names, values): (Vec<_>, Vec<_>) = row.cells().into_iter().unzip();
        if !std::mem::replace(&mut self.has_heading, true) {
            writeln!(out, "{}\n\n{}", self.setting.heading(), columns(&names))?;
        }
        writeln!(out, "{}", columns(&values))
    }
}

impl Setting {
    fn heading(&self) -> String {
        let title = match self.test {
            Test::Latency => "One-way latency (half a round trip)",
            Test::Rate => "Message rate",
            Test::Bandwidth => "Bandwidth",
            Test::Rpc => "RPC round trip",
            Test::Pubsub => "Pub/sub one-way latency (half a round trip)",
        };
        let details = [
            Some(format!("transport {}, qp {}, poll {}", self.transport, self.qp, self.poll)),
            self.window.map(|window| format!("window {window}")),
            self.rate.map(|rate| format!("{rate} per second on schedule")),
            (self.connections > 0).then(|| format!("idle connections {}", self.connections)),
            (!self.packing).then(|| "no packing".into()),
            self.verified.then(|| "verified".into()),
        ];
        format!("{title}: {}", details.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl<'a> Row<'a> {
    fn new(setting: &'a Setting, measurement: &Measurement) -> Self {
        Self {
            setting,
            size: measurement.size,
            count: measurement.count,
            seconds: measurement.elapsed.as_secs_f64(),
            messages_per_sec: measurement.messages_per_sec(),
            bytes_per_sec: measurement.bytes_per_sec(),
            by_read: measurement.by_read,
            latency: measurement.latency.as_ref().map(|nanos| Latency::new(setting.test, nanos)),
        }
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        let mut cells = vec![("size", units::bytes(self.size)), ("count", self.count.to_string())];
        match &self.latency {
            Some(latency) => {
                let times = [
                    ("min", latency.min_ns),
                    ("p50", latency.p50_ns),
                    ("p99", latency.p99_ns),
                    ("p99.9", latency.p999_ns),
                    ("max", latency.max_ns),
                ];
                cells.extend(times.map(|(name, nanos)| (name, units::nanoseconds(nanos))));
                // With one in flight, the rate says nothing that the times do not.
                if self.setting.window > Some(1) {
                    cells.push(("rate", units::per_second(self.messages_per_sec)));
                }
            }
            None => cells.extend([
                ("time", units::nanoseconds((self.seconds * 1e9) as u64)),
                ("messages", units::per_second(self.messages_per_sec)),
                ("bandwidth", units::bytes_per_second(self.bytes_per_sec)),
            ]),
        }
        cells
    }
}

impl Latency {
    fn new(test: Test, nanos: &Histogram<u64>) -> Self {
        Self {
            timing: if test == Test::Rpc { "round-trip" } else { "one-way" },
            min_ns: nanos.min(),
            mean_ns: nanos.mean(),
            p50_ns: nanos.value_at_quantile(0.5),
            p90_ns: nanos.value_at_quantile(0.9),
            p99_ns: nanos.value_at_quantile(0.99),
            p999_ns: nanos.value_at_quantile(0.999),
            max_ns: nanos.max(),
        }
    }
}

fn columns(cells: &[impl AsRef<str>]) -> String {
    cells.iter().map(|cell| format!(" {:>10}", cell.as_ref())).collect()
}
