//! The log and the vote: in memory, and as a file of their changes, synced before each counts.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Machine, Stored, discard, on_disk, records};
use crate::{Entry, LogId, MAX_PAIR_LEN, Types, Vote};

const FILE_NAME: &str = "log";

#[derive(Serialize, Deserialize)]
enum Change {
    Vote(Vote),
    Append(Vec<Entry>),
    TruncateFrom(u64),
    PurgeThrough(LogId),
}

#[derive(Default)]
struct Contents {
    vote: Option<Vote>,
    purged: Option<LogId>,
    entries: BTreeMap<u64, Entry>,
}

impl Contents {
    fn apply(&mut self, change: Change) {
        match change {
            Change::Vote(vote) => self.vote = Some(vote),
            Change::Append(new) => {
                self.entries.extend(new.into_iter().map(|entry| (entry.log_id.index, entry)));
            }
            Change::TruncateFrom(index) => drop(self.entries.split_off(&index)),
            Change::PurgeThrough(id) => {
                self.purged = Some(id);
                self.entries = self.entries.split_off(&(id.index + 1));
            }
        }
    }

    /// The fewest changes that lead here.
    fn changes(&self) -> Vec<Change> {
        let entries = Change::Append(self.entries.values().cloned().collect());
        let changes = [self.vote.map(Change::Vote), self.purged.map(Change::PurgeThrough)];
        changes.into_iter().flatten().chain([entries]).collect()
    }
}

pub struct Log {
    contents: Reader,
    file: Arc<File>,
    directory: PathBuf,
    machine: Machine,
}

#[derive(Clone)]
pub struct Reader(Arc<Mutex<Contents>>);

impl Log {
    pub fn open(directory: &Path, machine: &Machine) -> io::Result<Self> {
        let path = directory.join(FILE_NAME);
        let file = File::options().read(true).append(true).create(true).open(&path)?;
        let (mut reader, mut contents) = (records::Reader::new(&file, &path)?, Contents::default());
        while let Some(change) = reader.read()? {
            contents.apply(change);
        }
        // What a crash cut short was never acknowledged.
        file.set_len(reader.offset)?;
        file.sync_all()?;
        File::open(directory)?.sync_all()?;

        if contents.purged > machine.snapshot_end() {
            let message = format!("{} lacks the snapshot that its log needs", directory.display());
            return Err(io::Error::new(io::ErrorKind::NotFound, message));
        }
        let contents = Reader(Arc::new(Mutex::new(contents)));
        Ok(Self {
            contents,
            file: file.into(),
            directory: directory.into(),
            machine: machine.clone(),
        })
    }

    async fn record(&mut self, change: Change) -> Stored<()> {
        let (file, contents) = (Arc::clone(&self.file), self.contents.clone());
        on_disk(move || {
            records::write(&file, &change)?;
            file.sync_data()?;
            contents.0.lock().apply(change);
            Ok(())
        })
        .await
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Reader;

    async fn get_log_reader(&mut self) -> Reader {
        self.contents.clone()
    }

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        let contents = self.contents.0.lock();
        let last = contents.entries.values().next_back().map(|entry| entry.log_id);
        Ok(LogState { last_purged_log_id: contents.purged, last_log_id: last.or(contents.purged) })
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote>> {
        Ok(self.contents.0.lock().vote)
    }

    async fn save_vote(&mut self, vote: &Vote) -> Stored<()> {
        self.record(Change::Vote(*vote)).await
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> Stored<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        self.record(Change::Append(entries.into_iter().collect())).await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId) -> Stored<()> {
        self.record(Change::TruncateFrom(from.index)).await
    }

    async fn purge(&mut self, through: LogId) -> Stored<()> {
        // openraft asks while a snapshot is still being installed. A crash must find one of the two.
        self.machine.snapshot_reaches(through).await;
        self.contents.0.lock().apply(Change::PurgeThrough(through));

        let changes = self.contents.0.lock().changes();
        let (new, directory) = (self.machine.scratch_file(), self.directory.clone());
        let file = on_disk(move || {
            let new = new?;
            changes.iter().try_for_each(|change| records::write(new.as_file(), change))?;
            new.as_file().sync_data()?;
            records::publish(new, &directory, FILE_NAME)
        });
        let file = Arc::new(file.await?);
        discard(std::mem::replace(&mut self.file, file));
        Ok(())
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> Stored<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.contents.try_get_log_entries(range).await
    }
}

impl RaftLogReader<Types> for Reader {
    async fn try_get_log_entries<R>(&mut self, range: R) -> Stored<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        Ok(self.0.lock().entries.range(range).map(|(_, entry)| entry.clone()).collect())
    }

    /// An append that cannot finish within a heartbeat interval would be retried for ever.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> Stored<Vec<Entry>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        let mut len = 0;
        entries.retain(|entry| {
            let has_room = len < 2 * MAX_PAIR_LEN;
            if let EntryPayload::Normal(command) = &entry.payload {
                len += command.pair_len();
            }
            has_room
        });
        Ok(entries)
    }
}
