//! The connecting side, which chooses the test, measures it and reports.

use std::io::ErrorKind;

use verbline::Worker;

use super::args::{Args, Placement};
use super::child::Child;
use super::control::Control;
use super::file::ResultFile;
use super::link::Link;
use super::measure::measure;
use super::plot::Plot;
use super::report::Report;
use super::{hgrm, idle};
use crate::failure::{Failure, Result, note};
use crate::units;

pub fn run(args: &Args, placement: Placement) -> Result<()> {
    let idle_workers = args.connections.min(idle::MAX_WORKERS) as usize;
    let mut workers = args.network.builder(placement.poll)?.build_many(1 + idle_workers)?;
    let (mut child, address) = match &args.connect {
        Some(address) => (None, address.clone()),
        None => Child::start().map(|(child, address)| (Some(child), address))?,
    };
    // Not before now: the library's thread and the child would inherit the one core.
    let mut worker = workers.remove(0);
    worker.pin(placement.core)?;
    let mut link = Link::connect(worker, &address, args.network.connect_options())?;

    let outcome = converse(&mut link, &mut workers, args, &address);
    match &outcome {
        Ok(()) => link.close(),
        Err(failure) => link.give_up(failure),
    }
    match (&mut child, outcome) {
        (Some(child), Err(failure)) => Err(child.explain(failure)),
        (Some(child), Ok(())) => {
            child.await_exit();
            Ok(())
        }
        (None, outcome) => outcome,
    }
}

fn converse(
    link: &mut Link,
    idle_workers: &mut [Worker],
    args: &Args,
    address: &str,
) -> Result<()> {
    // Also the first word, by which the listener knows the measured connection.
    idle::check(0, link)?;
    let connection = link.worker.info(link.connection());
    let connection = connection.ok_or_else(|| Failure::new("the connection closed at once"))?;
    for skipped in &connection.skipped {
        note(format_args!("skipped {}: {}", skipped.transport, skipped.reason));
    }
    let mut report = Report::new(args, connection, &link.worker);
    idle::connect(idle_workers, args.connections, address, &args.network, link)?;

    let plot_file = args.plot.clone().map(ResultFile::create).transpose()?;
    let mut plot = Plot::new(report.heading());
    for &size in args.sizes() {
        let hgrm = args.hgrm_path(size).map(ResultFile::create).transpose()?;
        let measurement = measure(link, args, size)?;
        idle::check(args.connections, link)?;
        if let Some(latency) = &measurement.latency {
            let title = format!("{}, size {}", report.heading(), units::bytes(size));
            hgrm.map_or(Ok(()), |file| file.write(|out| hgrm::write(out, &title, latency)))?;
        }
        plot.add(&measurement);
        match report.print(&measurement) {
            Ok(()) => {}
            // The reader has all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            Err(error) => return Err(Failure::new(format!("cannot print the result: {error}"))),
        }
    }
    if let Some(file) = plot_file {
        let svg = plot.to_svg()?;
        file.write(|out| out.write_all(svg.as_bytes()))?;
    }
    link.tell(&Control::Goodbye)
}
