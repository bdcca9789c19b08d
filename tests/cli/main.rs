//! The `verbline` command, run as a user runs it.

mod calls;
mod failures;
mod harness;
mod keys;
mod output;
mod peers;
mod pubsub;
mod stopping;
mod tool;
mod verify;
