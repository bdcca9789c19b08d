//! For testing the links in a process that has no descriptor left.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::process::Command;

use parking_lot::{RwLock, RwLockReadGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

static STARTING_A_CHILD: RwLock<()> = RwLock::new(());

/// A child briefly holds a copy of every socket. While this is held, one that is dropped is closed.
pub(super) fn no_children() -> RwLockReadGuard<'static, ()> {
    STARTING_A_CHILD.read_recursive()
}

/// Runs the calling test again in a process of its own, and there calls `test`.
pub(super) fn alone(test: impl FnOnce()) {
    const MARK: &str = "VERBLINE_TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return test();
    }
    let _starting = STARTING_A_CHILD.write();
    let (mut command, thread) =
        (Command::new(std::env::current_exe().unwrap()), std::thread::current());
    let output = command.args(["--exact", thread.name().unwrap()]).env(MARK, "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
}

pub(super) fn with_free_descriptors<T>(count: usize, work: impl FnOnce() -> T) -> T {
    let usual = getrlimit(Resource::Nofile);
    let files: Vec<_> = (0..=count).map(|_| File::open("/dev/null").unwrap()).collect();
    let current = Some(files[count].as_raw_fd() as u64);
    drop(files);
    setrlimit(Resource::Nofile, Rlimit { current, ..usual }).unwrap();
    let outcome = work();
    setrlimit(Resource::Nofile, usual).unwrap();
    outcome
}

/// Serves a port as its device's thread would, only when it asks, while no accept can succeed.
/// Three turns must take some time, and a fourth must be asked for once there is room.
pub(super) fn starve_accepts(port: BorrowedFd<'_>, serve: impl Fn()) {
    let turn = || {
        let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
        let asked = poll(&mut [PollFd::new(&port, PollFlags::IN)], Some(&patience));
        assert_eq!(asked, Ok(1), "it gave up");
        serve();
    };
    let start = std::time::Instant::now();
    with_free_descriptors(0, || (0..3).for_each(|_| turn()));
    assert!(start.elapsed().as_millis() >= 100, "it spins");
    turn();
}
