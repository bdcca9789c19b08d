//! Finds the programs. One that comes from this tree is built when a row first needs it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use serde_json::Value;

use crate::{Options, Result};

type Built = OnceLock<std::result::Result<PathBuf, String>>;

/// Read when it runs, since a target directory can be shared between checkouts.
pub fn root() -> PathBuf {
    let here = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&here).ancestors().nth(3).unwrap_or(Path::new(".")).into()
}

/// A peer's program, by its path or on `PATH`.
pub fn installed(program: impl AsRef<Path>, remedy: &str) -> Result<PathBuf> {
    let program = program.as_ref();
    let found = match program.components().count() {
        1 => std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .map(|directory| directory.join(program))
            .find(|path| path.is_file()),
        _ => program.is_file().then(|| program.into()),
    };
    Ok(found.ok_or_else(|| format!("cannot find {}; {remedy}", program.display()))?)
}

pub fn verbline(options: &Options) -> Result<PathBuf> {
    static BUILT: Built = Built::new();
    options.verbline.clone().map_or_else(|| release(&BUILT, "", "--bin verbline", None), Ok)
}

pub fn peers() -> Result<PathBuf> {
    static BUILT: Built = Built::new();
    release(&BUILT, "benches/standalone", "--bin peers", Some("standalone"))
}

pub fn tarpc() -> Result<PathBuf> {
    static BUILT: Built = Built::new();
    release(&BUILT, "", "--package example-tarpc --bin versus", None)
}

pub fn scale() -> Result<PathBuf> {
    static BUILT: Built = Built::new();
    release(&BUILT, "", "--example scale", None)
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
