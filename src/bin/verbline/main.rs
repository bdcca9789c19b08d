//! The `verbline` command. Results go to stdout and all else to stderr. The exit status is 0, 1 for
//! a failure, or 2 for bad usage.

#![forbid(unsafe_code)]

mod bench;
mod completions;
mod devices;
mod doctor;
mod failure;
mod messaging;
mod network;
mod res;
mod stdout;
mod table;
mod units;
mod watch;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use failure::{Failure, Result};
use messaging::{call, publish, serve, subscribe};

/// Brokerless messaging over RDMA queue pairs, shared memory and TCP.
#[derive(Parser)]
#[command(name = "verbline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure messages, calls or pub/sub between two processes
    Bench(bench::Args),
    /// Answer the method `echo` with its request, until stopped
    Serve(serve::Args),
    /// Call a method and write the reply to stdout
    Call(call::Args),
    /// Publish each line of stdin as a message
    Pub(publish::Args),
    /// Print a line for each message that a publisher sends
    Sub(subscribe::Args),
    /// List devices, with their ports, GIDs and limits
    Devices(devices::Args),
    /// Check this host, or the path to a node, and say how to mend what is wrong
    Doctor(doctor::Args),
    /// Print device events, or those of a Verbline process, as they happen
    Watch(watch::Args),
    /// Show queues and memory regions, and who owns each
    Res(res::Args),
    /// Write a shell's completion script to stdout
    Completions(completions::Args),
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn run() -> Result<()> {
    let cli = Cli::try_parse().map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        | ErrorKind::DisplayVersion => error.exit(),
        _ => Failure::usage(in_one_line(&error)),
    })?;
    match cli.command {
        Command::Bench(args) => bench::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Call(args) => call::run(&args),
        Command::Pub(args) => publish::run(&args),
        Command::Sub(args) => subscribe::run(&args),
        Command::Devices(args) => devices::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Watch(args) => watch::run(&args),
        Command::Res(args) => res::run(&args),
        Command::Completions(args) => completions::run(&args),
    }
}

/// Keeps clap's complaint and its tips, without the synopsis that follows them.
fn in_one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let parts: Vec<_> = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    parts.join("; ")
}
