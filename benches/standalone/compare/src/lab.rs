//! Runs the RDMA rows on Soft-RoCE, with this program on each of the lab's two guests.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::rounds::Samples;
use crate::rows::Row;
use crate::{Options, Result, programs};

/// An emulated CPU is about this much slower than a NIC.
const LENGTH: f64 = 0.002;
const PORT: u16 = 7470;

pub fn run(
    rows: &[&Row],
    options: &Options,
    mut keep: impl FnMut(&Row, Samples) -> io::Result<()>,
) -> Result<()> {
    let names: Vec<_> = rows.iter().map(|row| row.name.as_str()).collect();
    let (program, verbline) = (std::env::current_exe()?, programs::verbline(options)?);
    let [program, verbline, ucx] =
        [&program, &verbline, &options.ucx_perftest].map(|it| quoted(it));
    let (rounds, length) = (options.rounds, LENGTH * options.length);
    let common = format!(
        "{program} --verbline {verbline} --ucx-perftest {ucx} --device rxe0 --gid-index 1 \
         --rounds {rounds} --length {length} --json - {}",
        names.join(" ")
    );
    let script = format!(
        "if ((LAB_HOST == 0)); then {common} --listen $LAB_ADDR:{PORT}; \
         else {common} --connect $LAB_PEER:{PORT}; fi"
    );
    let seconds = 300 + 60 * rows.len() * usize::from(rounds);
    let mut lab = Command::new(programs::root().join("tests/lab/run"));
    lab.args(["--hosts", "2", "--timeout", &seconds.to_string(), &script]);
    let mut lab = lab.stdout(Stdio::piped()).spawn()?;
    for line in BufReader::new(lab.stdout.take().ok_or("no pipe")?).lines().map_while(|it| it.ok())
    {
        let samples = line.strip_prefix("[1] ").and_then(|json| serde_json::from_str(json).ok());
        let with_row = |samples: Samples| {
            rows.iter().find(|row| row.name == samples.row).map(|row| (row, samples))
        };
        match samples.and_then(with_row) {
            Some((row, samples)) => keep(row, samples)?,
            None => eprintln!("{line}"),
        }
    }
    // A row that failed has said so, and has no samples.
    Ok(lab.wait().map(drop)?)
}

fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
