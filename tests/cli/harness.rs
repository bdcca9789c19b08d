//! Runs the binary with a deadline on everything, and never leaves it running.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, thread};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use serde_json::Value;

pub const DEADLINE: Duration = Duration::from_secs(180);

/// Every run pins itself to the same two cores, so tests take turns.
static CORES: ReentrantMutex<()> = ReentrantMutex::new(());

pub struct Process {
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
    _turn: ReentrantMutexGuard<'static, ()>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: Vec<String>,
    pub stderr: Vec<String>,
}

/// `verbline bench` with these space-separated arguments.
pub fn command(arguments: &str) -> Command {
    verbline(&format!("bench {arguments}"))
}

pub fn verbline(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbline"));
    command.args(arguments.split_whitespace());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn bench(arguments: &str) -> Outcome {
    run(&mut command(arguments))
}

pub fn run(command: &mut Command) -> Outcome {
    Process::start(command).finish()
}

/// Starts a listener on a free loopback port, and returns its address.
pub fn listen(command: &mut Command) -> (Process, String) {
    let listener = Process::start(command.args(["--listen", "127.0.0.1:0"]));
    let address = announced_address(&listener.stderr);
    (listener, address)
}

pub fn announced_address(stderr: &Receiver<String>) -> String {
    let line = stderr.recv_timeout(DEADLINE).expect("the listener says nothing");
    line.strip_prefix("listening on ").unwrap_or_else(|| panic!("{line}")).into()
}

/// Other tests wait while this is held.
pub fn take_turn() -> ReentrantMutexGuard<'static, ()> {
    CORES.lock()
}

pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// An empty directory for one test's files.
pub fn scratch(test: &str) -> PathBuf {
    let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("cli").join(test);
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    directory
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let _turn = take_turn();
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (lines(child.stdout.take()), lines(child.stderr.take()));
        Self { child, stdout, stderr, _turn }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn await_a_result(&self) {
        let result = self.stdout.recv_timeout(DEADLINE);
        assert!(result.is_ok(), "no result: {:?}", self.stderr.recv_timeout(DEADLINE));
    }

    pub fn finish(mut self) -> Outcome {
        let status = eventually("the command exits", || self.child.try_wait().unwrap()).code();
        let rest = |lines: &Receiver<String>| {
            std::iter::from_fn(|| lines.recv_timeout(DEADLINE).ok()).collect()
        };
        Outcome { status, stdout: rest(&self.stdout), stderr: rest(&self.stderr) }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn lines(pipe: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    if let Some(pipe) = pipe {
        let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    }
    receiver
}

impl Outcome {
    /// The output of a run that succeeded without a word on stderr.
    #[track_caller]
    pub fn success(self) -> Vec<String> {
        assert!(self.status == Some(0) && self.stderr.is_empty(), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn rows(self) -> Vec<Value> {
        self.success().iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn row(self) -> Value {
        let [row] = self.rows().try_into().expect("there should be one result");
        row
    }

    /// Checks the status, and that stderr is one line with all these words in it.
    #[track_caller]
    pub fn fails(&self, status: i32, words: &[&str]) -> &str {
        assert!(self.status == Some(status) && self.stderr.len() == 1, "{self:#?}");
        let line = &self.stderr[0];
        assert!(line.starts_with("verbline: "), "{line}");
        assert!(words.iter().all(|word| line.contains(word)), "{line:?} lacks one of {words:?}");
        line
    }
}
