//! Key files as editors and shells leave them.

use std::fs;

use crate::harness::{run, scratch, verbline};
use crate::tool::Tool;

const KEY: &str = "correct horse battery staple";

#[test]
fn a_key_file_means_the_same_however_it_was_saved() {
    let directory = scratch("saved-keys");
    fs::write(directory.join("key"), format!("{KEY}\n")).unwrap();
    let mut serve = verbline("serve --listen 127.0.0.1:0 --key-file key");
    let server = Tool::spawn(serve.current_dir(&directory));
    let call = format!("call {} echo hi --key-file copy", server.address());
    let call_with = |content: String| {
        fs::write(directory.join("copy"), content).unwrap();
        run(verbline(&call).current_dir(&directory))
    };
    for (start, end) in
        [("", ""), ("", "\n"), ("", "\r\n"), ("\u{feff}", ""), ("\u{feff}", "\r\n\r\n")]
    {
        assert_eq!(call_with(format!("{start}{KEY}{end}")).success(), ["hi"]);
    }
    let refused = call_with(format!("{KEY} \n"));
    assert!(!refused.fails(1, &["key is not the same"]).contains("horse"));
}

#[test]
fn an_empty_or_short_key_file_is_refused_by_name() {
    let directory = scratch("bad-keys");
    for (content, why) in [
        ("", "is empty"),
        ("\u{feff}\r\n", "is empty"),
        (&format!("\u{feff}{}\r\n", &KEY[..15]), "has only 15 bytes"),
    ] {
        fs::write(directory.join("poor.key"), content).unwrap();
        for command in ["serve --listen 127.0.0.1:0", "call 127.0.0.1:0 echo hi"] {
            let mut command = verbline(&format!("{command} --key-file poor.key"));
            let outcome = run(command.current_dir(&directory));
            assert!(!outcome.fails(1, &["\"poor.key\"", why, "; use 16"]).contains("horse"));
        }
    }
}
