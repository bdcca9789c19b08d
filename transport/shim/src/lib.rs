//! Verbline's software device behind the C ABI of libibverbs.
//!
//! Preload it, or name it in `VERBLINE_LIBIBVERBS`, and a verbs program finds one InfiniBand
//! device that needs no hardware, no kernel module and no root. It exists to check the software
//! device against programs written by others, and to run verbs code that needs XRC.
//!
//! `exports` turns pointers into ids and back; `adapter` does the work.

mod adapter;
mod exports;
