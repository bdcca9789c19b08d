//! Verbline's async calls beside tarpc's: two pinned processes, one tokio thread each, 32 bytes.
//!
//! Short runs of each contender alternate, and each is compared with tarpc's of the same round, so
//! that a machine whose speed drifts still gives fair ratios.

mod contenders;

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use core_affinity::CoreId;
use tokio::task::{JoinSet, spawn_blocking};

use self::contenders::{Client, Contender, SIZE};

type Failure = Box<dyn std::error::Error + Send + Sync>;

const USAGE: &str = "usage: versus [--rounds 9] [--millis 200] [--cores A,B] [--json]";
const WINDOWS: [usize; 2] = [1, 64];
/// With many in flight, timing every call would cost a good part of what is measured.
const TIMED_UNDER_LOAD: u64 = 16;

#[derive(Clone, Copy)]
struct Sample {
    round_trip_ns: f64,
    calls_per_sec: f64,
}

/// The least, the median and the greatest.
fn spread(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|place| values[place])
}

/// Has `window` tasks make one call after another for about `length`.
async fn measure(client: &Client, window: usize, length: Duration) -> Result<Sample, Failure> {
    let stride = if window == 1 { 1 } else { TIMED_UNDER_LOAD };
    let (start, mut callers) = (Instant::now(), JoinSet::new());
    for caller in 0..window {
        let client = client.clone();
        callers.spawn(async move {
            let mut round_trips = Vec::new();
            loop {
                let (payload, sent) = ([(caller + round_trips.len()) as u8; SIZE], Instant::now());
                client.echo(payload).await?;
                let answered = Instant::now();
                round_trips.push((answered - sent).as_nanos() as f64);
                for _ in 1..stride {
                    client.echo(payload).await?;
                }
                if answered - start >= length {
                    return Ok::<_, Failure>(round_trips);
                }
            }
        });
    }
    let (finished, elapsed) = (callers.join_all().await, start.elapsed());
    let round_trips = finished.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
    let calls_per_sec = (round_trips.len() as u64 * stride) as f64 / elapsed.as_secs_f64();
    Ok(Sample { round_trip_ns: spread(round_trips)[1], calls_per_sec })
}

async fn best(contender: &Contender, window: usize, length: Duration) -> Result<Sample, Failure> {
    let mut best = Sample { round_trip_ns: f64::INFINITY, calls_per_sec: 0.0 };
    for client in &contender.variants {
        measure(client, window, length / 10).await?;
        let sample = measure(client, window, length).await?;
        best.round_trip_ns = best.round_trip_ns.min(sample.round_trip_ns);
        best.calls_per_sec = best.calls_per_sec.max(sample.calls_per_sec);
    }
    Ok(best)
}

/// Each round has a sample for each contender.
fn report(contenders: &[Contender], window: usize, rounds: &[Vec<Sample>], json: bool) {
    let (title, figure): (_, fn(&Sample) -> f64) = match window {
        1 => ("round trip, p50 in us", |sample| sample.round_trip_ns / 1e3),
        _ => ("thousand calls a second", |sample| sample.calls_per_sec / 1e3),
    };
    if !json {
        println!("{window} in flight: {title}; ratio to the first (least-greatest)");
    }
    for (place, Contender { rpc, transport, .. }) in contenders.iter().enumerate() {
        let median = |of: fn(&Sample) -> f64| spread(rounds.iter().map(|it| of(&it[place])))[1];
        if json {
            let row = serde_json::json!({
                "rpc": rpc,
                "transport": transport,
                "size": SIZE,
                "window": window,
                "timing": "round-trip",
                "p50_ns": median(|sample| sample.round_trip_ns),
                "messages_per_sec": median(|sample| sample.calls_per_sec),
            });
            println!("{row}");
        } else {
            let [least, ratio, greatest] =
                spread(rounds.iter().map(|round| figure(&round[place]) / figure(&round[0])));
            let (name, value) = (format!("{rpc} on {transport}"), median(figure));
            println!("  {name:<22}{value:>8.1}{ratio:>8.2}x ({least:.2}-{greatest:.2})");
        }
    }
}

fn pin(id: usize) -> Result<(), Failure> {
    let pinned = id < 1024 && core_affinity::set_for_current(CoreId { id });
    if pinned { Ok(()) } else { Err(format!("cannot pin to core {id}").into()) }
}

fn parse_cores(text: &str) -> Result<[usize; 2], &'static str> {
    let cores = text.split_once(',').and_then(|(a, b)| Some([a.parse().ok()?, b.parse().ok()?]));
    cores.ok_or("give two cores, as in 0,1")
}

/// The second process. It ends with its input, and so with the first.
async fn serve(core: usize) -> Result<(), Failure> {
    pin(core)?;
    println!("{}", serde_json::to_string(&contenders::serve().await?)?);
    spawn_blocking(|| std::io::stdin().read_to_end(&mut Vec::new())).await??;
    Ok(())
}

async fn run(mut arguments: pico_args::Arguments) -> Result<(), Failure> {
    if let Some(core) = arguments.opt_value_from_str("--serve")? {
        return serve(core).await;
    }
    let rounds: u32 = arguments.opt_value_from_str("--rounds")?.unwrap_or(9);
    let length = Duration::from_millis(arguments.opt_value_from_str("--millis")?.unwrap_or(200));
    let allowed = core_affinity::get_core_ids().ok_or("cannot list the cores")?;
    let cores = arguments.opt_value_from_fn("--cores", parse_cores)?;
    let [ours, theirs] = cores.unwrap_or([0, 1].map(|nth| allowed[nth % allowed.len()].id));
    let json = arguments.contains("--json");
    if rounds == 0 || !arguments.finish().is_empty() {
        return Err(USAGE.into());
    }

    let mut server = Command::new(std::env::current_exe()?);
    server.args(["--serve", &theirs.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let (mut server, mut addresses) = (server.spawn()?, String::new());
    BufReader::new(server.stdout.take().expect("it is piped")).read_line(&mut addresses)?;
    pin(ours)?;
    let addresses: Vec<_> = serde_json::from_str(&addresses).unwrap_or_default();
    let contenders = contenders::connect(&addresses).await?;
    for window in WINDOWS {
        let mut samples = vec![Vec::new(); rounds as usize];
        for round in &mut samples {
            for contender in &contenders {
                round.push(best(contender, window, length).await?);
            }
        }
        report(&contenders, window, &samples, json);
    }
    spawn_blocking(move || server.wait()).await??;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = run(pico_args::Arguments::from_env()).await;
    outcome
        .inspect_err(|error| eprintln!("versus: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
