//! The device that drives libibverbs: InfiniBand and RoCE adapters, and Soft-RoCE.

#[doc(hidden)]
pub mod abi;
