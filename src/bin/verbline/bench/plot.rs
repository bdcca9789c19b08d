//! The charts of `--plot`: latency by percentile and by size, or a stream's speed by size.

use hdrhistogram::Histogram;

use super::chart::{self, Axis, Chart, Line};
use super::measure::Measurement;
use crate::failure::{Failure, Result};
use crate::units;

const TICKS_PER_HALVING: u32 = 10;
const QUANTILES: [(&str, f64); 3] = [("p99.9", 0.999), ("p99", 0.99), ("p50", 0.5)];
/// As many labels as fit side by side under a chart.
const MOST_SIZE_LABELS: f64 = 11.0;

pub struct Plot {
    title: String,
    /// By rising size.
    results: Vec<Summary>,
}

/// Every figure is a base-2 logarithm.
struct Summary {
    size: usize,
    messages_per_sec: f64,
    bytes_per_sec: f64,
    latency: Option<Latency>,
}

struct Latency {
    /// Nines and time: the 99th percentile is at 2. Both only grow.
    curve: Vec<(f64, f64)>,
    at_quantiles: [f64; QUANTILES.len()],
}

impl Plot {
    pub fn new(title: String) -> Self {
        Self { title, results: Vec::new() }
    }

    pub fn add(&mut self, measurement: &Measurement) {
        self.results.push(Summary {
            size: measurement.size,
            messages_per_sec: log(measurement.messages_per_sec()),
            bytes_per_sec: log(measurement.bytes_per_sec()),
            latency: measurement.latency.as_ref().map(Latency::new),
        });
        self.results.sort_by_key(|result| result.size);
    }

    pub fn to_svg(&self) -> Result<String> {
        let charts = match self.timed().count() {
            0 => vec![self.bandwidth_by_size(), self.rate_by_size()],
            1 => vec![self.latency_by_percentile()],
            _ => vec![self.latency_by_percentile(), self.latency_by_size()],
        };
        let svg = chart::to_svg(&self.title, &charts);
        svg.map_err(|why| Failure::new(format!("cannot draw the plot: {why}")))
    }

    fn timed(&self) -> impl Iterator<Item = (usize, &Latency)> {
        self.results.iter().filter_map(|result| Some((result.size, result.latency.as_ref()?)))
    }

    fn latency_by_percentile(&self) -> Chart {
        let line = |(size, latency): (_, &Latency)| Line {
            name: units::bytes(size),
            points: latency.curve.clone(),
        };
        let lines: Vec<_> = self.timed().map(line).collect();
        let nines = points(&lines).map(|point| point.0).fold(1.0, f64::max).ceil();
        let ticks = (0..=nines as u8).map(|nines| (nines.into(), percentile(nines))).collect();
        let (x, y) = (Axis { span: 0.0..nines, ticks }, time_axis(&lines));
        Chart { title: "Latency by percentile", x, y, lines, marked: false }
    }

    fn latency_by_size(&self) -> Chart {
        let line = |(index, (name, _)): (usize, &(&str, _))| {
            let point = |(size, latency): (_, &Latency)| (place(size), latency.at_quantiles[index]);
            Line { name: (*name).into(), points: self.timed().map(point).collect() }
        };
        let lines: Vec<_> = QUANTILES.iter().enumerate().map(line).collect();
        self.by_size("Latency by size", time_axis(&lines), lines)
    }

    fn bandwidth_by_size(&self) -> Chart {
        // Empty messages have no bandwidth that a logarithmic axis could show.
        let results = self.results.iter().filter(|result| result.size > 0);
        let points = results.map(|result| (place(result.size), result.bytes_per_sec)).collect();
        let lines = vec![Line { name: "bytes".into(), points }];
        let powers_of_four = (0..30).map(|power| 1 << (2 * power));
        let y = log_axis(&lines, powers_of_four, |tick| units::bytes(tick as usize) + "/s");
        self.by_size("Bandwidth by size", y, lines)
    }

    fn rate_by_size(&self) -> Chart {
        let points = self.results.iter().map(|each| (place(each.size), each.messages_per_sec));
        let lines = vec![Line { name: "messages".into(), points: points.collect() }];
        let y = log_axis(&lines, round_numbers(), |tick| whole(&units::per_second(tick as f64)));
        self.by_size("Message rate by size", y, lines)
    }

