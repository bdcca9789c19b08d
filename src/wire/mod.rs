//! The layout of everything that crosses between nodes.

pub(crate) mod control;
pub(crate) mod packet;
pub(crate) mod sequence;
