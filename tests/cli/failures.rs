//! Bad usage exits with 2 and a failure with 1, each after one line with the cause and the remedy.

use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with};

use crate::harness::{Outcome, bench, command, run, verbline};

#[track_caller]
fn assert_cause_and_remedy(outcome: &Outcome, cause: &str, remedy: &str) {
    let line = outcome.fails(1, &[cause]);
    assert!(line.split_once("; ").is_some_and(|(_, rest)| rest.contains(remedy)), "{line}");
    assert!(outcome.stdout.is_empty(), "{outcome:?}");
}

#[test]
fn bad_usage_exits_with_2_and_names_the_mistake() {
    let cases = [
        ("speed", "latency, rate, bandwidth"),
        ("--json", "<TEST>"),
        ("rate --siez 8", "--size"),
        ("rate --size 3apples", "4KiB"),
        ("rate --size 8,1025MiB", "at most 1 GiB"),
        ("rate --count 0", "--count"),
        ("rate --window 0", "--window"),
        ("rate --rate 0", "--rate"),
        ("rate --cores 0,1,2", "one or two core numbers"),
        ("rate --cores 99999", "may not run on core 99999"),
        ("rate --transport udp", "auto, rdma, shm, tcp"),
        ("rate --qp uc", "rc, ud, xrc"),
        ("rate --device mlx5_0:0", "port from 1 to 255"),
        ("rate --gid-index 256", "--gid-index"),
        ("rate --connect localhost", "HOST:PORT"),
        ("rate --listen 127.0.0.1:0 --connect 127.0.0.1:0", "cannot be used with"),
        ("rate --no-auth --key-file key", "cannot be used with"),
        ("rate --hgrm out.hgrm", "bench latency"),
        ("rpc --window 4097", "at most 4096 calls"),
    ];
    for (arguments, words) in cases {
        let outcome = bench(arguments);
        outcome.fails(2, &[words]);
        assert!(outcome.stdout.is_empty(), "{outcome:?}");
    }
}

#[test]
fn bad_usage_of_the_messaging_commands_exits_with_2_and_names_the_mistake() {
    let cases = [
        ("serve", "--listen"),
        ("serve --listen 7471", "HOST:PORT"),
        ("call 127.0.0.1:0", "<METHOD>"),
        ("call ::1:0 echo hi", "[::1]:port"),
        ("call 127.0.0.1:0 echo hi --timeout 2", "500ms"),
        ("call 127.0.0.1:0 echo hi --timeout 0s", "above zero"),
        ("call 127.0.0.1:0 ec\x07ho hi", "not a valid method"),
        ("pub --listen 127.0.0.1:0 prices.*", "not a valid topic"),
        ("sub 127.0.0.1:0 a.>.b", "not a valid pattern"),
        ("sub 127.0.0.1:0 a --count 0", "--count"),
        ("sub 127.0.0.1:0 a --lag never", "drop-oldest"),
    ];
    for (arguments, words) in cases {
        let outcome = run(&mut verbline(arguments));
        outcome.fails(2, &[words]);
        assert!(outcome.stdout.is_empty(), "{outcome:?}");
    }
}

#[test]
fn the_help_of_each_messaging_command_has_an_example() {
    for name in ["serve", "call", "pub", "sub"] {
        let help = run(&mut verbline(&format!("{name} --help"))).success().join("\n");
        let (options, examples) = help.split_once("Example").expect(&help);
        assert!(options.contains("--qp") && examples.contains(&format!("verbline {name} ")));
    }
}

#[test]
fn help_is_not_a_failure() {
    assert!(bench("--help").success().iter().any(|line| line.contains("--verify")));
}

#[test]
fn a_missing_library_is_named_with_the_remedy() {
    let mut command = command("latency --transport rdma");
    let outcome = run(command.env("VERBLINE_LIBIBVERBS", "/no/such/libibverbs.so"));
    assert_cause_and_remedy(&outcome, "cannot load /no/such/", "unset VERBLINE_LIBIBVERBS");
}

#[test]
fn a_missing_library_does_not_stop_auto() {
    let mut command = command("rate --json --count 10");
    let outcome = run(command.env("VERBLINE_LIBIBVERBS", "/no/such/libibverbs.so"));
    assert_eq!(outcome.row()["transport"], "shm");
}

#[test]
fn a_missing_device_is_named_with_the_remedy() {
    let outcome = bench("latency --transport rdma --device absent0");
    // What is missing depends on the host: this device, any device, or rdma-core itself.
    let explanations = [
        ("no such RDMA device", "use "),
        ("this host has none", "rdma link add"),
        ("libibverbs lists none", "install its provider"),
        ("cannot load libibverbs.so.1", "install rdma-core"),
    ];
    let line = outcome.fails(1, &[]);
    let (cause, remedy) = explanations.iter().find(|(cause, _)| line.contains(cause)).expect(line);
    assert_cause_and_remedy(&outcome, cause, remedy);
}

#[test]
fn a_refused_connection_is_named_with_the_remedy() {
    // Bound but not listening, so that the port stays ours and refuses.
    let port =
        socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    bind(&port, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = SocketAddrV4::try_from(getsockname(&port).unwrap()).unwrap();
    for arguments in ["bench latency --connect ADDR", "call ADDR echo hi", "sub ADDR news"] {
        let outcome = run(&mut verbline(&arguments.replace("ADDR", &address.to_string())));
        outcome.fails(1, &[&address.to_string()]);
        assert_cause_and_remedy(&outcome, "refused", "listen");
    }
}

#[test]
fn a_missing_key_file_is_named() {
    bench("latency --key-file /no/such/key").fails(1, &["/no/such/key"]);
}
