use std::os::unix::ffi::OsStrExt;

use super::*;
use crate::{Builder, Worker};

fn overridden(builder: Builder, variables: &str) -> Result<Settings, Error> {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    let pairs = pairs.map(|(name, value)| (format!("{PREFIX}{name}"), value));
    builder.environment(pairs).settings.overridden()?.validated(1)
}

fn refusal(variables: &str) -> String {
    let error = overridden(Worker::builder(), variables).expect_err(variables);
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    error.to_string()
}

#[test]
fn every_variable_does_what_its_method_does() {
    let variables = "TRANSPORT=RDMA QP=ud POLL=event DEVICE=mlx5_1:2 GID_INDEX=3 DATA_PORT=7472
        NO_AUTH=yes INSPECT=1 PACKING=off NAME=billing ADVERTISE=[::1]:7 MAX_MESSAGE_LEN=2MiB
        SEND_BACKLOG=1kB STREAM_WINDOW=4k MAX_PEERS=5 MAX_CONNECTIONS=6 MAX_CONNECTIONS_PER_PEER=7
        MAX_CALLS=8 CALL_TIMEOUT=never CONNECT_TIMEOUT=1m PEER_TIMEOUT=2s STALL_TIMEOUT=3s
        IDLE_AFTER=4ms";
    assert_eq!(variables.split_whitespace().count(), SETTERS.len());
    let methods = Worker::builder().transport(Transport::Rdma).poll_mode(PollMode::Event);
    let methods = methods.device("mlx5_1").device_port(2).gid_index(3).data_port(7472).no_auth();
    let methods = methods.inspect(true).packing(false).name("billing").advertise("[::1]:7");
    let methods = methods.max_message_len(2 << 20).send_backlog(1000).stream_window(4096);
    let methods = methods.max_peers(5).max_connections(6).max_connections_per_peer(7).max_calls(8);
    let methods = methods.call_timeout(Duration::MAX).connect_timeout(Duration::from_secs(60));
    let methods =
        methods.peer_timeout(Duration::from_secs(2)).stall_timeout(Duration::from_secs(3));
    let expected = methods.idle_after(Duration::from_millis(4)).settings;
    let expected = Settings { qp: Some(QpKind::Ud), ..expected };

    let program = Worker::builder().transport(Transport::Tcp).name("other").max_calls(0);
    assert_eq!(format!("{:?}", overridden(program, variables).unwrap()), format!("{expected:?}"));
}

#[test]
fn the_manual_lists_every_variable() {
    let manual = include_str!("../../../docs/configuration.md");
    for name in SETTERS.iter().map(|&(name, _)| name).chain([KEY_FILE, LIBIBVERBS]) {
        assert!(manual.contains(&format!("`{PREFIX}{name}`")), "{name}");
    }
}

#[test]
fn a_bad_value_names_the_variable_and_what_it_accepts() {
    for (variable, accepted) in [
        ("TRANSPORT=udp", "auto, shm, rdma or tcp"),
        ("DEVICE=mlx5_0:0", "port from 1 to 255"),
        ("GID_INDEX=256", "0 to 255"),
        ("INSPECT=2", "on, true"),
        ("ADVERTISE=host", "HOST:PORT"),
        ("MAX_MESSAGE_LEN=4GiB", "1 to 4294967295 bytes"),
        ("STREAM_WINDOW=1.5M", "256KiB"),
        ("MAX_PEERS=0", "1 to 1048576"),
        ("PEER_TIMEOUT=5", "with its unit"),
        ("IDLE_AFTER=10us", "at least 1ms"),
    ] {
        let (name, value) = variable.split_once('=').unwrap();
        let message = refusal(variable);
        let start = format!("{PREFIX}{name} is \"{value}\"; it accepts ");
        assert!(message.starts_with(&start) && message.contains(accepted), "{message}");
    }
    for (name, _) in SETTERS.iter().filter(|(name, _)| *name != "DEVICE") {
        let message = refusal(&format!("{name}=\x1b[2J"));
        assert!(message.contains(name) && !message.contains('\x1b'), "{message}");
    }
    let builder = Worker::builder().environment([("VERBLINE_NAME", OsStr::from_bytes(b"\xff"))]);
    assert!(builder.settings.overridden().unwrap_err().to_string().ends_with("UTF-8"));
}

