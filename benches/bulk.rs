//! What a long transfer over shared memory costs: the round trip of 32-byte calls to the same peer
//! while it lasts, and the peak resident memory of both sides.
//!
//! Each figure comes from two new processes, pinned to the first two cores.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use verbline::{Bytes, ConnectionId, Event, PollMode, Transport, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["receive"] => receive(),
        ["send", address, source, mib] => send(address, source, mib.parse::<usize>()? * MIB),
        _ => {
            println!("A receiver's resident memory includes the pages of a `Buffer` that it has");
            println!("mapped, which are the sender's; its own are shown apart.");
            let cases = ["buffer", "heap"].map(|source| ["100", "1024"].map(|mib| (source, mib)));
            cases.into_iter().flatten().try_for_each(|(source, mib)| run(source, mib))
        }
    }
}

fn run(source: &str, mib: &str) -> Result<()> {
    println!("\n{mib} MiB from the {source}");
    let program = std::env::current_exe()?;
    let mut receiver = Command::new(&program).arg("receive").stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(receiver.stdout.take().ok_or("no pipe")?).lines();
    let address = lines.next().ok_or("the receiver did not start")??;
    let sent = Command::new(&program).args(["send", &address, source, mib]).status()?;
    lines.map_while(std::io::Result::ok).for_each(|line| println!("{line}"));
    if sent.success() & receiver.wait()?.success() { Ok(()) } else { Err("a side failed".into()) }
}

fn start(place: usize) -> Result<Worker> {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    let mut worker =
        Worker::builder().transport(Transport::Shm).poll_mode(PollMode::Busy).build()?;
    worker.pin(cores.get(place).ok_or("this needs two cores")?.id)?;
    Ok(worker)
}

/// A line of `/proc/self/status`, in MiB.
fn memory(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no such field")?;
    Ok(line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>()? / 1024.0)
}

fn receive() -> Result<()> {
    let mut worker = start(1)?;
    worker.serve("echo")?;
    println!("{}", worker.listen("127.0.0.1:0")?);
    let (mut own, mut closed) = (Ok(0.0), false);
    while !closed {
        let woken = worker.wait(Some(PATIENCE), |worker, event| match event {
            Event::Request { call, payload, .. } => _ = worker.reply(call, payload),
            Event::Message { .. } => own = memory("RssAnon:"),
            Event::Closed { .. } => closed = true,
            _ => {}
        });
        woken.then_some(()).ok_or("the sender has done nothing")?;
    }
    println!("  receiver: peak {:.1} MiB resident, {:.1} MiB its own", memory("VmHWM:")?, own?);
    Ok(())
}

fn send(address: &str, source: &str, len: usize) -> Result<()> {
    let mut worker = start(0)?;
    let message: Bytes = if source == "buffer" {
        let mut buffer = worker.buffer(len)?;
        buffer.fill(7);
        buffer.into()
    } else {
        vec![7; len].into()
    };
    let connection = worker.connect(address)?;
    (0..1000).try_for_each(|_| round_trip(&mut worker, connection).map(drop))?;

    let (began, mut times) = (Instant::now(), Vec::new());
    worker.send_bytes(connection, &message)?;
    while worker.unconfirmed(connection) != Some(0) {
        times.push(round_trip(&mut worker, connection)?);
    }
    let rate = len as f64 / MIB as f64 / began.elapsed().as_secs_f64();
    times.sort();
    let [p50, p99, max] = [50, 99, 100].map(|share| times[(times.len() - 1) * share / 100]);
    println!(
        "  {rate:.0} MiB/s beside {} calls: p50 {p50:?}, p99 {p99:?}, max {max:?}",
        times.len()
    );
    println!("  sender: peak {:.1} MiB resident", memory("VmHWM:")?);
    worker.close(connection);
    while worker.info(connection).is_some() {
        worker.poll(|_, _| ());
    }
    Ok(())
}

fn round_trip(worker: &mut Worker, connection: ConnectionId) -> Result<Duration> {
    let (began, mut outcome) = (Instant::now(), None);
    worker.call(connection, "echo", &[0; 32])?;
    loop {
        worker.poll(|_, event| {
            if let Event::Reply { result, .. } = event {
                outcome = Some(result.map(drop).map_err(verbline::Error::clone));
            }
        });
        if let Some(outcome) = outcome.take() {
            return Ok(outcome.map(|()| began.elapsed())?);
        }
    }
}
