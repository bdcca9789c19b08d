//! rdma-core's own programs, unmodified and unprivileged, with the shim preloaded.

mod support;

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tempfile::TempDir;

const NOBODY: u32 = 65_534;
const DEADLINE: Duration = Duration::from_secs(60);

/// A program with the shim preloaded, killed if the test ends first.
struct Tool {
    child: Child,
    output: PathBuf,
    _directory: TempDir,
}

impl Tool {
    fn start(program: &str, arguments: &[&str]) -> Self {
        // Another user may be unable to read the build directory.
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        let (shim, output) = (directory.path().join("shim.so"), directory.path().join("output"));
        fs::copy(support::shim(), &shim).unwrap();
        fs::set_permissions(&shim, Permissions::from_mode(0o755)).unwrap();

        let log = File::create(&output).unwrap();
        let mut command = Command::new(program);
        command.args(arguments).env("LD_PRELOAD", shim).env("VERBLINE_SHIM_VERBOSE", "1");
        command.stdout(log.try_clone().unwrap()).stderr(log);
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        let child = command.spawn().unwrap_or_else(|error| {
            panic!("cannot run {program}: {error}; install ibverbs-utils");
        });
        Self { child, output, _directory: directory }
    }

    fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&mut Child) -> bool) {
        let start = Instant::now();
        while !holds(&mut self.child) {
            assert!(start.elapsed() < DEADLINE, "it did not {what}:\n{}", self.output());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Checks that it succeeds and that it says `expected`.
    fn finish(mut self, expected: &str) -> String {
        self.wait_until("exit", |child| child.try_wait().unwrap().is_some());
        let (status, output) = (self.child.wait().unwrap(), self.output());
        assert!(status.success() && output.contains(expected), "{status}:\n{output}");
        output
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Connecting to find out would use up one of the server's clients.
fn is_listening(port: u16) -> bool {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        columns[1].ends_with(&format!(":{port:04X}")) && columns[3] == "0A"
    })
}

/// Runs a server and its clients, polling and then sleeping on events, by LID and then by GID.
fn pingpong(program: &str, options: &[&str], clients: usize, expected: &str) {
    for mode in [&[][..], &["-e"], &["-g", "0"]] {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let port_text = port.to_string();
        let options = [options, mode, &["-p", &port_text]].concat();
        let mut server = Tool::start(program, &options);
        server.wait_until("listen", |child| {
            is_listening(port) || child.try_wait().unwrap().is_some()
        });
        let options = [&options[..], &["127.0.0.1"]].concat();
        let clients: Vec<_> = (0..clients).map(|_| Tool::start(program, &options)).collect();
        for tool in clients.into_iter().chain([server]) {
            let output = tool.finish(expected);
            assert!(!output.contains("invalid data") && !output.contains("Couldn't"), "{output}");
        }
    }
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn devinfo_describes_an_active_port_with_xrc() {
    let output = Tool::start("ibv_devinfo", &["-v"]).finish("verbline0");
    for expected in ["PORT_ACTIVE", "InfiniBand", "XRC", "GID[  0]"] {
        assert!(output.contains(expected), "no {expected} in:\n{output}");
    }
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn rc_pingpong_succeeds() {
    pingpong("ibv_rc_pingpong", &["--chk", "-s", "65536"], 1, "1000 iters");
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn srq_pingpong_succeeds() {
    pingpong("ibv_srq_pingpong", &["--chk"], 1, "1000 iters");
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn ud_pingpong_succeeds() {
    pingpong("ibv_ud_pingpong", &["--chk"], 1, "1000 iters");
}

/// The server alternates between its connections, so half of each client's messages arrive
/// through the other client's receive QP. That works only if the two share one XRC domain.
#[test]
#[ignore = "needs ibverbs-utils"]
fn xsrq_pingpong_succeeds_with_two_clients() {
    pingpong("ibv_xsrq_pingpong", &["-c", "2", "-n", "200"], 2, "success");
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The public verbs that a library exports.
fn exports(library: &Path) -> BTreeSet<String> {
    let listing = run(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(library));
    let symbols = listing.lines().filter_map(|line| line.rsplit(' ').next());
    let public = symbols.filter(|symbol| !symbol.contains("PRIVATE") && symbol.contains("ibv_"));
    public.filter_map(|symbol| symbol.split('@').next()).map(String::from).collect()
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn only_verbs_that_take_no_object_are_left_to_the_real_library() {
    const HARMLESS: [&str; 6] = ["_str", "rate", "_kern", "sysfs", "fork_range", "register_driver"];
    let libraries = run(Command::new("ldd").arg("/usr/bin/ibv_devinfo"));
    let real = libraries.split_whitespace().find(|word| word.contains("/libibverbs.so")).unwrap();
    let (real, ours) = (exports(Path::new(real)), exports(&support::shim()));
    assert!(real.contains("ibv_create_qp"));
    let is_harmless = |name: &&String| HARMLESS.iter().any(|part| name.contains(part));
    let uncovered: Vec<_> = real.difference(&ours).filter(|name| !is_harmless(name)).collect();
    assert!(uncovered.is_empty(), "{uncovered:?}");
}
