//! Takes turns: in each round every side of a row runs once, and another goes first.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::probe::{Probe, Side, Tool};
use crate::process::{PATIENCE, Process};
use crate::remote::FarEnd;
use crate::rows::{self, Row};
use crate::summary::show;
use crate::{Options, Result};

#[derive(Default, Serialize, Deserialize)]
pub struct Samples {
    pub row: String,
    /// For each round, a figure for each of the row's probes.
    pub rounds: Vec<Vec<f64>>,
    /// How far apart the cores were in each round, as the nanoseconds that a cache line took.
    pub cache_line: Vec<f64>,
    /// Why there are no rounds.
    pub error: Option<String>,
}

impl Samples {
    pub fn failed(row: &Row, error: impl ToString) -> Self {
        Self { row: row.name.clone(), error: Some(error.to_string()), ..Self::default() }
    }
}

pub struct Runner<'a> {
    options: &'a Options,
    far_end: Option<FarEnd>,
    /// By round and command. These runs are long, and each serves several rows.
    kept_outputs: HashMap<(u16, PathBuf, String), String>,
}

impl<'a> Runner<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        options.cores()?;
        let far_end = options.connect.map(FarEnd::connect).transpose()?;
        Ok(Self { options, far_end, kept_outputs: HashMap::new() })
    }

    pub fn run(&mut self, row: &Row) -> Result<Samples> {
        let probes: Vec<_> = row.probes().collect();
        let mut samples = Samples { row: row.name.clone(), ..Samples::default() };
        for round in 0..self.options.rounds {
            // The floor is only background, so a row does not fail for want of it.
            let floor = rows::peers("cache-line", 50_000);
            if row.ours.arguments.contains("--transport shm") && floor.program(self.options).is_ok()
            {
                samples.cache_line.push(floor.read(&self.run_alone(&floor)?)?);
            }
            let mut figures = vec![0.0; probes.len()];
            for turn in 0..probes.len() {
                let index = (turn + usize::from(round)) % probes.len();
                let side = if index == 0 { "Verbline" } else { &row.peer };
                let figure = self.measure(row, index, probes[index], round);
                figures[index] = figure.map_err(|why| format!("{side}: {why}"))?;
            }
            let shown: Vec<_> = figures.iter().map(|&each| show(row.ours.figure, each)).collect();
            eprintln!(
                "{}, round {}: {} against {}",
                row.name,
                round + 1,
                shown[0],
                shown[1..].join(", ")
            );
            samples.rounds.push(figures);
        }
        Ok(samples)
    }

    fn measure(&mut self, row: &Row, index: usize, probe: &Probe, round: u16) -> Result<f64> {
        let options = self.options;
        let client = |address| {
            Process::start(probe.command(Side::Client, address, options)?)?.finish(PATIENCE)
        };
        let output = match (probe.tool, &mut self.far_end) {
            (Tool::Constant(value), _) => return Ok(value.into()),
            (Tool::Scale | Tool::Tarpc(..) | Tool::Callgrind, _) => {
                // A count of instructions is the same in every round.
                let round = if probe.tool == Tool::Callgrind { 0 } else { round };
                let key = (round, probe.program(options)?, probe.arguments.clone());
                if !self.kept_outputs.contains_key(&key) {
                    self.kept_outputs.insert(key.clone(), self.run_alone(probe)?);
                }
                self.kept_outputs[&key].clone()
            }
            _ if !probe.needs_listener() => self.run_alone(probe)?,
            (_, Some(far_end)) if row.needs_rdma() => client(far_end.listen(row, index)?)?,
            _ => {
                let (listener, address) =
                    Process::listen(probe, Ipv4Addr::LOCALHOST.into(), options)?;
                client(address).inspect(|_| listener.dismiss())?
            }
        };
        probe.read(&output)
    }

    fn run_alone(&self, probe: &Probe) -> Result<String> {
        let unused = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        // A script may have to build its program first.
        Process::start(probe.command(Side::Client, unused, self.options)?)?.finish(10 * PATIENCE)
    }
}
