//! The demonstration, and the member that it starts three times.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;
use std::{env, io, process, thread};

use clap::{Parser, Subcommand};
use example_raft::{Cluster, MemberId, Result, Settings, run_member};

/// A replicated key-value store. With no command, it shows three processes losing their leader.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    settings: Settings,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    /// Run one member
    Member {
        /// Its place among the addresses, from 0
        id: MemberId,
        /// Where it keeps its log and snapshot
        directory: PathBuf,
        /// Those of all members, in the same order for each
        #[arg(required = true)]
        addresses: Vec<SocketAddr>,
        /// End with the parent that holds standard input, even if that is killed
        #[arg(long)]
        until_stdin_closes: bool,
    },
}

fn main() -> ExitCode {
    let Arguments { settings, role } = Arguments::parse();
    let result = match role {
        None => demonstrate(settings),
        Some(Role::Member { id, directory, addresses, until_stdin_closes }) => {
            if until_stdin_closes {
                thread::spawn(|| {
                    let _ = io::copy(&mut io::stdin(), &mut io::sink());
                    process::exit(0)
                });
            }
            run_member(id, &directory, &addresses, &settings)
        }
    };
    if let Err(error) = result {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn demonstrate(settings: Settings) -> Result<()> {
    let key = |n| format!("square/{n}");
    let value = |n: u64| (n * n).to_string();
    let snapshot_every = settings.snapshot_every.get();
    let (early, all) = (snapshot_every, 3 * snapshot_every);

    let mut cluster = Cluster::start(env::current_exe()?, settings)?;
    println!("started three members at {:?}", cluster.addresses());
    (0..early).try_for_each(|n| cluster.client().put(&key(n), value(n)))?;
    let first = cluster.client().leader();
    let transports = cluster.client().status(first)?.transports;
    println!(
        "wrote {early} keys through member {first}, which reaches the others by {transports:?}"
    );

    cluster.kill(first);
    let killed = Instant::now();
    cluster.client().put(&key(early), value(early))?;
    let second = cluster.client().leader();
    println!("killed member {first}; member {second} took a write {:.0?} later", killed.elapsed());
    (early + 1..all).try_for_each(|n| cluster.client().put(&key(n), value(n)))?;

    cluster.restart(first)?;
    match cluster.catch_up(first)?.received {
        Some(it) => println!("restarted member {first}; it got a snapshot of {} bytes", it.bytes),
        None => println!("restarted member {first}; it caught up from the log"),
    }
    for n in 0..all {
        if cluster.client().peek(first, &key(n))?.is_none_or(|found| found != value(n)) {
            return Err(format!("member {first} has lost {}", key(n)).into());
        }
    }
    println!("member {first} has all {all} keys");
    Ok(())
}
