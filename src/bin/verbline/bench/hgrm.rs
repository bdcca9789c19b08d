//! HdrHistogram's percentile text format, which its plotters read. Values are in microseconds.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use hdrhistogram::Histogram;

use crate::failure::{Failure, Result};

const TICKS_PER_HALVING: u32 = 5;

pub struct HgrmFile {
    path: PathBuf,
    file: File,
}

impl HgrmFile {
    /// Separate from writing, so that a bad path is reported before a long run and not after it.
    pub fn create(path: PathBuf) -> Result<Self> {
        let file = File::create(&path).map_err(|error| cannot_write(&path, &error))?;
        Ok(Self { path, file })
    }

    pub fn write(self, nanos: &Histogram<u64>) -> Result<()> {
        write_table(BufWriter::new(self.file), nanos)
            .map_err(|error| cannot_write(&self.path, &error))
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::new(format!("cannot write {}: {error}", path.display()))
}

fn write_table(mut out: impl Write, nanos: &Histogram<u64>) -> io::Result<()> {
    writeln!(out, "{:>12} {:>14} {:>10} 1/(1-Percentile)\n", "Value", "Percentile", "TotalCount")?;
    let mut total = 0;
    for step in nanos.iter_quantiles(TICKS_PER_HALVING) {
        total += step.count_since_last_iteration();
        let (value, quantile) =
            (step.value_iterated_to() as f64 / 1e3, step.quantile_iterated_to());
        write!(out, "{value:12.3} {quantile:14.12} {total:10}")?;
        if quantile < 1.0 {
            write!(out, " {:14.2}", 1.0 / (1.0 - quantile))?;
        }
        writeln!(out)?;
    }
    let (mean, deviation, max) =
        (nanos.mean() / 1e3, nanos.stdev() / 1e3, nanos.max() as f64 / 1e3);
    writeln!(out, "#[Mean    = {mean:12.3}, StdDeviation   = {deviation:12.3}]")?;
    writeln!(out, "#[Max     = {max:12.3}, Total count    = {total:12}]")?;
    out.flush()
}
