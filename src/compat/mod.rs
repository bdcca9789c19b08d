//! Adapters to other crates, each behind a feature.

pub(crate) mod serde;
