//! The layout of everything that crosses between nodes.

pub(crate) mod channel;
pub(crate) mod control;
pub(crate) mod name;
pub(crate) mod packet;
pub(crate) mod region;
pub(crate) mod sequence;
