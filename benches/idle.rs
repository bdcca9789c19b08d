//! How much of a core two connected, idle nodes use, control threads included.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use verbline::{Error, PollMode, Worker};

const WATCHED_FOR: Duration = Duration::from_secs(5);

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

fn wait_for(worker: &mut Worker, span: Duration) {
    let end = Instant::now() + span;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        worker.wait(Some(left), |_, _| ());
    }
}

fn main() -> Result<(), Error> {
    for mode in [PollMode::Adaptive, PollMode::Event] {
        let builder = Worker::builder().poll_mode(mode);
        let mut workers = [builder.clone().build()?, builder.build()?];
        let address = workers[1].listen("127.0.0.1:0")?;
        let connection = workers[0].connect(address)?;
        let before = cpu_time();
        std::thread::scope(|scope| {
            for worker in &mut workers {
                scope.spawn(|| wait_for(worker, WATCHED_FOR));
            }
        });
        let share = (cpu_time() - before).div_duration_f64(WATCHED_FOR);
        assert!(workers[0].info(connection).is_some(), "the connection was not up");
        println!("{mode:8} {:.3}% of a core", 100.0 * share);
    }
    Ok(())
}
