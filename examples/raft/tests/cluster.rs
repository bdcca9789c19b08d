//! The store as three real processes.

use std::num::NonZeroU64;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, thread};

use example_raft::{Client, Cluster, MAX_PAIR_LEN, Result, Settings};
use parking_lot::Mutex;
use verbline::Transport;

const PROGRAM: &str = env!("CARGO_BIN_EXE_example-raft");

/// Clusters take turns, so that one's disk and CPU load does not time another out.
static TURN: Mutex<()> = Mutex::new(());

fn settings(transport: Transport) -> Settings {
    Settings {
        transport: Some(transport),
        heartbeat_ms: 50,
        election_ms: 600,
        snapshot_every: NonZeroU64::new(100).unwrap(),
        snapshot_rate: None,
    }
}

/// Each of the leader's two connections says what carries it.
fn assert_transport(cluster: &mut Cluster, transport: Transport) -> Result<()> {
    let leader = cluster.client().leader();
    let status = cluster.wait_for(leader, |status| status.transports.len() == 2)?;
    assert!(status.transports.values().all(|used| *used == transport.to_string()), "{status:?}");
    Ok(())
}

/// Calls `write` with 0, 1, 2 and so on from four threads, until it returns `false`.
fn from_four_threads(write: impl Fn(usize) -> Result<bool> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let writer = || {
        while write(next.fetch_add(1, Relaxed))? {}
        Ok(())
    };
    thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(writer)).into_iter().try_for_each(|it| it.join().unwrap())
    })
}

/// Ends the load even if the test panics.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn no_acknowledged_write_is_lost_with_the_leader(transport: Transport) -> Result<()> {
    let _turn = TURN.lock();
    let mut cluster = Cluster::start(PROGRAM, settings(transport))?;
    let client = Client::new(cluster.addresses(), &settings(transport))?;
    let (acknowledged, stopped) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    let value = |n: usize| format!("value {n};").repeat(n % 200 + 1);

    thread::scope(|scope| {
        let stop = Stop(&stopped);
        let load = scope.spawn(|| {
            from_four_threads(|n| {
                client.put(&n.to_string(), value(n))?;
                acknowledged.lock().push(n);
                Ok(!stopped.load(Relaxed))
            })
        });
        let more_writes = || {
            let wanted = acknowledged.lock().len() + 70;
            while acknowledged.lock().len() < wanted && !load.is_finished() {
                thread::sleep(Duration::from_millis(1));
            }
        };
        for restart_at_once in [false, true, false] {
            more_writes();
            let leader = client.leader();
            let term = client.status(leader)?.term;
            cluster.kill(leader);
            if !restart_at_once {
                more_writes();
                assert!(client.status(client.leader())?.term > term);
            }
            cluster.restart(leader)?;
            assert!(cluster.catch_up(leader)?.term >= term);
        }
        assert_transport(&mut cluster, transport)?;
        // With all three gone at once, only their files can bring the writes back.
        (0..3).for_each(|id| cluster.kill(id));
        (0..3).try_for_each(|id| cluster.restart(id))?;
        more_writes();
        drop(stop);
        load.join().unwrap()
    })?;

    let acknowledged = acknowledged.into_inner();
    for id in 0..3 {
        assert!(cluster.catch_up(id)?.purged.is_some(), "no snapshot had a part in this");
        for &n in &acknowledged {
            let found = client.peek(id, &n.to_string())?;
            assert_eq!(found, Some(value(n).into()), "write {n} on member {id}");
        }
    }
    assert_eq!(client.get("0")?, Some(value(0).into()));
    println!("{} acknowledged writes are on each member", acknowledged.len());
    Ok(())
}

#[test]
fn no_acknowledged_write_is_lost_with_the_leader_on_shm() -> Result<()> {
    no_acknowledged_write_is_lost_with_the_leader(Transport::Shm)
}

#[test]
fn no_acknowledged_write_is_lost_with_the_leader_on_tcp() -> Result<()> {
    no_acknowledged_write_is_lost_with_the_leader(Transport::Tcp)
}

#[test]
#[ignore = "needs an RDMA device"]
fn writes_are_committed_over_rdma() -> Result<()> {
    // The CPU may be emulated.
    let slow = Settings { heartbeat_ms: 500, election_ms: 20_000, ..settings(Transport::Rdma) };
    let mut cluster = Cluster::start(PROGRAM, slow)?;
    let value = |n: u8| vec![n; 1 << (4 * n)];
    (0..4).try_for_each(|n| cluster.client().put(&n.to_string(), value(n)))?;
    for id in 0..3 {
        cluster.catch_up(id)?;
        for n in 0..4 {
            assert_eq!(cluster.client().peek(id, &n.to_string())?, Some(value(n).into()));
        }
    }
    assert_transport(&mut cluster, Transport::Rdma)
}

