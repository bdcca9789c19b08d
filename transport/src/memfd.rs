//! Sealed memfds, for sharing memory with other processes.
//!
//! They have no name in any file system, so nothing is left behind when a process is killed, and
//! they cannot shrink, so no peer can turn an access into a bus error.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::mapping::{Access, Mapping};

/// Creates and maps a memfd that peers can map with the given access and no more.
pub(crate) fn create(len: usize, peers: Access) -> io::Result<(OwnedFd, Mapping)> {
    let file = fs::memfd_create("verbline", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    let mapping = Mapping::shared(file.as_fd(), len, Access::ReadWrite)?;
    let writes = match peers {
        Access::ReadOnly => SealFlags::FUTURE_WRITE,
        Access::ReadWrite => SealFlags::empty(),
    };
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | writes)?;
    Ok((file, mapping))
}

/// Maps the first `len` bytes of what a peer says is such a memfd.
pub(crate) fn adopt(file: BorrowedFd<'_>, len: usize, access: Access) -> io::Result<Mapping> {
    let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    // Huge pages can run out at the moment they are touched.
    let ordinary = fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC;
    let long_enough = usize::try_from(fs::fstat(file)?.st_size).is_ok_and(|size| size >= len);
    if !(sealed && ordinary && long_enough) {
        return Err(io::Error::other("the peer's memory is not a sealed memfd of the agreed size"));
    }
    Mapping::shared(file, len, access)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn peers_can_read_send_memory_but_not_write_or_shrink_it() {
        let (file, _mapping) = create(4096, Access::ReadOnly).unwrap();
        assert!(adopt(file.as_fd(), 4096, Access::ReadOnly).is_ok());
        assert!(adopt(file.as_fd(), 4096, Access::ReadWrite).is_err());
        assert!(fs::ftruncate(&file, 0).is_err());
    }

    #[test]
    fn memory_that_is_unsealed_or_too_short_is_refused() {
        let unsealed = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(adopt(unsealed.as_fd(), 4096, Access::ReadOnly).is_err());
        let (short, _mapping) = create(4096, Access::ReadWrite).unwrap();
        assert!(adopt(short.as_fd(), 4097, Access::ReadOnly).is_err());
    }
}
