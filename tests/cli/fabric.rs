//! Tests of fabric.
