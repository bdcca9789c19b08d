//! What a connection costs one worker that has 1,000 of them, and one that has 10,000: the time to
//! set it up, and the resident memory that it keeps once it has carried a message and gone idle.
//!
//! They come from 100 workers, and are all dialled at once. On shared memory those workers are in a
//! second process. In the simulator each is a node, and the memory is that of both ends together,
//! with their simulated adapters.
//!
//! `scale CASE COUNT` measures one case, as JSON. With no arguments it runs each in a new process.

use std::error::Error;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde::{Deserialize, Serialize};
use verbline::sim::Simulation;
use verbline::{ConnectOptions, Event, PollMode, QpKind, Transport, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CASES: [&str; 4] = ["shm-ud", "sim-rc", "sim-ud", "sim-xrc"];
const COUNTS: [usize; 4] = [1_000, 2_000, 5_000, 10_000];
const DIALLERS: usize = 100;
/// Long enough for every connection to give back its spare credits and buffers.
const REST: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(120);

/// For each connection.
#[derive(Serialize, Deserialize)]
struct Cost {
    setup_ns: f64,
    resident_bytes: f64,
}

/// What has happened on one side.
#[derive(Default)]
struct Tally {
    connected: Vec<(usize, verbline::ConnectionId)>,
    messages: usize,
    failure: Option<String>,
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let cost = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => return print_table(),
        ["dial", address, count] => return dial_on_shm(address, count.parse()?),
        ["shm-ud", count] => on_shm(count.parse()?),
        ["sim-rc", count] => simulated(QpKind::Rc, count.parse()?),
        ["sim-ud", count] => simulated(QpKind::Ud, count.parse()?),
        ["sim-xrc", count] => simulated(QpKind::Xrc, count.parse()?),
        _ => Err(format!("give no arguments, or one of {CASES:?} and a count").into()),
    }?;
    println!("{}", serde_json::to_string(&cost)?);
    Ok(())
}

fn print_table() -> Result<()> {
    println!("case     connections     set-up       each     resident       each");
    for (case, count) in CASES.into_iter().flat_map(|case| COUNTS.map(|count| (case, count))) {
        let mut command = Command::new(env::current_exe()?);
        let output = command.args([case, &count.to_string()]).stderr(Stdio::inherit()).output()?;
        let cost: Cost = serde_json::from_slice(&output.stdout).map_err(|_| "a case failed")?;
        let (micros, kib) = (cost.setup_ns / 1e3, cost.resident_bytes / 1024.0);
        let (millis, mib) = (micros * count as f64 / 1e3, kib * count as f64 / 1024.0);
        println!("{case:8} {count:11} {millis:7.0} ms {micros:7.1} µs {mib:8.1} MiB {kib:6.1} KiB");
    }
    Ok(())
}

fn simulated(qp: QpKind, count: usize) -> Result<Cost> {
    let mut simulation = Simulation::new(0);
    let mut workers = Vec::new();
    for _ in 0..=DIALLERS {
        workers.extend(simulation.start_workers(Worker::builder(), 1, &[])?.1);
    }
    let address = workers[DIALLERS].listen("127.0.0.1:0")?;
    let (mut hub, mut diallers) = (Tally::default(), Tally::default());
    let mut step = |workers: &mut [Worker], hub: &mut Tally, diallers: &mut Tally| {
        simulation.step(workers, |index, worker, event| match index {
            DIALLERS => hub.echo(worker, event),
            _ => diallers.note(index, event),
        });
        hub.check().and(diallers.check()).map(|()| simulation.elapsed())
    };

    let (before, started) = (resident_bytes()?, Instant::now());
    dial(&mut workers[..DIALLERS], &address.to_string(), qp, count)?;
    while hub.connected.len().min(diallers.connected.len()) < count {
        step(&mut workers, &mut hub, &mut diallers)?;
    }
    let setup = started.elapsed();
    diallers.greet(&mut workers)?;
    while diallers.messages < count {
        step(&mut workers, &mut hub, &mut diallers)?;
    }
    let rested = step(&mut workers, &mut hub, &mut diallers)? + REST;
    while step(&mut workers, &mut hub, &mut diallers)? < rested {}
    Cost::of(count, setup, before)
}

