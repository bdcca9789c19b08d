//! `verbline doctor`: a row for each finding, and status 1 if any is a fault.

use std::time::Duration;

use serde::Serialize;
use verbline::PollMode;
use verbline::doctor::{Doctor, Finding, Severity};

use crate::failure::{Failure, Result};
use crate::network::{NetworkArgs, parse_address};
use crate::table::{self, Table};
use crate::units::parse_duration;

#[derive(clap::Args)]
#[command(after_help = "Example: verbline doctor 10.0.0.1:7471 --key-file key")]
pub struct Args {
    /// A listening node, to test the path to it in place of the loopback tests
    #[arg(value_name = "ADDR", value_parser = parse_address)]
    address: Option<String>,

    /// How long each step may wait for an answer [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,

    /// Print one JSON object
    #[arg(long, short)]
    json: bool,

    #[command(flatten)]
    network: NetworkArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    findings: &'a [Finding],
}

pub fn run(args: &Args) -> Result<()> {
    let doctor = Doctor::new(&args.network.builder(PollMode::Event)?);
    let doctor = args.timeout.into_iter().fold(doctor, Doctor::timeout);
    let findings = match &args.address {
        Some(address) => {
            doctor.check_path(address, &args.network.connect_options()).map_err(Failure::usage)?
        }
        None => doctor.check_host(),
    };
    match args.json {
        true => table::print(table::json(&Report { findings: &findings }))?,
        false => table::print(rows(&findings))?,
    }
    let faults = findings.iter().filter(|finding| finding.severity == Severity::Fault);
    let faults: Vec<_> = faults.map(|fault| format!("{} ({})", fault.check, fault.name)).collect();
    match faults.is_empty() {
        true => Ok(()),
        false => Err(Failure::new(format_args!("failed: {}", faults.join(", ")))),
    }
}

fn rows(findings: &[Finding]) -> Table {
    let mut table = Table::new(["RESULT", "CHECK", "OF", "FINDING"]);
    for Finding { severity, check, name, subject, seen, remedy, .. } in findings {
        let seen = if *severity == Severity::Ok { seen } else { &format!("{name}: {seen}") };
        table.row([&severity.to_string(), *check, subject.as_deref().unwrap_or("-"), seen]);
        if let Some(remedy) = remedy {
            table.row(["", "", "", &format!("remedy: {remedy}")]);
        }
    }
    table
}
