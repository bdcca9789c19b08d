//! Each way in which a host can be unfit for RDMA gives one line with the cause and the remedy.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, geteuid, setrlimit};
use verbline_transport::device::{CqSpec, DeviceError, EventContext, Purpose};
use verbline_transport::verbs::{self, Options};

const CQ: CqSpec = CqSpec { entries: 16, send_memory: 0, context: EventContext(0) };

#[track_caller]
fn assert_says(error: &DeviceError, parts: &[&str]) {
    let line = error.to_string();
    assert!(line.starts_with("cannot ") && line.contains("; ") && !line.contains('\n'), "{line}");
    assert!(parts.iter().all(|part| line.contains(part)), "{line:?} lacks one of {parts:?}");
}

fn refusal(options: Options) -> DeviceError {
    verbs::open(&options).unwrap_err()
}

const CHILD: &str = "VERBLINE_TEST_CHILD";

fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// Runs the calling test again in a child, for changes that would affect a whole process.
fn rerun_in_child(variables: &[(&str, &str)]) {
    let thread = std::thread::current();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--include-ignored", "--exact", thread.name().unwrap()])
        .env(CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

/// Root ignores both file modes and the locked-memory limit.
fn give_up_root() {
    const NOBODY: libc::uid_t = 65_534;
    if geteuid().is_root() {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
    }
}

/// Runs `command`, which changes the machine, and is therefore only for a guest of the lab.
fn change_guest(command: &str) {
    assert!(env::var_os("LAB_HOST").is_some(), "run this test through tests/lab/suite");
    assert!(Command::new("sh").args(["-ec", command]).status().unwrap().success(), "{command}");
}

#[test]
fn a_missing_library_is_named() {
    if !is_child() {
        return rerun_in_child(&[("VERBLINE_LIBIBVERBS", "libibverbs-absent.so")]);
    }
    let parts = ["load libibverbs-absent.so", "No such file", "unset VERBLINE_LIBIBVERBS"];
    assert_says(&refusal(Options::default()), &parts);
}

#[test]
fn a_library_that_is_not_libibverbs_is_refused_before_any_call() {
    if !is_child() {
        return rerun_in_child(&[("VERBLINE_LIBIBVERBS", "libc.so.6")]);
    }
    assert_says(&refusal(Options::default()), &["load libc.so.6", "undefined symbol: ibv_"]);
}

#[test]
fn a_provider_without_its_locks_is_refused() {
    if !is_child() {
        return rerun_in_child(&[("MLX5_SINGLE_THREADED", "1")]);
    }
    assert_says(&refusal(Options::default()), &["MLX5_SINGLE_THREADED=1", "unset it"]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_device_of_an_unknown_name_is_answered_with_the_known_ones() {
    let known = verbs::open(&Options::default()).unwrap().info().name.clone();
    let error = refusal(Options { device: Some("absent0".into()), ..Options::default() });
    assert_says(&error, &["absent0", "no such RDMA device", &known]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_port_that_does_not_exist_is_answered_with_those_that_do() {
    for port in [0, 200] {
        let error = refusal(Options { port: Some(port), ..Options::default() });
        assert_says(&error, &[&format!("use port {port} of"), "no such port; use port 1"]);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_gid_index_that_is_empty_is_answered_with_the_valid_ones() {
    let device = verbs::open(&Options::default()).unwrap();
    let local = device.local_port(None).unwrap();
    let valid = format!("{} ({}", local.gid_index, local.address.gid.to_ip());
    let device = Some(device.info().name.clone());
    let error = refusal(Options { device, port: None, gid_index: Some(250) });
    assert_says(&error, &["GID index 250 is empty", &valid]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_memory_beyond_the_locked_limit_is_refused_with_need_limit_and_remedy() {
    if !is_child() {
        return rerun_in_child(&[]);
    }
    let limit = |bytes| {
        setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: Some(bytes) }).unwrap()
    };
    limit(2 << 20);
    give_up_root();
    let (_cq, factory) = verbs::open(&Options::default()).unwrap().create_cq(&CQ).unwrap();
    let _fits = factory.allocate(1 << 20, Purpose::Receive).unwrap();

    let error = factory.allocate(1536 << 10, Purpose::Receive).unwrap_err();
    assert_says(&error, &["register 1536 KiB", "limit is 2 MiB", "in use", "`ulimit -l`"]);
    assert!(error.is_exhausted());

    limit(0);
    let error = factory.allocate(4096, Purpose::Send).unwrap_err();
    assert_says(&error, &["register 4 KiB", "limit is 0 B", "`ulimit -l`"]);
    assert!(error.is_exhausted());
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_device_node_without_permission_is_named_in_the_lab() {
    const NODE: &str = "/dev/infiniband/uverbs0";
    if !is_child() {
        change_guest(&format!("chmod 600 {NODE}"));
        let outcome = std::panic::catch_unwind(|| rerun_in_child(&[]));
        fs::set_permissions(NODE, Permissions::from_mode(0o666)).unwrap();
        return outcome.unwrap();
    }
    give_up_root();
    assert_says(&refusal(Options::default()), &["open rxe0", "no permission", NODE]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_port_that_is_down_is_passed_over_or_reported_in_the_lab() {
    change_guest("ip link add idle0 type dummy; rdma link add idle type rxe netdev idle0");
    let named = verbs::open(&Options { device: Some("idle".into()), ..Options::default() });
    let named = named.map(drop);
    let default = verbs::open(&Options::default()).map(|device| device.info().name.clone());
    change_guest("rdma link del idle; ip link del idle0");
    assert_says(&named.unwrap_err(), &["port 1 of idle", "the port is down"]);
    assert_eq!(default.unwrap(), "rxe0");
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_device_that_a_container_cannot_see_is_named_in_the_lab() {
    change_guest("mv /dev/infiniband /dev/hidden");
    let outcome = verbs::open(&Options::default());
    change_guest("mv /dev/hidden /dev/infiniband");
    assert_says(&outcome.unwrap_err(), &["the kernel has rxe0", "/dev/infiniband"]);
}
