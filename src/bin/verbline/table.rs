//! Aligned columns for people to read.
