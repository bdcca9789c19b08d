//! XRC domains, which processes share by opening the same file.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use verbline_transport::device::*;

use super::{Id, State};

const ACTION: &str = "open an XRC domain";
const MAX_STAND_INS: usize = 4096;

/// Equal for two handles, in any processes, exactly if they are one domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DomainKey {
    File { device: u64, inode: u64 },
    Private { lid: Lid, id: u32 },
}

/// A QP anywhere on the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpAddress {
    pub lid: Lid,
    pub number: QpNumber,
}

/// A receive QP that does here the work of one in another process of the domain.
pub struct StandIn {
    pub original: QpAddress,
    pub domain: DomainKey,
    pub qp: Arc<dyn QueuePair>,
}

#[derive(Default)]
pub struct Domains {
    /// The file keeps the inode from being reused, and holds the lock that says "in use".
    open: HashMap<Id, (DomainKey, Option<File>)>,
    stand_ins: HashMap<QpNumber, StandIn>,
}

impl Domains {
    pub fn key(&self, id: Id) -> DomainKey {
        self.open[&id].0
    }

    pub fn close(&mut self, id: Id) {
        if self.open.remove(&id).is_some() {
            let is_open = |domain| self.open.values().any(|(key, _)| *key == domain);
            self.stand_ins.retain(|_, stand_in| is_open(stand_in.domain));
        }
    }

    /// Keeps a stand-in, in place of any earlier one for the same QP, unless there are too many.
    pub fn keep(&mut self, stand_in: StandIn) -> Option<()> {
        self.stand_ins.retain(|_, earlier| earlier.original != stand_in.original);
        (self.stand_ins.len() < MAX_STAND_INS).then_some(())?;
        self.stand_ins.insert(stand_in.qp.number(), stand_in);
        Some(())
    }

    /// The number that completions through a stand-in report.
    pub fn stood_in_for(&self, number: QpNumber) -> Option<QpNumber> {
        Some(self.stand_ins.get(&number)?.original.number)
    }
}

impl State {
    /// `descriptor` is -1 for a private domain, and `flags` are those of `open`.
    pub fn open_domain(&mut self, id: Id, descriptor: RawFd, flags: i32) -> Result<()> {
        let (key, file, exists) = if descriptor == -1 {
            (DomainKey::Private { lid: self.port.address.lid, id: id.0 }, None, false)
        } else {
            let (key, file, exists) = join(descriptor).map_err(|e| DeviceError::os(ACTION, e))?;
            (key, Some(file), exists)
        };
        if !exists && flags & libc::O_CREAT == 0 {
            return Err(DeviceError::new(libc::EAGAIN, ACTION, "there is none; pass O_CREAT"));
        }
        if exists && flags & libc::O_EXCL != 0 {
            return Err(DeviceError::invalid(ACTION, "it exists, and O_EXCL was given"));
        }
        self.domains.open.insert(id, (key, file));
        Ok(())
    }
}

/// Joins the domain of a file, and says whether it had members. Each member holds a shared lock
/// on a byte far beyond any contents, which the kernel releases even if the process is killed.
fn join(descriptor: RawFd) -> io::Result<(DomainKey, File, bool)> {
    // A copy of the descriptor would share its locks with the program's other handles.
    let file = File::open(format!("/proc/self/fd/{descriptor}"))?;
    let lock = |command, kind: i32| {
        // SAFETY: zero is a value of every member.
        let mut range: libc::flock = unsafe { std::mem::zeroed() };
        (range.l_type, range.l_start, range.l_len) = (kind as i16, libc::off_t::MAX - 1, 1);
        // SAFETY: both commands take a pointer to one `flock`.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(i32::from(range.l_type)),
        }
    };
    lock(libc::F_OFD_SETLK, libc::F_RDLCK)?;
    let exists = lock(libc::F_OFD_GETLK, libc::F_WRLCK)? != libc::F_UNLCK;
    let metadata = file.metadata()?;
    Ok((DomainKey::File { device: metadata.dev(), inode: metadata.ino() }, file, exists))
}
