//! Two workers answer each other's 32-byte messages on the verbs device, for
//! `benches/instructions` to count what that takes. It prints how many messages were counted,
//! and how many posts they took.

use std::hint::black_box;
use std::thread;
use std::time::Duration;

use verbline::{Error, Event, Transport, Worker};

const WARM_UP: u32 = 50;
const COUNTED: u32 = 200;
/// Long enough for a message and its completion to arrive, so that no empty poll is counted.
const FLIGHT: Duration = Duration::from_millis(5);

fn main() -> Result<(), Error> {
    let worker =
        || Worker::builder().transport(Transport::Rdma).peer_timeout(Duration::MAX).build();
    let mut workers = [worker()?, worker()?];
    let address = workers[0].listen("127.0.0.1:0")?;
    let connection = workers[1].connect(address)?;
    workers[1].send(connection, &[1; 32]).expect("a new connection takes a message");

    converse(&mut workers, WARM_UP, answer);
    println!("{COUNTED} {}", converse(&mut workers, COUNTED, counted));
    Ok(())
}

/// Returns the number of posts.
fn converse(workers: &mut [Worker; 2], mut messages: u32, turn: fn(&mut Worker) -> u32) -> u64 {
    let posts = |workers: &[Worker; 2]| workers.iter().map(|each| each.stats().posts).sum::<u64>();
    let (before, mut side) = (posts(workers), 0);
    while messages > 0 {
        thread::sleep(FLIGHT);
        messages -= turn(&mut workers[side]);
        side = 1 - side;
    }
    posts(workers) - before
}

#[inline(never)]
fn counted(worker: &mut Worker) -> u32 {
    black_box(answer(worker))
}

#[inline(never)]
fn answer(worker: &mut Worker) -> u32 {
    let mut messages = 0;
    worker.poll(|worker, event| match event {
        Event::Message { connection, payload, .. } => {
            messages += 1;
            worker.send(connection, payload).expect("only one message is in flight");
        }
        Event::Closed { .. } => panic!("the connection was closed"),
        _ => {}
    });
    messages
}
