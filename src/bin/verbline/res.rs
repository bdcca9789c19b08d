//! `verbline res`.

use crate::failure::{Failure, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> Result<()> {
    Err(Failure::new("`res` is not built yet"))
}
