//! Verbline's devices and per-core queues, and all of its `unsafe` code.
//!
//! This package is internal and has no stable interface: depend on `verbline` instead.

pub mod device;
mod mapping;
pub mod verbs;