#[test]
fn a_likely_misspelling_is_refused_without_its_value() {
    for (written, meant) in [
        ("TRANPSORT", "TRANSPORT"),
        ("transport", "TRANSPORT"),
        ("KEYFILE", "KEY_FILE"),
        ("KEY", "KEY_FILE"),
        ("POLL_MODE", "POLL"),
        ("MAX_CONNECTION", "MAX_CONNECTIONS"),
        ("PEER_TIME_OUT", "PEER_TIMEOUT"),
        ("LIBVERBS", "LIBIBVERBS"),
    ] {
        let expected =
            format!("{PREFIX}{written} is not a setting; write {PREFIX}{meant}, or unset it");
        assert_eq!(refusal(&format!("{written}=secret")), expected);
    }
    let builder = Worker::builder().environment([("verbline_qp", "secret")]);
    assert!(!format!("{builder:?}").contains("secret"));
    assert!(builder.settings.overridden().unwrap_err().to_string().contains("write VERBLINE_QP"));
}

#[test]
fn empty_variables_and_those_of_others_change_nothing() {
    let variables =
        "TRANSPORT= MAX_CALLS= LIBIBVERBS=x SEED=1 SEEDS=1 SCALE=2 FUZZ=x SHIM_VERBOSE=1
        TEST_ROLE=x PORT=tcp://192.0.2.1:7471 PORT_7471_TCP=x SERVICE_HOST=x SERVICE_PORT=1 =x";
    let settings = overridden(Worker::builder(), variables).unwrap();
    assert_eq!(format!("{settings:?}"), format!("{:?}", Settings::default()));
}

#[test]
fn the_environment_adds_a_key_but_never_replaces_or_lifts_one() {
    let any_file = "/proc/sys/kernel/random/boot_id";
    let variable = format!("KEY_FILE={any_file}");
    let (same, other) = (SharedKey::from_file(any_file).unwrap(), SharedKey::new([7; 16]).unwrap());
    let key_of = |builder, variables| overridden(builder, variables).map(|set| set.key.unwrap());

    assert_eq!(key_of(Worker::builder().no_auth(), &variable).unwrap().secret(), same.secret());
    assert!(key_of(Worker::builder().key(same), &variable).is_ok());
    let keyed = Worker::builder().key(other);
    assert!(key_of(keyed.clone(), &variable).unwrap_err().to_string().contains("another key"));
    assert_eq!(key_of(keyed, "NO_AUTH=1").unwrap().secret(), [7; 16]);
    assert!(refusal("KEY_FILE=").starts_with("VERBLINE_KEY_FILE is empty"));
    assert!(refusal("KEY_FILE=/dev/null").starts_with("VERBLINE_KEY_FILE: the key file"));
}

#[test]
fn a_choice_of_hardware_gives_way_to_a_transport_without_rdma() {
    let on_a_card = || Worker::builder().device("mlx5_0").device_port(2);
    let on_tcp = Worker::builder().transport(Transport::Tcp);
    for (program, variables) in [(on_a_card(), "TRANSPORT=tcp"), (on_tcp, "DEVICE=mlx5_0")] {
        let settings = overridden(program, variables).unwrap();
        assert!(settings.transport == Some(Transport::Tcp) && !settings.names_rdma_hardware());
    }
    assert!(overridden(on_a_card().transport(Transport::Tcp), "POLL=busy").is_err());
    assert_eq!(overridden(on_a_card(), "DEVICE=mlx5_1").unwrap().verbs.port, None);
    assert!(!overridden(on_a_card(), "DEVICE=auto").unwrap().names_rdma_hardware());
}

#[test]
fn a_real_node_reads_the_variables_and_a_simulated_one_does_not() {
    let builder = Worker::builder().environment([("VERBLINE_POLL", "event")]);
    assert_eq!(builder.clone().build().unwrap().poll_mode(), PollMode::Event);
    let (_, workers) = crate::sim::Simulation::new(0).start_workers(builder, 1, &[]).unwrap();
    assert_eq!(workers[0].poll_mode(), PollMode::Adaptive);
}
