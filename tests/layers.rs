//! Rules that the compiler cannot check: imports go down the layers, and the sources stand alone.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The library's modules, lowest first. Each may use only those before it.
const LAYERS: &str = "error environment key metadata kinds wire \
    identity datagram_address device_event buffer options admission settings region metrics \
    proto inspect control worker node compat sim fabric doctor";

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Every text file that has been written, not generated, by its path from the root.
fn sources() -> BTreeMap<PathBuf, String> {
    let mut sources = BTreeMap::new();
    let mut directories = vec![PathBuf::from(ROOT)];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            let (path, kind) = (entry.path(), entry.file_type().unwrap());
            let skipped = [".git", "target", "Cargo.lock"].iter().any(|name| path.ends_with(name));
            if skipped || path.join("CACHEDIR.TAG").exists() {
                continue;
            }
            if kind.is_dir() {
                directories.push(path);
            } else if let Some(text) = kind.is_file().then(|| fs::read_to_string(&path)) {
                let path = path.strip_prefix(ROOT).unwrap().to_owned();
                sources.extend(text.ok().map(|text| (path, text)));
            }
        }
    }
    sources
}

fn is_in_a_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c| !is_in_a_word(c)).filter(|word| !word.is_empty())
}

/// A file's code without its comments and inline tests, and the test modules that it declares.
fn without_tests(text: &str) -> (String, Vec<&str>) {
    let (mut code, mut test_modules) = (String::new(), Vec::new());
    let (mut lines, mut is_test) = (text.lines(), false);
    while let Some(line) = lines.next() {
        match line.strip_prefix("mod ").filter(|_| is_test).map(|rest| rest.strip_suffix(';')) {
            Some(Some(name)) => test_modules.push(name),
            Some(None) => _ = lines.find(|&line| line == "}"),
            None if line.trim_start().starts_with("//") => {}
            None => code.extend([line, "\n"]),
        }
        is_test = line == "#[cfg(test)]" || line.starts_with("#[cfg(all(test,");
    }
    (code, test_modules)
}

/// The first name of each path from the crate's root, in a module that is `depth` below it.
fn named_at_the_root(code: &str, depth: usize) -> Vec<&str> {
    let mut names = Vec::new();
    for root in ["crate::".to_owned(), "super::".repeat(depth)] {
        for (at, _) in code.match_indices(&root).filter(|(at, _)| !code[..*at].ends_with('$')) {
            let path = &code[at + root.len()..];
            let Some(group) = path.strip_prefix('{') else {
                names.extend(path.split(|c| !is_in_a_word(c)).next());
                continue;
            };
            let mut nesting = 0;
            for part in group[..group.find(';').unwrap()].split(',') {
                names.extend(words(part).next().filter(|_| nesting == 0));
                nesting += part.matches('{').count();
                nesting = nesting.saturating_sub(part.matches('}').count());
            }
        }
    }
    names
}

/// The module of each type that the root re-exports.
fn homes(root: &str) -> BTreeMap<&str, &str> {
    let exports = root.split("pub use ").skip(1).map(|rest| &rest[..rest.find(';').unwrap()]);
    let names = exports.flat_map(|export| words(export).map(|name| (name, words(export).next())));
    names
        .filter(|(name, _)| name.starts_with(char::is_uppercase))
        .map(|(name, module)| (name, module.unwrap()))
        .collect()
}

/// Each import that does not go down. Tests may use any layer.
fn upward_imports(sources: &BTreeMap<PathBuf, String>) -> Vec<String> {
    let (mut modules, mut exempt) = (Vec::new(), vec![PathBuf::from("bin")]);
    for (path, text) in sources {
        let Ok(file) = path.strip_prefix("src") else { continue };
        let mut module = file.with_extension("");
        if module.ends_with("mod") || module == Path::new("lib") {
            module.pop();
        }
        let (code, test_modules) = without_tests(text);
        exempt.extend(test_modules.iter().map(|name| module.join(name)));
        modules.push((path.display(), module, code));
    }
    modules.retain(|(_, module, _)| !exempt.iter().any(|it| module.starts_with(it)));

    let homes = homes(&sources[Path::new("src/lib.rs")]);
    let height = |module: &str| LAYERS.split(' ').position(|layer| layer == module);
    let mut faults = Vec::new();
    for (path, module, code) in modules {
        let Some(layer) = module.iter().next().and_then(|name| name.to_str()) else { continue };
        let own = height(layer).unwrap_or_else(|| panic!("add `{layer}` to LAYERS"));
        for name in named_at_the_root(&code, module.iter().count()) {
            let home = homes.get(name).unwrap_or(&name);
            if *home != "bytes" && height(home).is_none_or(|theirs| theirs > own) {
                faults.push(format!("{path} uses `{name}`, but `{home}` is not below `{layer}`"));
            }
        }
    }
    faults
}

/// Whether a line points to a file outside the repository, or cites a numbered rule of one.
fn cites_outside_notes(line: &str) -> bool {
    let is_rule = |word: &str| {
        let number = word.strip_prefix(['V', 'F']).filter(|number| number.len() <= 3);
        number.is_some_and(|number| number.parse::<u16>().is_ok())
    };
    // After `::` it is a variant, such as that of an IP address.
    line.contains(concat!("../", "shared")) || words(&line.replace("::", "_")).any(is_rule)
}

#[test]
fn imports_go_down_the_layers() {
    let faults = upward_imports(&sources());
    assert!(faults.is_empty(), "move what is shared down:\n{}", faults.join("\n"));
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let faults = |code: &str| {
        let root = "pub use error::Error;\npub use worker::{Event, Worker};";
        let files = [("src/lib.rs", root), ("src/wire/name.rs", code)];
        upward_imports(&files.map(|(path, text)| (path.into(), text.into())).into()).len()
    };
    assert_eq!(faults("use crate::proto::topic;"), 1);
    assert_eq!(faults("use crate::{\n    Error,\n    node::{self, Peer},\n    Worker,\n};"), 2);
    assert_eq!(faults("fn run(_: super::super::Event) {}"), 1);
    assert_eq!(faults("use crate::*;"), 1);
    assert_eq!(faults("/// See [`crate::Worker`].\nuse crate::Error;"), 0);
    assert_eq!(faults("#[cfg(test)]\nmod tests {\n    use crate::Worker;\n}"), 0);
}

#[test]
fn sources_and_docs_cite_no_notes_outside_the_repository() {
    let mut faults = Vec::new();
    for (path, text) in sources() {
        let cited = text.lines().zip(1..).filter(|(line, _)| cites_outside_notes(line));
        faults.extend(cited.map(|(line, number)| format!("{}:{number}: {line}", path.display())));
    }
    assert!(faults.is_empty(), "give the fact in place:\n{}", faults.join("\n"));
}

#[test]
fn a_rule_number_is_told_from_a_variant() {
    assert!(cites_outside_notes(concat!("// Signal the last one (V", "46).")));
    assert!(cites_outside_notes(concat!("F", "7: a lost marker")));
    assert!(!cites_outside_notes("IpAddr::V4(ip) => RoceV2"));
}
