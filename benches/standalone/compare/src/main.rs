//! Runs Verbline and its peers in alternating rounds, and reports the ratios.
//!
//! On a virtual machine the distance between two cores can change from one moment to the next, and
//! every figure with it. So runs are short, and only ratios within a round count.

mod lab;
mod plot;
mod probe;
mod process;
mod programs;
mod remote;
mod rounds;
mod rows;
mod summary;

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;

use rounds::{Runner, Samples};
use rows::Row;
use summary::Summary;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs Verbline and its peers in alternating rounds, and prints the median ratios.
///
/// A row that cannot be run is named with the reason, and the exit status is then 1. A missed target is
/// a result, not a failure.
#[derive(Parser)]
#[command(name = "benches/compare", bin_name = "benches/compare")]
struct Options {
    /// Rows, by name or by the start of it, such as shm or tcp-rate [default: all but rdma]
    rows: Vec<String>,

    /// List the rows and their targets
    #[arg(long)]
    list: bool,

    /// Rounds of each row; fewer than 7 give only a first impression
    #[arg(long, value_name = "N", default_value_t = 7)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,

    /// Multiplies the number of messages in each run
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    length: f64,

    /// The two cores [default: the first two allowed]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cores: Vec<usize>,

    /// Draw the ratios
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    /// A line under the plot's title, to say what hardware it shows
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    caption: String,

    /// Write a line of JSON for each row, with every run's figure; `-` prints it instead of the table
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Run nothing, and report on what --json wrote; if repeated, a later file's row counts
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    from: Vec<PathBuf>,

    /// The verbline to run [default: a release build of this tree]
    #[arg(long, value_name = "FILE", env = "VERBLINE", help_heading = "Programs")]
    verbline: Option<PathBuf>,

    /// UCX's benchmark
    #[arg(long, value_name = "FILE", env = "UCX_PERFTEST", default_value = "ucx_perftest")]
    #[arg(help_heading = "Programs")]
    ucx_perftest: PathBuf,

    /// A directory with the libfabric.so.1 that fi_pingpong is to load [default: its own]
    #[arg(long, value_name = "DIR", env = "LIBFABRIC_DIR", help_heading = "Programs")]
    libfabric: Option<PathBuf>,

    /// Run the rdma rows between two Soft-RoCE guests, and include them by default
    #[arg(long, help_heading = "RDMA", conflicts_with_all = ["listen", "connect"])]
    lab: bool,

    /// The RDMA device [default: each program's choice]
    #[arg(long, value_name = "NAME", help_heading = "RDMA")]
    device: Option<String>,

    /// The entry of its GID table [default: each program's choice]
    #[arg(long, value_name = "N", help_heading = "RDMA")]
    gid_index: Option<u8>,

    /// Be the far end of the rdma rows for one client, whoever that is
    #[arg(long, value_name = "IP:PORT", help_heading = "RDMA", conflicts_with = "connect")]
    listen: Option<SocketAddr>,

    /// Run the rdma rows against that far end [default: both ends on this host]
    #[arg(long, value_name = "IP:PORT", help_heading = "RDMA")]
    connect: Option<SocketAddr>,
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("compare: {error}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    let all = rows::all();
    if options.list {
        for Row { name, work, peer, target, .. } in &all {
            println!("{name:24} {work}, against {peer}: {target}");
        }
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(address) = options.listen {
        return remote::serve(address, &all, options).map(|()| ExitCode::SUCCESS);
    }
    let mut rows = options.select(&all)?;
    let mut samples = Vec::new();
    for path in &options.from {
        samples.extend(read_samples(path).map_err(|why| format!("{path:?}: {why}"))?);
    }
    if options.from.is_empty() {
        samples = measure(&rows, options)?;
    } else if options.rows.is_empty() {
        rows.retain(|row| samples.iter().any(|each| each.row == row.name));
    }

    let (mut summaries, mut failures) = (Vec::new(), Vec::new());
    for row in rows {
        let latest = samples.iter().rfind(|each| each.row == row.name);
        match latest.and_then(|samples| Summary::new(row, samples)) {
            Some(summary) => summaries.push(summary),
            None => failures.push((row, latest.and_then(|samples| samples.error.as_deref()))),
        }
    }
    if !options.prints_json() {
        summary::print_table(&summaries);
        for (row, error) in &failures {
            println!("- {}: **not measured**: {}", row.name, error.unwrap_or("it has no samples"));
        }
    }
    if let Some(path) = &options.plot {
        fs::write(path, plot::to_svg(&summaries, &options.caption)?)
            .map_err(|why| format!("{path:?}: {why}"))?;
    }
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn read_samples(path: &Path) -> Result<Vec<Samples>> {
    fs::read_to_string(path)?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

fn measure(rows: &[&Row], options: &Options) -> Result<Vec<Samples>> {
    let mut json: Box<dyn Write> = match &options.json {
        Some(_) if options.prints_json() => Box::new(io::stdout()),
        Some(path) => Box::new(File::create(path).map_err(|why| format!("{path:?}: {why}"))?),
        None => Box::new(io::sink()),
    };
    let mut all = Vec::new();
    let mut keep = |row: &Row, samples: Samples| {
        if let Some(error) = &samples.error {
            eprintln!("compare: cannot run {}: {error}", row.name);
        }
        writeln!(json, "{}", summary::to_json(row, &samples)).map(|()| all.push(samples))
    };

    // All is built first, so that a missing peer is known at once and no build warms the cores.
    let (mut here, mut in_lab) = (Vec::new(), Vec::new());
    for &row in rows {
        match row.probes().try_for_each(|probe| probe.program(options).map(drop)) {
            Err(error) => keep(row, Samples::failed(row, error))?,
            Ok(()) if options.lab && row.needs_rdma() => in_lab.push(row),
            Ok(()) => here.push(row),
        }
    }
    let mut runner = Runner::new(options)?;
    for row in here {
        keep(row, runner.run(row).unwrap_or_else(|error| Samples::failed(row, error)))?;
    }
    if !in_lab.is_empty() {
        lab::run(&in_lab, options, keep)?;
    }
    Ok(all)
}

impl Options {
    fn select<'a>(&self, all: &'a [Row]) -> Result<Vec<&'a Row>> {
        // A whole name stands for that row alone.
        let picks = |word: &String, row: &Row| match all.iter().any(|row| row.name == *word) {
            true => row.name == *word,
            false => row.name.starts_with(word),
        };
        if let Some(word) = self.rows.iter().find(|word| !all.iter().any(|row| picks(word, row))) {
            return Err(format!("no row begins with {word:?}; see --list").into());
        }
        let chosen = |row: &&Row| match self.connect {
            _ if !self.rows.is_empty() => self.rows.iter().any(|word| picks(word, row)),
            Some(_) => row.needs_rdma(),
            None => self.lab || !self.from.is_empty() || !row.needs_rdma(),
        };
        Ok(all.iter().filter(chosen).collect())
    }

    fn prints_json(&self) -> bool {
        self.json.as_deref() == Some(Path::new("-"))
    }

    /// The client's core and the listener's.
    fn cores(&self) -> Result<[usize; 2]> {
        let allowed = core_affinity::get_core_ids().unwrap_or_default();
        let usual: Vec<_> = allowed.iter().map(|core| core.id).take(2).collect();
        match if self.cores.is_empty() { &usual[..] } else { &self.cores } {
            &[client, listener] if client != listener => Ok([client, listener]),
            _ => Err("two different cores are needed".into()),
        }
    }
}
