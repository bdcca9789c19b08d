//! Raw datagrams: one process answers, and another asks it, directly or through a group.
//!
//! ```text
//! datagrams answer shm 239.1.1.1     prints its address, then answers until stopped
//! datagrams ask ADDRESS              prints its own address, then the reply
//! datagrams ask shm/239.1.1.1
//! ```
//!
//! On `rdma`, the variable `GID_INDEX` chooses the GID. Anyone on the fabric can then send to it.

use std::error::Error;
use std::time::{Duration, Instant};

use verbline::{DatagramAddress, Event, Transport, Worker};

const ATTEMPTS: u32 = 20;
const PATIENCE: Duration = Duration::from_millis(500);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["answer", "shm", ref groups @ ..] => answer(Transport::Shm, groups),
        ["answer", "rdma", ref groups @ ..] => answer(Transport::Rdma, groups),
        ["ask", address] => ask(address.parse()?),
        _ => Err("usage: datagrams answer shm|rdma [GROUP]... | datagrams ask ADDRESS".into()),
    }
}

fn start(transport: Transport) -> Result<Worker, Box<dyn Error>> {
    let mut builder = Worker::builder().transport(transport).no_auth();
    if let Ok(index) = std::env::var("GID_INDEX") {
        builder = builder.gid_index(index.parse()?);
    }
    Ok(builder.build()?)
}

fn answer(transport: Transport, groups: &[&str]) -> Result<(), Box<dyn Error>> {
    let mut worker = start(transport)?;
    for group in groups {
        worker.join(transport, group.parse()?)?;
    }
    println!("{}", worker.bind_datagrams(transport)?);
    let mut failure = None;
    loop {
        worker.wait(None, |worker, event| match event {
            Event::Datagram { from, group, payload: b"who am I?", .. } => {
                let reply = match group {
                    Some(group) => format!("you are {from} in {group}"),
                    None => format!("you are {from}"),
                };
                if let Err(error) = worker.send_to(from, reply.as_bytes()) {
                    eprintln!("cannot answer {from}: {error}");
                }
            }
            Event::Unbound { error, .. } => failure = Some(error.clone()),
            _ => {}
        });
        if let Some(error) = failure {
            return Err(error.into());
        }
    }
}

fn ask(to: DatagramAddress) -> Result<(), Box<dyn Error>> {
    let mut worker = start(to.transport())?;
    println!("{}", worker.bind_datagrams(to.transport())?);
    if let Some(group) = to.ip().filter(|ip| ip.is_multicast()) {
        worker.join(to.transport(), group)?;
    }
    // Either datagram may be lost, so the question is repeated.
    for _ in 0..ATTEMPTS {
        worker.send_to(to, b"who am I?")?;
        let deadline = Instant::now() + PATIENCE;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let mut reply = None;
            worker.wait(Some(left), |_, event| {
                if let Event::Datagram { from, group: None, payload, .. } = event {
                    reply = Some(format!("{from} says {}", payload.escape_ascii()));
                }
            });
            if let Some(reply) = reply {
                println!("{reply}");
                return Ok(());
            }
        }
    }
    Err(format!("{to} does not answer").into())
}
