//! `verbline completions`: a script that teaches a shell the commands and their options.

use std::io::{self, ErrorKind, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::failure::{Failure, Result};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(verbline completions bash)
  verbline completions fish >~/.config/fish/completions/verbline.fish")]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(args: &Args) -> Result<()> {
    // Into memory first, because the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "verbline", &mut script);
    let mut out = io::stdout().lock();
    match out.write_all(&script).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot print the script: {error}")))
        }
        _ => Ok(()),
    }
}
