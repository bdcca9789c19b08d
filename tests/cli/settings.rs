//! `VERBLINE_*` variables, the flags that beat them, and shell completions.

use std::fs::{self, File};
use std::process::Command;

use crate::harness::{command, run, scratch, verbline};
use crate::tool::Tool;

const VARIABLES: [(&str, &str); 4] = [
    ("VERBLINE_TRANSPORT", "tcp"),
    ("VERBLINE_QP", "ud"),
    ("VERBLINE_POLL", "event"),
    ("VERBLINE_PACKING", "off"),
];

#[test]
fn variables_beat_defaults_and_flags_beat_variables() {
    for (flags, expected) in [
        ("", ["tcp", "ud", "event"]),
        ("--transport auto --qp rc --poll adaptive", ["shm", "rc", "adaptive"]),
    ] {
        let row = run(command(&format!("latency --json --count 10 {flags}")).envs(VARIABLES)).row();
        assert_eq!([&row["transport"], &row["qp"], &row["poll"]], expected, "{row}");
        assert_eq!(row["packing"], false);
    }
    // The device is looked for, rather than TCP being used in its place.
    let outcome = run(command("latency --count 10 --device absent0").envs(VARIABLES));
    assert!(!outcome.fails(1, &[]).contains("leave out one"), "{outcome:?}");
}

#[test]
fn a_bad_or_misspelt_variable_stops_a_command_and_is_named() {
    for (name, value, words) in [
        ("VERBLINE_PEER_TIMEOUT", "5", "such as 500ms"),
        ("VERBLINE_TRANSPROT", "tcp", "write VERBLINE_TRANSPORT"),
        ("VERBLINE_KEY_FILE", "/no/such/key", "/no/such/key"),
    ] {
        for arguments in ["serve --listen 127.0.0.1:0", "bench rate --count 1"] {
            run(verbline(arguments).env(name, value)).fails(1, &[name, words]);
        }
    }
}

#[test]
fn a_key_from_the_environment_guards_a_server() {
    let directory = scratch("key-variable");
    let (right, wrong) = (directory.join("right"), directory.join("wrong"));
    fs::write(&right, "correct horse battery staple").unwrap();
    fs::write(&wrong, "another horse battery staple").unwrap();
    let mut serve = verbline("serve --listen 127.0.0.1:0");
    let server = Tool::spawn(serve.env("VERBLINE_KEY_FILE", &right).env("VERBLINE_NO_AUTH", "1"));
    let arguments = format!("call {} echo hi", server.address());
    let call = || verbline(&arguments);

    run(&mut call()).fails(1, &["key"]);
    assert_eq!(run(call().env("VERBLINE_KEY_FILE", &right)).success(), ["hi"]);
    let flagged = run(call().env("VERBLINE_KEY_FILE", &wrong).arg("--key-file").arg(&right));
    assert_eq!(flagged.success(), ["hi"]);
}

#[test]
fn bash_completes_commands_options_and_values() {
    let script = run(&mut verbline("completions bash")).success().join("\n");
    let file = scratch("completions").join("verbline.bash");
    fs::write(&file, script).unwrap();
    let complete = r#"source "$0"; COMP_WORDS=(verbline "$@") COMP_CWORD=$#
        _verbline verbline "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [("be", "bench"), ("bench --hg", "--hgrm"), ("call --qp x", "xrc")] {
        let mut bash = Command::new("bash");
        let output =
            bash.args(["-c", complete]).arg(&file).args(typed.split(' ')).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), offered, "{output:?}");
    }
}

#[test]
fn each_shell_has_a_script_and_one_that_cannot_be_written_is_a_failure() {
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        let script = run(&mut verbline(&format!("completions {shell}"))).success();
        assert!(script.iter().any(|line| line.contains("gid-index")), "{shell}");
    }
    run(&mut verbline("completions csh")).fails(2, &["bash", "zsh"]);
    let full = File::options().write(true).open("/dev/full").unwrap();
    run(verbline("completions bash").stdout(full)).fails(1, &["cannot print the script"]);
}
