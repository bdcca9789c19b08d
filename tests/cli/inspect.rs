//! The command line's servers, seen from another process.

use rustix::process::{Pid, Signal, kill_process};
use verbline::{ErrorKind, inspect};

use crate::harness::{DEADLINE, command, eventually, listen, run, verbline};

fn is_listed(pid: u32) -> bool {
    inspect::processes().unwrap().iter().any(|process| process.pid == pid)
}

#[test]
fn a_running_servers_counters_come_as_prometheus_text_and_outlive_its_callers() {
    let (server, address) = listen(verbline("serve").env("VERBLINE_NAME", "server"));
    for _ in 0..2 {
        run(verbline(&format!("call {address} echo hi")).env("VERBLINE_NAME", r#"a"b\"#)).success();
    }
    let labels = r#"{node="server",worker="0",peer="a\"b\\"}"#;
    let expected = [("connections", 0), ("connects_total", 2), ("received_messages_total", 2)]
        .map(|(name, value)| format!("verbline_peer_{name}{labels} {value}"));
    eventually("both callers have been counted", || {
        let text = run(&mut verbline(&format!("res --pid {} --prometheus", server.id()))).success();
        expected.iter().all(|line| text.contains(line)).then_some(())
    });
}

#[test]
fn every_server_is_open_to_inspection_and_leaves_nothing_when_it_is_killed() {
    for mut server in
        [verbline("serve"), verbline("pub news --wait-for 1"), command("rate --poll event")]
    {
        let (server, address) = listen(&mut server);
        let pid = server.id();
        assert!(is_listed(pid));
        assert_eq!(inspect::snapshot(pid).unwrap().nodes[0].listening, [address]);
        let mut watch = inspect::watch(pid).unwrap();
        drop(server);
        assert_eq!(watch.next(Some(DEADLINE)).unwrap_err().kind(), ErrorKind::Closed);
        let sockets = std::fs::read("/proc/net/unix").unwrap();
        let name = format!("@verbline/inspect/{}/{pid}/", rustix::process::geteuid().as_raw());
        assert!(!is_listed(pid) && !String::from_utf8_lossy(&sockets).contains(&name));
    }
}

#[test]
fn a_stopped_server_is_listed_and_asking_it_times_out() {
    let (server, _) = listen(&mut verbline("serve"));
    kill_process(Pid::from_raw(server.id() as i32).unwrap(), Signal::STOP).unwrap();
    let error = eventually("it has stopped", || inspect::snapshot(server.id()).err());
    assert!(error.kind() == ErrorKind::TimedOut && is_listed(server.id()), "{error}");
}