fn on_shm(count: usize) -> Result<Cost> {
    let mut worker = Worker::builder().transport(Transport::Shm).build()?;
    let address = worker.listen("127.0.0.1:0")?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["dial", &address.to_string(), &count.to_string()]);
    // It says when its workers exist, dials when it is told to, and ends when its input does.
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    BufReader::new(child.stdout.take().ok_or("no pipe")?).read_line(&mut String::new())?;

    let mut hub = Tally::default();
    let (before, started) = (resident_bytes()?, Instant::now());
    writeln!(child.stdin.as_mut().ok_or("no pipe")?)?;
    let mut serve_until = |done: &dyn Fn(&Tally) -> bool| -> Result<()> {
        while !done(&hub) {
            worker.wait(Some(REST / 10), |worker, event| hub.echo(worker, event));
            hub.check()?;
            if started.elapsed() > PATIENCE {
                return Err(format!("only {} connections came", hub.connected.len()).into());
            }
        }
        Ok(())
    };
    serve_until(&|hub| hub.connected.len() == count)?;
    let setup = started.elapsed();
    serve_until(&|hub| hub.messages == count)?;
    let rested = Instant::now() + REST;
    serve_until(&|_| Instant::now() > rested)?;
    let cost = Cost::of(count, setup, before);
    child.wait()?;
    cost
}

fn dial_on_shm(address: &str, count: usize) -> Result<()> {
    let builder = Worker::builder().transport(Transport::Shm).poll_mode(PollMode::Busy);
    let mut workers = builder.build_many(DIALLERS)?;
    println!("ready");
    std::io::stdin().read_line(&mut String::new())?;
    let input = thread::spawn(|| std::io::stdin().lines().count());

    dial(&mut workers, address, QpKind::Ud, count)?;
    let mut diallers = Tally::default();
    while !input.is_finished() {
        for (index, worker) in workers.iter_mut().enumerate() {
            worker.poll(|_, event| diallers.note(index, event));
        }
        diallers.check()?;
        if diallers.connected.len() == count {
            diallers.greet(&mut workers)?;
        }
        // Both control threads need a core too.
        thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

fn dial(workers: &mut [Worker], address: &str, qp: QpKind, count: usize) -> Result<()> {
    for number in 0..count {
        workers[number % workers.len()].connect_with(address, ConnectOptions::new().qp(qp))?;
    }
    Ok(())
}

impl Tally {
    fn note(&mut self, worker: usize, event: Event<'_>) {
        match event {
            Event::Connected { connection, .. } => self.connected.push((worker, connection)),
            Event::Message { .. } => self.messages += 1,
            Event::Closed { error, .. } => {
                self.failure.get_or_insert(format!("a connection ended: {error:?}"));
            }
            _ => {}
        }
    }

    fn echo(&mut self, worker: &mut Worker, event: Event<'_>) {
        if let Event::Message { connection, payload, .. } = event
            && let Err(error) = worker.send(connection, payload)
        {
            self.failure.get_or_insert(format!("cannot answer: {error}"));
        }
        self.note(0, event);
    }

    /// Sends one message on each connection, and forgets them.
    fn greet(&mut self, workers: &mut [Worker]) -> Result<()> {
        let mut connections = self.connected.drain(..);
        Ok(connections.try_for_each(|(index, each)| workers[index].send(each, &[0; 32]))?)
    }

    fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), |why| Err(why.into()))
    }
}

impl Cost {
    fn of(count: usize, setup: Duration, resident_before: f64) -> Result<Self> {
        let resident_bytes = (resident_bytes()? - resident_before) / count as f64;
        Ok(Self { setup_ns: setup.as_nanos() as f64 / count as f64, resident_bytes })
    }
}

/// Counted page by page, shared ones too. The figure in `status` is an estimate.
fn resident_bytes() -> Result<f64> {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = rollup.lines().find_map(|line| line.strip_prefix("Rss:")).ok_or("no Rss")?;
    Ok(1024.0 * line.trim_end_matches("kB").trim().parse::<f64>()?)
}
