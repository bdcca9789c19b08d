//! `verbline bench`: a client measures, and a listener in another process does as it is asked.

mod args;
mod arrival;
mod chart;
mod child;
mod client;
mod clock;
mod control;
mod file;
mod hgrm;
mod idle;
mod inbox;
mod layer;
mod link;
mod listener;
mod measure;
mod payload;
mod plot;
mod progress;
mod report;
mod samples;

pub use args::Args;

use crate::failure::Result;

pub fn run(args: &Args) -> Result<()> {
    args.check()?;
    let placement = args.placement()?;
    match &args.listen {
        Some(address) => listener::run(args, address, placement),
        None => client::run(args, placement),
    }
}
