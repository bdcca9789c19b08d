//! The `verbline` command, run as a user runs it.

mod failures;
mod harness;
mod output;
mod peers;
mod verify;
