//! A thread-per-core echo server on `Worker`, and a client like it, connected all-to-all over XRC.
//!
//! On RC each connection has a QP. On XRC a worker reaches all the workers of a peer node through
//! one, and only the line that connects is different.

use std::collections::HashMap;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use verbline::{ConnectOptions, ConnectionId, Event, QpKind, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const MESSAGES_PER_CONNECTION: u64 = 2000;
const IN_FLIGHT: u64 = 16;
const PATIENCE: Duration = Duration::from_secs(60);
const STOP_CHECK: Duration = Duration::from_millis(20);

fn main() -> Result<()> {
    // Under a cpuset, the cores that a process may use need not start at 0.
    let cores = core_affinity::get_core_ids().ok_or("cannot list this process's cores")?;
    let count = cores.len().clamp(2, 4);

    let mut servers = Worker::builder().build_many(count)?;
    let address = servers[0].listen("127.0.0.1:0")?;
    for server in &mut servers[1..] {
        server.listen(address)?; // a client that names no worker gets each in turn
    }
    let clients = Worker::builder().build_many(count)?;

    let stop = &AtomicBool::new(false);
    let echoed = thread::scope(|scope| {
        let servers: Vec<_> = (servers.into_iter().zip(cores.iter().cycle()))
            .map(|(worker, core)| scope.spawn(move || serve(worker, core.id, stop)))
            .collect();
        let clients: Vec<_> = (clients.into_iter())
            .map(|worker| scope.spawn(move || ask(worker, address, count)))
            .collect();
        let asked: Vec<_> = clients.into_iter().map(|client| client.join()).collect();
        stop.store(true, Ordering::Relaxed);
        let served = servers.into_iter().map(|server| server.join().expect("a server panicked"));
        let echoed = served.sum::<Result<u64>>()?;
        asked.into_iter().try_for_each(|asked| asked.expect("a client panicked")).map(|()| echoed)
    })?;

    let connections = count * count;
    assert_eq!(echoed, connections as u64 * MESSAGES_PER_CONNECTION);
    println!("every echo matched: {echoed} on {connections} connections");
    Ok(())
}

/// One core's share of the server. It takes no lock, and no message changes threads.
fn serve(mut worker: Worker, core: usize, stop: &AtomicBool) -> Result<u64> {
    worker.pin(core)?;
    let mut echoed = 0;
    while !stop.load(Ordering::Relaxed) {
        worker.wait(Some(STOP_CHECK), |worker, event| {
            if let Event::Message { connection, payload, .. } = event {
                match worker.send(connection, payload) {
                    Ok(()) => echoed += 1,
                    Err(_) => worker.abort(connection), // it sends faster than it reads
                }
            }
        });
    }
    println!("server worker {} on core {core}: echoed {echoed}", worker.index());
    Ok(echoed)
}

/// Sends numbers to each of the server's workers, and checks that they come back in order.
fn ask(mut worker: Worker, server: SocketAddr, server_workers: usize) -> Result<()> {
    let mut expected = HashMap::<ConnectionId, u64>::new();
    for index in 0..server_workers {
        let options = ConnectOptions::new().qp(QpKind::Xrc).worker(index);
        let connection = worker.connect_with(server, options)?;
        for number in 0..IN_FLIGHT {
            worker.send(connection, &number.to_le_bytes())?; // it need not be up yet
        }
        expected.insert(connection, 0);
    }

    let deadline = Instant::now() + PATIENCE;
    let (mut unfinished, mut failure) = (server_workers, None);
    while unfinished > 0 {
        let left = deadline.checked_duration_since(Instant::now()).ok_or("echoes are missing")?;
        worker.wait(Some(left), |worker, event| match event {
            Event::Message { connection, payload, .. } => {
                let number = expected.get_mut(&connection).expect("it was made above");
                assert_eq!(payload, number.to_le_bytes());
                let next = *number + IN_FLIGHT;
                if next < MESSAGES_PER_CONNECTION {
                    // So few in flight always fit, and a connection that has failed says so below.
                    worker.send(connection, &next.to_le_bytes()).ok();
                }
                *number += 1;
                unfinished -= usize::from(*number == MESSAGES_PER_CONNECTION);
            }
            Event::Closed { error: Some(error), .. } => failure = Some(error.clone()),
            _ => {}
        });
        if let Some(error) = failure {
            return Err(error.into());
        }
    }

    let (index, stats) = (worker.index(), worker.stats());
    println!("client worker {index}: {} connections share {} QP", stats.connections, stats.qps);
    assert_eq!(stats.qps, 1);
    Ok(())
}