    fn by_size(&self, title: &'static str, y: Axis, lines: Vec<Line>) -> Chart {
        let sizes = || self.results.iter().map(|result| result.size);
        let [least, most] = [sizes().min(), sizes().max()].map(|size| place(size.unwrap_or(0)));
        let span = least - 0.5..most + 0.5;
        let room = (span.end - span.start) / MOST_SIZE_LABELS;
        let mut ticks: Vec<_> = sizes().map(|size| (place(size), units::bytes(size))).collect();
        ticks.dedup_by(|next, kept| next.0 - kept.0 < room);
        Chart { title, x: Axis { span, ticks }, y, lines, marked: true }
    }
}

impl Latency {
    fn new(nanos: &Histogram<u64>) -> Self {
        // The maximum would lie at infinity. It is put where the samples run out.
        let last = (nanos.len() as f64).log10();
        let curve = nanos.iter_quantiles(TICKS_PER_HALVING).map(|step| {
            let nines = -(1.0 - step.quantile_iterated_to()).log10();
            (nines.min(last), log(step.value_iterated_to() as f64))
        });
        let at = |(_, quantile)| log(nanos.value_at_quantile(quantile) as f64);
        Self { curve: curve.collect(), at_quantiles: QUANTILES.map(at) }
    }
}

fn log(value: f64) -> f64 {
    value.max(1.0).log2()
}

/// Empty messages go one step before those of a byte.
fn place(size: usize) -> f64 {
    (size as f64).max(0.5).log2()
}

fn points(lines: &[Line]) -> impl Iterator<Item = (f64, f64)> {
    lines.iter().flat_map(|line| line.points.iter().copied())
}

fn round_numbers() -> impl Iterator<Item = u64> {
    (0..18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)))
}

fn time_axis(lines: &[Line]) -> Axis {
    log_axis(lines, round_numbers(), |tick| whole(&units::nanoseconds(tick)))
}

/// From the last of the rising `marks` that is below all points, to the first that is above them.
fn log_axis(
    lines: &[Line],
    marks: impl Iterator<Item = u64>,
    label: impl Fn(u64) -> String,
) -> Axis {
    let marks: Vec<_> = marks.map(|mark| (log(mark as f64), mark)).collect();
    let highest = points(lines).map(|point| point.1).fold(0.0, f64::max);
    let lowest = points(lines).map(|point| point.1).fold(highest, f64::min);
    let first = marks.iter().rposition(|mark| mark.0 < lowest).unwrap_or(0);
    let last = marks.iter().position(|mark| mark.0 > highest).unwrap_or(marks.len() - 1);
    let ticks = marks[first..=last].iter().map(|&(place, mark)| (place, label(mark)));
    Axis { span: marks[first].0..marks[last].0, ticks: ticks.collect() }
}

/// A round measurement without its decimals.
fn whole(measurement: &str) -> String {
    measurement.replace(".00 ", " ").replace(".0 ", " ")
}

fn percentile(nines: u8) -> String {
    let decimals = usize::from(nines.saturating_sub(2));
    format!("{:.decimals$}%", 100.0 * (1.0 - 0.1f64.powi(nines.into())))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn svg(sizes: &[usize], sample: Option<u64>) -> String {
        let mut plot = Plot::new("<script>&".into());
        for &size in sizes {
            let mut latency = sample.map(|_| Histogram::new(3).unwrap());
            latency.iter_mut().zip(sample).for_each(|(nanos, each)| nanos.record(each).unwrap());
            let elapsed = Duration::from_secs(2);
            plot.add(&Measurement { size, count: 1, elapsed, by_read: None, latency });
        }
        plot.to_svg().unwrap()
    }

    #[test]
    fn the_least_data_is_drawn_and_markup_in_the_title_is_escaped() {
        for sizes in [&[0][..], &[32], &[32, 32], &[1 << 30, 0]] {
            for sample in [None, Some(0), Some(1000)] {
                let svg = svg(sizes, sample);
                assert!(svg.contains("&lt;script&gt;&amp;") && !svg.contains("NaN"), "{svg}");
                assert!(sizes.iter().all(|&size| svg.contains(&units::bytes(size))), "{svg}");
            }
        }
    }

    #[test]
    fn an_axis_has_round_labels_and_just_encloses_its_points() {
        let points = vec![(0.0, log(700.0)), (1.0, log(10_000.0))];
        let axis = time_axis(&[Line { name: String::new(), points }]);
        let labels: Vec<_> = axis.ticks.into_iter().map(|tick| tick.1).collect();
        assert_eq!(labels, ["500 ns", "1 µs", "2 µs", "5 µs", "10 µs", "20 µs"]);
    }
}
