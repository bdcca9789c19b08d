//! A process that runs out of descriptors, address space or threads at each step in turn.

use std::process::Command;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use verbline::{Error, ErrorKind, Node, Peer};

use crate::census::{Census, status_kib};
use crate::process::{Line, Process};
use crate::traffic::{self, Traffic};
use crate::world::{World, own_address};
use crate::{on_every_path, peer};

/// Far more than all else that a node maps, so that address space can ration threads. Their own
/// limit does not bind root, and counts the user's other processes.
const HUGE_STACK: usize = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scarce {
    Descriptors,
    AddressSpace,
    Threads,
}

impl Scarce {
    /// Leaves a little more room at each `level`, and none at 0.
    fn during<T>(self, level: usize, run: impl FnOnce() -> T) -> T {
        let mapped = status_kib("VmSize") << 10;
        let (resource, limit) = match self {
            Self::Descriptors => (Resource::Nofile, free_descriptor(level)),
            Self::AddressSpace => (Resource::As, mapped + (level.pow(3) << 12)),
            Self::Threads => (Resource::As, mapped + level * HUGE_STACK + HUGE_STACK * 3 / 4),
        };
        let usual = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(limit as u64), ..usual }).unwrap();
        let outcome = run();
        setrlimit(resource, usual).unwrap();
        outcome
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Descriptors => "`ulimit -n`",
            Self::AddressSpace => "`ulimit -v`",
            Self::Threads => "`ulimit -u`",
        }
    }
}

/// The number below which exactly `room` descriptors are free.
fn free_descriptor(room: usize) -> usize {
    let open = |_| std::fs::File::open("/dev/null").unwrap();
    let files: Vec<_> = (0..=room).map(open).collect();
    std::os::fd::AsRawFd::as_raw_fd(&files[room]) as usize
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

struct Starveling<'a> {
    world: &'a World,
    scarce: Scarce,
    node: Node,
    far: Process,
    address: String,
    /// A connection from better times.
    existing: Peer,
}

/// An error's kind and text, as another process would report it.
fn told(error: Error) -> String {
    format!("{:?}: {error}", error.kind())
}

impl Starveling<'_> {
    /// Gives `attempt` more and more room until it succeeds, and returns how often it failed.
    fn sweep(
        &mut self,
        first_level: usize,
        kind: ErrorKind,
        attempt: fn(&mut Self) -> Result<(), String>,
    ) -> usize {
        let baseline = Census::take();
        for level in first_level..100 {
            self.world.until("all is released", || {
                let now = Census::take();
                now.threads <= baseline.threads
                    && now.descriptors <= baseline.descriptors
                    && now.shared_mappings <= baseline.shared_mappings
            });
            let outcome = self.scarce.during(level, || {
                let outcome = attempt(self);
                self.world.prove(&self.existing);
                outcome
            });
            let Err(failure) = outcome else { return level - first_level };
            let is_clear = failure.contains(self.scarce.remedy());
            assert!(is_clear && failure.starts_with(&format!("{kind:?}")), "{level}: {failure}");
        }
        panic!("there was never room enough");
    }

    fn call(&self, node: &Node, address: &str) -> Result<(), Error> {
        self.world.wait(node.peer(address).call("echo", vec![0; 2000])).map(drop)
    }

    fn build_listen_and_dial(&mut self) -> Result<(), String> {
        let fresh = self.world.builder().workers(2).listen(own_address()).start().map_err(told)?;
        let outcome = traffic::serve(&fresh).and_then(|()| self.call(&fresh, &self.address));
        self.world.stop(&fresh);
        outcome.map_err(told)
    }

    fn dial(&mut self) -> Result<(), String> {
        let address = self.far.line.ask("multiply");
        let outcome = self.call(&self.node, &address);
        self.far.line.ask("dwindle");
        outcome.map_err(told)
    }

    fn invite(&mut self) {
        self.far.line.say(format_args!("visit {}", self.node.local_addr().unwrap()));
    }

    fn accept(&mut self) -> Result<(), String> {
        self.invite();
        Some(self.far.line.hear()).filter(|outcome| outcome != "welcome").map_or(Ok(()), Err)
    }

    /// With no descriptor even to say no with, the visitor waits in the listener's queue.
    fn accept_once_there_is_room(&mut self) {
        let (wait, before) = (Duration::from_millis(500), cpu_time());
        self.scarce.during(0, || {
            self.invite();
            std::thread::sleep(wait);
            self.world.prove(&self.existing);
        });
        assert!(cpu_time() - before < wait / 2, "it spins");
        assert_eq!(self.far.line.hear(), "welcome");
    }
}

pub fn starveling(world: &World, line: &mut Line) {
    let all = [Scarce::Descriptors, Scarce::AddressSpace, Scarce::Threads];
    let order = line.hear();
    let scarce = all.into_iter().find(|each| format!("{each:?}") == order).unwrap();
    let ((far, address), node) = (peer::start(world), world.server(world.builder()));
    let existing = node.peer(&address);
    world.wait(existing.call("echo", vec![0; 2000])).unwrap();
    let mut it = Starveling { world, scarce, node, far, address, existing };

    let baseline = Census::take();
    let released = || {
        world.until("all is released", || {
            let now = Census::take();
            (now.threads, now.descriptors) == (baseline.threads, baseline.descriptors)
        })
    };
    assert!(it.sweep(0, ErrorKind::Exhausted, Starveling::build_listen_and_dial) >= 4);
    released();
    if scarce != Scarce::Threads {
        assert!(it.sweep(0, ErrorKind::Exhausted, Starveling::dial) >= 4);
        released();
        let first_level = usize::from(scarce == Scarce::Descriptors);
        assert!(it.sweep(first_level, ErrorKind::Refused, Starveling::accept) >= 4);
        released();
    }
    if scarce == Scarce::Descriptors {
        it.accept_once_there_is_room();
        // Long payloads and regions need none.
        let traffic = world.wait(Traffic::open(&it.node, &it.existing)).unwrap();
        released();
        scarce.during(0, || world.wait(traffic.step_each())).unwrap();
    }
}

fn starve(scarce: Scarce) {
    on_every_path(|world| {
        // Rust aborts if it cannot map a thread's signal stack, which it does without when these
        // are ignored, or cannot grow its heap, which is therefore taken in advance.
        let mut command = Command::new("sh");
        command.args(["-c", "trap '' SEGV BUS; exec \"$@\"", "sh"]);
        command.arg(std::env::current_exe().unwrap());
        let heap =
            "glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.top_pad=268435456";
        command.env("GLIBC_TUNABLES", heap);
        if scarce == Scarce::Threads {
            command.env("RUST_MIN_STACK", HUGE_STACK.to_string());
        }
        let mut process = Process::start_as(command, world, starveling);
        process.line.say(format_args!("{scarce:?}"));
        process.succeeds();
    });
}

#[test]
fn running_out_of_descriptors_is_reported_as_such_and_survived() {
    starve(Scarce::Descriptors);
}

#[test]
fn running_out_of_address_space_is_reported_as_such_and_survived() {
    starve(Scarce::AddressSpace);
}

#[test]
fn running_out_of_threads_is_reported_as_such_and_survived() {
    starve(Scarce::Threads);
}
