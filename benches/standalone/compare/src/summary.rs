//! The ratios of a row's rounds, and the table of them, in Markdown.

use serde_json::{Value, json};

use crate::probe::Figure;
use crate::rounds::Samples;
use crate::rows::{Row, Target};

pub struct Summary<'a> {
    pub row: &'a Row,
    /// Ours over the peer's, with the settings that suit the peer best.
    pub ratio: f64,
    pub lowest: f64,
    pub highest: f64,
    /// Those settings, and the ratio to the peer's defaults, if they are not the best.
    tuned: Option<(&'a str, f64)>,
    ours: f64,
    theirs: f64,
    cache_line: Option<f64>,
    rounds: usize,
}

impl<'a> Summary<'a> {
    /// `None` if the samples are not of this row's probes.
    pub fn new(row: &'a Row, samples: &Samples) -> Option<Self> {
        let rounds = &samples.rounds;
        if rounds.is_empty() || rounds.iter().any(|round| round.len() != row.probes().count()) {
            return None;
        }
        let ratios = |probe: usize| rounds.iter().map(move |round| round[0] / round[probe]);
        let our_lead = |&probe: &usize| advantage(row, median(ratios(probe)));
        let best = (1..=row.theirs.len()).min_by(|a, b| our_lead(a).total_cmp(&our_lead(b)))?;
        let floor = &samples.cache_line;
        Some(Self {
            row,
            ratio: median(ratios(best)),
            lowest: ratios(best).fold(f64::MAX, f64::min),
            highest: ratios(best).fold(0.0, f64::max),
            tuned: (best > 1).then(|| (row.theirs[best - 1].tuning.as_str(), median(ratios(1)))),
            ours: median(rounds.iter().map(|round| round[0])),
            theirs: median(rounds.iter().map(|round| round[best])),
            cache_line: (!floor.is_empty()).then(|| median(floor.iter().copied())),
            rounds: rounds.len(),
        })
    }

    pub fn meets_target(&self) -> Option<bool> {
        match self.row.target {
            Target::AtMost(ratio) => Some(self.ratio <= ratio),
            Target::AtLeast(ratio) => Some(self.ratio >= ratio),
            Target::None => None,
        }
    }

    fn to_json(&self) -> Value {
        let Row { work, peer, target, .. } = self.row;
        json!({
            "work": work,
            "against": peer,
            "tuning": self.tuned.map(|(tuning, _)| tuning),
            "verbline": self.ours,
            "other": self.theirs,
            "ratio": self.ratio,
            "lowest": self.lowest,
            "highest": self.highest,
            "target": target,
            "met": self.meets_target(),
        })
    }

    fn cells(&self) -> [String; 9] {
        let Row { name, work, peer, ours, target, .. } = self.row;
        let verdict = |met| format!("{target}: {}", if met { "met" } else { "**missed**" });
        [
            name.clone(),
            work.clone(),
            if self.tuned.is_some() { format!("{peer}, tuned") } else { peer.clone() },
            show(ours.figure, self.ours),
            show(ours.figure, self.theirs),
            digits(self.ratio),
            format!("{} to {}", digits(self.lowest), digits(self.highest)),
            self.meets_target().map(verdict).unwrap_or_default(),
            self.cache_line.map(|nanos| show(Figure::Median, nanos)).unwrap_or_default(),
        ]
    }
}

/// The samples, which `--from` reads back, with their summary.
pub fn to_json(row: &Row, samples: &Samples) -> Value {
    let mut line = json!(samples);
    line["summary"] = json!(Summary::new(row, samples).as_ref().map(Summary::to_json));
    line
}

/// How many times better than its peer a ratio makes Verbline.
pub fn advantage(row: &Row, ratio: f64) -> f64 {
    if row.ours.figure.more_is_better() { ratio } else { ratio.recip() }
}

pub fn print_table(summaries: &[Summary<'_>]) {
    let heading =
        ["Row", "Work", "Against", "Verbline", "Other", "Ratio", "Range", "Target", "Cache line"];
    let mut lines = vec![heading.map(String::from), heading.map(|_| "---".into())];
    lines.extend(summaries.iter().map(Summary::cells));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    for line in &lines {
        let pad = |(column, cell)| format!("{cell:0$}", width(column).unwrap_or(0));
        println!("| {} |", line.iter().enumerate().map(pad).collect::<Vec<_>>().join(" | "));
    }
    if let Some(rounds) = summaries.iter().map(|summary| summary.rounds).min() {
        println!(
            "\nEach figure is the median of its rounds, of which a row has {rounds} or more.\n"
        );
    }
    for Summary { row, tuned, .. } in summaries {
        if let Some((tuning, ratio)) = tuned {
            let ratio = digits(*ratio);
            println!(
                "- {}: tuned with `{tuning}`; against its defaults the ratio is {ratio}.",
                row.name
            );
        }
    }
}

pub fn show(figure: Figure, mut value: f64) -> String {
    let (step, units) = match figure {
        Figure::Instructions => return format!("{value:.0}"),
        Figure::PostsAndSystemCalls => return digits(value),
        Figure::Rate => (1000.0, ["/s", "k/s", "M/s", "G/s"]),
        Figure::Bandwidth => (1024.0, ["B/s", "KiB/s", "MiB/s", "GiB/s"]),
        Figure::Resident => (1024.0, ["B", "KiB", "MiB", "GiB"]),
        _ => (1000.0, ["ns", "µs", "ms", "s"]),
    };
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    format!("{} {}", digits(value), units[unit])
}

pub fn digits(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_taken_within_rounds_and_against_the_peers_best_settings() {
        let rows = crate::rows::all();
        let row = rows.iter().find(|row| row.name == "shm-rate").unwrap();
        let rounds = vec![vec![60.0, 10.0, 20.0], vec![10.0, 2.0, 5.0], vec![90.0, 9.0, 10.0]];
        let samples = Samples { row: row.name.clone(), rounds, ..Samples::default() };
        let summary = Summary::new(row, &samples).unwrap();
        assert_eq!([summary.lowest, summary.ratio, summary.highest], [2.0, 3.0, 9.0]);
        assert_eq!(summary.tuned.map(|tuned| tuned.1), Some(6.0));
        assert_eq!(summary.meets_target(), Some(false));
    }
}