/// Small by default, and read so slowly that its stream is backed up for longer than a follower
/// waits for its leader. With `RAFT_SNAPSHOT_MIB` it has that size, and goes as fast as it can.
fn a_snapshot_beside_heartbeats_causes_no_election(transport: Transport) -> Result<()> {
    const VALUE_LEN: usize = 64 << 10;
    let _turn = TURN.lock();
    let full_size = env::var("RAFT_SNAPSHOT_MIB").ok().map(|mib| mib.parse()).transpose()?;
    let len: usize = full_size.unwrap_or(16) << 20;
    let values = len / VALUE_LEN;
    let (election_ms, paced_ms) = if full_size.is_some() { (600, 0) } else { (2000, 3000) };
    let settings = Settings {
        election_ms,
        snapshot_every: NonZeroU64::try_from(values as u64 + 20)?,
        snapshot_rate: (len as u64 * 1000).checked_div(paced_ms).and_then(NonZeroU64::new),
        ..settings(transport)
    };
    let mut cluster = Cluster::start(PROGRAM, settings)?;

    // A member that has not yet learnt that it is a voter would never call an election.
    (0..3).try_for_each(|id| cluster.catch_up(id).map(drop))?;
    let absent = (cluster.client().leader() + 1) % 3;
    cluster.kill(absent);
    let value = |n: usize| n.to_le_bytes().repeat(VALUE_LEN / size_of::<usize>());
    // Those beyond `values` bring the snapshot on, and may be left out of it.
    from_four_threads(|n| {
        cluster.client().put(&n.to_string(), value(n)).map(|()| n < values + 20)
    })?;
    for id in (0..3).filter(|&id| id != absent) {
        cluster.wait_for(id, |status| status.purged.is_some())?;
    }

    let term = cluster.catch_up(cluster.client().leader())?.term;
    cluster.restart(absent)?;
    let transfer = cluster.wait_for(absent, |status| status.purged.is_some())?.received.unwrap();
    println!("on {transport}: {transfer:?}");
    for id in 0..3 {
        assert_eq!(cluster.catch_up(id)?.term, term, "member {id} saw an election");
    }
    assert!(transfer.bytes >= len as u64 * 9 / 10);
    assert!(full_size.is_some() || transfer.took > Duration::from_millis(election_ms.into()));
    assert_transport(&mut cluster, transport)?;
    for n in 0..values {
        assert!(cluster.client().peek(absent, &n.to_string())?.unwrap() == value(n), "value {n}");
    }
    Ok(())
}

#[test]
fn a_snapshot_beside_heartbeats_causes_no_election_on_shm() -> Result<()> {
    a_snapshot_beside_heartbeats_causes_no_election(Transport::Shm)
}

#[test]
fn a_snapshot_beside_heartbeats_causes_no_election_on_tcp() -> Result<()> {
    a_snapshot_beside_heartbeats_causes_no_election(Transport::Tcp)
}

#[test]
fn a_half_written_record_is_dropped_and_other_faults_are_named() -> Result<()> {
    let _turn = TURN.lock();
    let mut cluster = Cluster::start(PROGRAM, settings(Transport::Shm))?;
    let refused = cluster.client().put("long", vec![0; MAX_PAIR_LEN]).unwrap_err();
    assert!(refused.to_string().contains("131076 bytes of at most 131072"), "{refused}");
    cluster.client().put("kept", "yes")?;
    let term = cluster.catch_up(2)?.term;

    let (directory, log) = (cluster.directory(2), cluster.directory(2).join("log"));
    let failure = || -> Result<String> {
        let mut member = Command::new(PROGRAM);
        member.args(["member", "--until-stdin-closes", "0"]).arg(&directory).arg("127.0.0.1:0");
        let (input, _held) = std::io::pipe()?;
        Ok(String::from_utf8(member.stdin(input).output()?.stderr)?)
    };
    assert!(failure()?.contains("another member has it"));

    (0..3).for_each(|id| cluster.kill(id));
    let whole = fs::read(&log)?;
    // In the first record's length, and in its body.
    for at in [3, 12] {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x40;
        fs::write(&log, damaged)?;
        assert!(failure()?.contains("log is damaged at byte 0"));
    }

    fs::write(&log, [&whole[..], &whole[..13]].concat())?;
    cluster.restart(2)?;
    assert!(cluster.wait_for(2, |_| true)?.term >= term, "it has forgotten its vote");
    cluster.restart(1)?;
    cluster.client().put("later", "yes")?;
    cluster.restart(2)?;
    cluster.catch_up(2)?;
    for key in ["kept", "later"] {
        assert_eq!(cluster.client().peek(2, key)?, Some("yes".into()));
    }
    Ok(())
}

#[test]
fn the_demonstration_ends_with_every_key() -> Result<()> {
    let _turn = TURN.lock();
    let output = Command::new(PROGRAM).output()?;
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8(output.stdout)?.ends_with("has all 300 keys\n"));
    Ok(())
}
