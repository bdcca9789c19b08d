//! Runs the messaging commands, whose input and output are bytes. Nothing reads a tool's stdout
//! until a test asks, so any of them can be given a slow reader.

use std::io::{Read, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use parking_lot::ReentrantMutexGuard;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{self, DEADLINE, Outcome, announced_address, eventually, take_turn, verbline};

pub const QP_KINDS: [&str; 3] = ["rc", "ud", "xrc"];

pub struct Tool {
    child: Child,
    stderr: Receiver<String>,
    _turn: ReentrantMutexGuard<'static, ()>,
}

impl Tool {
    pub fn start(arguments: &str) -> Self {
        Self::spawn(verbline(arguments).stdin(Stdio::piped()))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let _turn = take_turn();
        let mut child = command.spawn().unwrap();
        Self { stderr: harness::lines(child.stderr.take()), child, _turn }
    }

    /// Starts it on a free loopback port, and returns its address.
    pub fn listen(arguments: &str) -> (Self, String) {
        let tool = Self::start(&format!("{arguments} --listen 127.0.0.1:0"));
        let address = tool.address();
        (tool, address)
    }

    pub fn address(&self) -> String {
        announced_address(&self.stderr)
    }

    pub fn next_warning(&self) -> String {
        self.stderr.recv_timeout(DEADLINE).expect("it says nothing")
    }

    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Gives it all its input, as fast as it reads. The receiver hears when the pipe has it all.
    pub fn feed(&mut self, input: &[u8]) -> Receiver<()> {
        let (mut stdin, input, (done, fed)) = (self.stdin(), input.to_vec(), mpsc::channel());
        thread::spawn(move || stdin.write_all(&input).map(|()| done.send(())));
        fed
    }

    pub fn feed_endlessly(&mut self, line: &str) {
        let (mut stdin, lines) = (self.stdin(), line.repeat(1000));
        thread::spawn(move || while stdin.write_all(lines.as_bytes()).is_ok() {});
    }

    /// Reads just this much of its output.
    #[track_caller]
    pub fn expect(&mut self, expected: &str) {
        let (mut stdout, mut bytes) = (self.child.stdout.take().unwrap(), vec![0; expected.len()]);
        let read = in_background(move || stdout.read_exact(&mut bytes).map(|()| (stdout, bytes)));
        let (stdout, bytes) = read.recv_timeout(DEADLINE).unwrap().unwrap();
        assert_eq!(String::from_utf8_lossy(&bytes), expected);
        self.child.stdout = Some(stdout);
    }

    pub fn close_stdout(&mut self) {
        self.child.stdout = None;
    }

    /// Starts reading the rest of its output.
    pub fn drain(&mut self) -> Receiver<Vec<u8>> {
        let stdout = self.child.stdout.take();
        in_background(move || {
            let mut bytes = Vec::new();
            stdout.into_iter().for_each(|mut pipe| _ = pipe.read_to_end(&mut bytes).unwrap());
            bytes
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for it to end, without reading its output.
    pub fn exit(mut self) -> Outcome {
        let status = eventually("the command exits", || self.child.try_wait().unwrap()).code();
        let stderr = std::iter::from_fn(|| self.stderr.recv_timeout(DEADLINE).ok()).collect();
        Outcome { status, stdout: Vec::new(), stderr }
    }

    pub fn finish(mut self) -> (Outcome, Vec<u8>) {
        let output = self.drain();
        (self.exit(), output.recv_timeout(DEADLINE).unwrap())
    }

    /// The output of a run that succeeds without another word on stderr.
    #[track_caller]
    pub fn output(self) -> Vec<u8> {
        let (outcome, output) = self.finish();
        outcome.success();
        output
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()).ok());
    receiver
}
