//! Adapters to other crates, each behind a feature.

mod nesting;
pub(crate) mod serde;
