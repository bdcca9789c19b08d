//! HdrHistogram's percentile text format, which its plotters read. Values are in microseconds.

use std::io::{self, Write};

use hdrhistogram::Histogram;

const TICKS_PER_HALVING: u32 = 5;

pub fn write(out: &mut dyn Write, title: &str, nanos: &Histogram<u64>) -> io::Result<()> {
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
    writeln!(out, "#[{title}; values in microseconds]")
}
