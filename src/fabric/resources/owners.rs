//! The processes behind the rows.

use std::collections::HashMap;
use std::{fs, thread};

use super::Row;
use super::filter::Filters;
use crate::inspect::{self, Snapshot};
use crate::{Error, ErrorKind};

/// Each stopped process takes seconds to give up on, so they are asked together.
const ASKED_AT_ONCE: usize = 32;

/// What this user's Verbline processes say of themselves, and why some said less or nothing.
pub(super) fn ask(filters: &Filters) -> Result<(Vec<Snapshot>, Vec<Error>), Error> {
    let mut pids: Vec<_> = inspect::processes()?.iter().map(|process| process.pid).collect();
    pids.retain(|&pid| filters.admit_any_of(&threads_of(pid)));
    let (mut snapshots, mut unanswered) = (Vec::new(), Vec::new());
    for answer in pids.chunks(ASKED_AT_ONCE).flat_map(ask_together) {
        match answer {
            Ok(snapshot) => {
                unanswered.extend(late_workers(&snapshot));
                snapshots.push(snapshot);
            }
            // It has ended since it was listed.
            Err(error) if error.kind() == ErrorKind::Unavailable => {}
            Err(error) => unanswered.push(error),
        }
    }
    if let Some(named) = filters.only_pid().filter(|_| pids.is_empty()) {
        unanswered.extend(inspect::snapshot(named).err());
    }
    Ok((snapshots, unanswered))
}

/// Their rows lack columns, which must not pass for queues with nothing in them.
fn late_workers(snapshot: &Snapshot) -> Option<Error> {
    let threads = snapshot.nodes.iter().flat_map(|node| &node.threads);
    let late = threads.filter(|it| !it.responsive).map(|it| format!("worker {}", it.worker));
    let (late, pid) = (late.collect::<Vec<_>>().join(", "), snapshot.process.pid);
    let message = format!(
        "{late} of process {pid} was not polled in time, so its rows are incomplete; \
         look for a handler that blocks, or a core that is overloaded"
    );
    (!late.is_empty()).then(|| Error::new(ErrorKind::TimedOut, message))
}

fn ask_together(pids: &[u32]) -> Vec<Result<Snapshot, Error>> {
    thread::scope(|scope| {
        let ask = |pid| thread::Builder::new().spawn_scoped(scope, move || inspect::snapshot(pid));
        let asked: Vec<_> = pids.iter().map(|&pid| (pid, ask(pid))).collect();
        let answers = asked.into_iter().map(|(pid, thread)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(_) => inspect::snapshot(pid),
        });
        answers.collect()
    })
}

fn threads_of(pid: u32) -> Vec<u64> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()).chain([pid.into()]).collect()
}

/// The kernel names the thread that made an object. This has each one's name and process.
#[derive(Default)]
pub(super) struct Threads(HashMap<u64, Row>);

impl Threads {
    /// A thread that has ended leaves no trace of either.
    pub fn name_owner(&mut self, row: &mut Row) {
        let Some(id) = row.number("pid") else { return };
        let owner = self.0.entry(id).or_insert_with(|| {
            let read = |file: &str| {
                let bytes = fs::read(format!("/proc/{id}/{file}")).ok()?;
                Some(String::from_utf8_lossy(bytes.strip_suffix(b"\n")?).into_owned())
            };
            let status = read("status").unwrap_or_default();
            let process = status.lines().find_map(|line| line.strip_prefix("Tgid:"));
            let process = process.and_then(|id| id.trim().parse::<u64>().ok());
            Row::default().with("comm", read("comm")).with("process", process)
        });
        row.complete_from(owner.clone());
    }
}
