//! This test binary again, playing a role.

use std::any::type_name_of_val;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::PATHS;
use crate::world::{Device, PATIENCE, World};

const ROLE: &str = "VERBLINE_TEST_ROLE";
const ENTRY: &str = "process::a_child_ends_with_the_thread_that_started_it";

type Role = fn(&World, &mut Line);

macro_rules! roles {
    ($($module:ident::$role:ident)*) => {
        [$((type_name_of_val(&crate::$module::$role), crate::$module::$role as Role)),*]
    };
}

fn play(order: &str) -> ! {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let roles = roles!(
        crossing::one_of_eight
        forks::forker
        forks::contended_forker
        forks::forker_with_a_guard
        forks::forker_with_a_runtime
        forks::parent_of_a_lasting_child
        kills::survivor
        peer::obedient
        scarcity::starveling
    );
    let (path, name) = order.split_once(' ').unwrap();
    let (device, qp) = PATHS[path.parse::<usize>().unwrap()];
    let (_, role) = roles.into_iter().find(|(each, _)| *each == name).expect("a listed role");
    let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
    let mut line = Line(BufReader::new(socket.into()));
    // This fails if the parent ended before the signal was asked for.
    line.say("started");
    role(&World::new(device, qp), &mut line);
    std::process::exit(0)
}

/// Lines of text between a process and its parent, apart from all that is under test.
pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn say(&mut self, what: impl Display) {
        self.0.get_mut().write_all(format!("{what}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        self.next().expect("the other process has ended")
    }

    /// `None` once every process at the other end has gone.
    #[track_caller]
    pub fn next(&mut self) -> Option<String> {
        (&mut self.0).lines().next().map(|line| line.expect("the other process says nothing"))
    }

    #[track_caller]
    pub fn ask(&mut self, what: impl Display) -> String {
        self.say(what);
        self.hear()
    }
}

/// Killed when it is dropped, and when the thread that started it ends.
pub struct Process {
    child: Child,
    pub line: Line,
}

impl Process {
    pub fn start(world: &World, role: impl Fn(&World, &mut Line)) -> Self {
        Self::start_as(Command::new(std::env::current_exe().unwrap()), world, role)
    }

    /// `command` must come to run this binary with the arguments that are added here.
    pub fn start_as(mut command: Command, world: &World, role: impl Fn(&World, &mut Line)) -> Self {
        let path = PATHS.iter().position(|&path| path == (world.device, world.qp)).unwrap();
        let (near, far) = UnixStream::pair().unwrap();
        near.set_read_timeout(Some(PATIENCE)).unwrap();
        command.args([ENTRY, "--exact", "--nocapture"]);
        command.env(ROLE, format!("{path} {}", type_name_of_val(&role)));
        let child = command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).spawn().unwrap();
        drop(command);
        let mut process = Self { child, line: Line(BufReader::new(near)) };
        assert_eq!(process.line.hear(), "started");
        process
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Returns once all of its threads stand still.
    pub fn stop(&self) {
        kill_process(self.id(), Signal::STOP).unwrap();
        waitid(WaitId::Pid(self.id()), WaitIdOptions::STOPPED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(self.id(), Signal::CONT).unwrap();
    }

    #[track_caller]
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.ends_by_a_kill();
    }

    #[track_caller]
    pub fn ends_by_a_kill(&mut self) {
        let status = self.child.wait().unwrap();
        assert_eq!(status.signal(), Some(Signal::KILL.as_raw()), "{status}");
    }

    /// Waits for its role to end. A failed assertion there has been printed.
    #[track_caller]
    pub fn succeeds(mut self) {
        let status = self.child.wait().unwrap();
        assert!(status.success(), "{status}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Every child enters here.
#[test]
fn a_child_ends_with_the_thread_that_started_it() {
    if let Ok(order) = std::env::var(ROLE) {
        play(&order);
    }
    let start = || {
        let (child, _) = crate::peer::start(&World::new(Device::Shm, verbline::QpKind::Rc));
        child.stop();
        child
    };
    std::thread::spawn(start).join().unwrap().ends_by_a_kill();
}
