//! The table. It lives in memory, and after a restart comes back from the snapshot and the log.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use openraft::storage::RaftStateMachine;
use openraft::{EmptyNode, EntryPayload, RaftSnapshotBuilder, Snapshot, StoredMembership};
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::sync::watch;

use super::{Stored, discard, on_disk, records};
use crate::protocol::Command;
use crate::{Entry, LogId, MemberId, SnapshotMeta, Types};

const FILE_NAME: &str = "snapshot";
const SCRATCH: &str = "scratch";
const PART_LEN: usize = 64 << 10;

/// Its clones share their values, so a snapshot copies only keys.
pub type Table = BTreeMap<String, Bytes>;

/// A piece of a snapshot: one message of its stream, or one record of its file.
pub type Part = Vec<(String, Bytes)>;

/// A snapshot's contents.
#[derive(Default)]
pub struct Image {
    table: Arc<Table>,
    /// The same on disk, until it is installed.
    staged: Option<NamedTempFile>,
}

impl Image {
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        let mut pairs = self.table.iter();
        std::iter::from_fn(move || {
            let (mut part, mut len) = (Part::new(), 0);
            while len < PART_LEN
                && let Some((key, value)) = pairs.next()
            {
                len += key.len() + value.len();
                part.push((key.clone(), value.clone()));
            }
            (!part.is_empty()).then_some(part)
        })
    }
}

#[derive(Clone, Default)]
struct State {
    applied: Option<LogId>,
    membership: StoredMembership<MemberId, EmptyNode>,
    table: Table,
}

impl State {
    fn new(meta: &SnapshotMeta, table: Table) -> Self {
        Self { applied: meta.last_log_id, membership: meta.last_membership.clone(), table }
    }
}

/// The snapshot that a restart would find.
struct Saved {
    meta: SnapshotMeta,
    table: Arc<Table>,
    /// Held so that replacing it is quick: the disk space is freed when it is closed.
    _file: File,
}

impl Saved {
    fn load(path: &Path) -> io::Result<Option<Self>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let mut reader = records::Reader::new(&file, path)?;
        let (meta, len): (_, usize) = reader.read()?.ok_or_else(|| reader.damaged())?;
        let mut table = Table::new();
        while table.len() < len {
            table.extend(reader.read::<Part>()?.ok_or_else(|| reader.damaged())?);
        }
        Ok(Some(Self { meta, table: table.into(), _file: file }))
    }
}

#[derive(Clone)]
pub struct Machine(Arc<Shared>);

struct Shared {
    directory: PathBuf,
    state: Mutex<State>,
    saved: watch::Sender<Option<Saved>>,
    /// A snapshot may be built here while a newer one arrives.
    saving: Mutex<()>,
    _lock: File,
}

impl Machine {
    pub fn open(directory: &Path) -> crate::Result<Self> {
        let unusable = |why: io::Error| format!("cannot use {}: {why}", directory.display());
        let lock = fs::create_dir_all(directory.join(SCRATCH)).and_then(|()| File::open(directory));
        let lock = lock.map_err(unusable)?;
        lock.try_lock().map_err(|_| unusable(io::Error::other("another member has it")))?;
        for leftover in fs::read_dir(directory.join(SCRATCH))? {
            fs::remove_file(leftover?.path())?;
        }

        let saved = Saved::load(&directory.join(FILE_NAME))?;
        let state = saved.as_ref().map(|it| State::new(&it.meta, Table::clone(&it.table)));
        Ok(Self(Arc::new(Shared {
            directory: directory.into(),
            state: Mutex::new(state.unwrap_or_default()),
            saved: watch::Sender::new(saved),
            saving: Mutex::new(()),
            _lock: lock,
        })))
    }

    pub fn get(&self, key: &str) -> Option<Bytes> {
        self.0.state.lock().table.get(key).cloned()
    }

    /// Writes a snapshot to disk, so that installing it takes only a rename.
    pub async fn stage(&self, meta: &SnapshotMeta, table: Table) -> Stored<Image> {
        let (this, header) = (self.clone(), (meta.clone(), table.len()));
        on_disk(move || {
            let (file, image) = (this.scratch_file()?, Image { table: table.into(), staged: None });
            records::write(file.as_file(), &header)?;
            for (count, part) in (1..).zip(image.parts()) {
                records::write(file.as_file(), &part)?;
                // Or else one long flush at the end would hold up the log's.
                if count % 64 == 0 {
                    file.as_file().sync_data()?;
                }
            }
            file.as_file().sync_data()?;
            Ok(Image { staged: Some(file), ..image })
        })
        .await
    }

    async fn save(&self, meta: SnapshotMeta, image: Image) -> Stored<()> {
        let this = self.clone();
        on_disk(move || {
            let _saving = this.0.saving.lock();
            if meta.last_log_id >= this.snapshot_end() {
                let staged = image.staged.ok_or(io::Error::other("the snapshot is not staged"))?;
                let file = records::publish(staged, &this.0.directory, FILE_NAME)?;
                let saved = Saved { meta, table: image.table, _file: file };
                discard(this.0.saved.send_replace(Some(saved)));
            }
            Ok(())
        })
        .await
    }

    /// A file that a restart removes, unless it has been published.
    pub(super) fn scratch_file(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.0.directory.join(SCRATCH))
    }

    pub(super) fn snapshot_end(&self) -> Option<LogId> {
        self.0.saved.borrow().as_ref()?.meta.last_log_id
    }

    pub(super) async fn snapshot_reaches(&self, id: LogId) {
        let mut saved = self.0.saved.subscribe();
        while self.snapshot_end() < Some(id) {
            saved.changed().await.expect("`self` holds the sender");
        }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> Stored<(Option<LogId>, StoredMembership<MemberId, EmptyNode>)> {
        let state = self.0.state.lock();
        Ok((state.applied, state.membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> Stored<Vec<Option<Bytes>>>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let mut state = self.0.state.lock();
        let apply = |entry: Entry| {
            state.applied = Some(entry.log_id);
            match entry.payload {
                EntryPayload::Normal(Command::Get { key }) => {
                    return state.table.get(&key).cloned();
                }
                EntryPayload::Normal(Command::Put { key, value }) => {
                    state.table.insert(key, value);
                }
                EntryPayload::Membership(members) => {
                    state.membership = StoredMembership::new(state.applied, members);
                }
                EntryPayload::Blank => {}
            }
            None
        };
        Ok(entries.into_iter().map(apply).collect())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Image>> {
        Ok(Box::default())
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, image: Box<Image>) -> Stored<()> {
        let state = State::new(meta, Table::clone(&image.table));
        self.save(meta.clone(), *image).await?;
        discard(std::mem::replace(&mut *self.0.state.lock(), state));
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        Ok(self.0.saved.borrow().as_ref().map(|saved| snapshot(&saved.meta, &saved.table)))
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        let State { applied, membership, table } = self.0.state.lock().clone();
        let snapshot_id = applied.map(|id| id.to_string()).unwrap_or_default();
        let meta = SnapshotMeta { last_log_id: applied, last_membership: membership, snapshot_id };
        let image = self.stage(&meta, table).await?;
        let built = snapshot(&meta, &image.table);
        self.save(meta, image).await?;
        Ok(built)
    }
}

fn snapshot(meta: &SnapshotMeta, table: &Arc<Table>) -> Snapshot<Types> {
    let image = Image { table: Arc::clone(table), staged: None };
    Snapshot { meta: meta.clone(), snapshot: Box::new(image) }
}
