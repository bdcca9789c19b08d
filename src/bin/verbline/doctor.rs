//! `verbline doctor`.

use crate::failure::{Failure, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> Result<()> {
    Err(Failure::new("`doctor` is not built yet"))
}
