//! The programs that come from this tree. Each is built when a row first needs it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use serde_json::Value;

use crate::{Options, Result};

type Built = OnceLock<std::result::Result<PathBuf, String>>;

pub fn root() -> &'static Path {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    here.ancestors().nth(3).expect("this package is benches/standalone/compare")
}

pub fn verbline(options: &Options) -> Result<PathBuf> {
    static BUILT: Built = Built::new();
    options.verbline.clone().map_or_else(|| release(&BUILT, "", "--bin verbline", None), Ok)
}

pub fn peers() -> Result<PathBuf> {
    static BUILT: Built = Built::new();
    release(&BUILT, "benches/standalone", "--bin peers", Some("standalone"))
}

/// In a directory of its own, since it would replace `verbline` with one that has the simulator.
pub fn scale() -> Result<PathBuf> {
    static BUILT: Built = Built::new();
    release(&BUILT, "", "--bench scale", Some("scale"))
}

fn release(built: &Built, workspace: &str, target: &str, apart: Option<&str>) -> Result<PathBuf> {
    let build = || -> Result<PathBuf> {
        let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--release", "--message-format", "json-render-diagnostics"]);
        cargo.args(target.split(' ')).arg("--manifest-path");
        cargo.arg(root().join(workspace).join("Cargo.toml")).stderr(Stdio::inherit());
        if let Some(name) = apart {
            let usual = std::env::var_os("CARGO_TARGET_DIR").map(PathBuf::from);
            cargo.arg("--target-dir").arg(usual.unwrap_or(root().join("target")).join(name));
        }
        let output = String::from_utf8(cargo.output()?.stdout)?;
        let messages = output.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let name = target.rsplit(' ').next();
        let mut artifacts = messages.filter(|message| message["target"]["name"].as_str() == name);
        let path = artifacts.find_map(|message| Some(message["executable"].as_str()?.into()));
        Ok(path.ok_or_else(|| format!("`cargo build --release {target}` failed"))?)
    };
    Ok(built.get_or_init(|| build().map_err(|error| error.to_string())).clone()?)
}
