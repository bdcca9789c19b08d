//! What survives a crash: the log with the vote, and the latest snapshot. No Verbline here.

mod log;
mod machine;
mod records;

use std::io;

use openraft::{ErrorSubject, ErrorVerb, StorageError};

pub use log::Log;
pub use machine::{Image, Machine, Part, Table};

use crate::MemberId;

type Stored<T> = Result<T, StorageError<MemberId>>;

/// Keeps the disk's delays off the thread that sends and answers heartbeats.
async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Stored<T> {
    let result = tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into()));
    result.map_err(|why| StorageError::from_io_error(ErrorSubject::Store, ErrorVerb::Write, why))
}

/// Closing the last handle to a large file that has been replaced takes long, as does freeing a
/// large table.
fn discard(garbage: impl Send + 'static) {
    tokio::task::spawn_blocking(|| drop(garbage));
}
