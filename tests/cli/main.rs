//! The `verbline` command, run as a user runs it.

mod calls;
mod doctor;
mod fabric;
mod failures;
mod harness;
mod inspect;
mod keys;
mod output;
mod peers;
mod pubsub;
mod settings;
mod stopping;
mod tool;
mod verify;
