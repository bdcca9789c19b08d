//! Looking into a running process.
