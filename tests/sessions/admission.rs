//! Who may connect.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use verbline::{Error, ErrorKind, Node, SharedKey, Transport, Worker};

use crate::raw::{self, Raw};
use crate::{log, next_outcome, worker};

fn holding(secret: Option<u8>) -> Worker {
    let keys = secret.map(|byte| SharedKey::new([byte; 32]).unwrap());
    keys.into_iter().fold(Worker::builder(), |builder, key| builder.key(key)).build().unwrap()
}

fn connect(client: Option<u8>, server: Option<u8>) -> Result<(), Error> {
    let (mut client, mut server) = (holding(client), holding(server));
    client.connect(server.listen("127.0.0.1:0")?)?;
    next_outcome(&mut client, &mut [&mut server])
}

#[test]
fn only_a_peer_with_the_same_key_connects_and_the_others_are_told_why() {
    connect(Some(1), Some(1)).unwrap();
    for (client, server, why) in [
        (Some(1), Some(2), "the peer's key is not the same as ours"),
        (None, Some(2), "the listener requires a shared key and this side has none"),
        (Some(1), None, "this side requires a shared key and the listener has none"),
    ] {
        let error = connect(client, server).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unauthenticated);
        assert!(error.to_string().contains(why), "{error}");
    }
}

#[test]
fn listening_off_loopback_without_a_key_is_refused() {
    for address in ["0.0.0.0:0", "[::]:0"] {
        let error = worker().listen(address).unwrap_err();
        assert!(
            error.to_string().ends_with("set a shared key, or opt out with no-auth"),
            "{error}"
        );
    }
}

#[test]
fn strangers_are_shown_out_and_keep_no_real_peer_waiting() {
    let (mut client, mut server) = (worker(), worker());
    let address = server.listen("127.0.0.1:0").unwrap();
    let _silent: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    for opening in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"VERBLINE\xff\xff", b"VERBLINE\x01\x00\xff"] {
        let mut stranger = TcpStream::connect(address).unwrap();
        stranger.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stranger.write_all(opening).unwrap();
        let mut answer = Vec::new();
        stranger.read_to_end(&mut answer).unwrap();
        assert_eq!(answer, b"VERBLINE");
    }
    client.connect(address).unwrap();
    next_outcome(&mut client, &mut [&mut server]).unwrap();
}

#[test]
fn a_stranger_gets_nothing_to_test_guesses_at_the_key_against() {
    let mut server = holding(Some(1));
    let mut stranger = Raw::dial(server.listen("127.0.0.1:0").unwrap());
    stranger.send(&raw::greeting(true));
    let guess = raw::session_key(&[2; 32], &raw::greeting(true), &stranger.receive().unwrap());
    stranger.send(&raw::tagged(&guess, 0, 1, raw::INTRODUCE));
    assert_eq!([stranger.receive(), stranger.receive()], [Some(vec![0; 16]), None]);
}

#[test]
fn a_listener_that_cannot_prove_the_key_is_not_trusted() {
    let (mut client, impostor) = (holding(Some(1)), std::net::TcpListener::bind("127.0.0.1:0"));
    let impostor = impostor.unwrap();
    client.connect(impostor.local_addr().unwrap()).unwrap();
    let mut session = Raw::over(impostor.accept().unwrap().0);
    let guess = raw::session_key(&[2; 32], &session.receive().unwrap(), &raw::greeting(true));
    session.send(&raw::greeting(true));
    session.send(&raw::tagged(&guess, 1, 1, &[raw::WELCOME, 5, 0, 0, 0]));
    assert_eq!(next_outcome(&mut client, &mut []).unwrap_err().kind(), ErrorKind::Unauthenticated);
}

#[test]
fn no_log_error_or_debug_output_has_the_key() {
    log::capture();
    let secrets = ["correct horse battery staple", "incorrect zebra paper clip"];
    let builders = secrets.map(|secret| Node::builder().key(SharedKey::new(secret).unwrap()));
    let server = builders[0].clone().listen("127.0.0.1:0").start().unwrap();
    let mut shown = format!("{builders:?} {server:?} {:?}", SharedKey::new(&secrets[0][..15]));
    for builder in builders {
        let peer = builder.start().unwrap().peer(server.local_addr().unwrap());
        shown += &format!("{:?} {peer:?} {:?}", peer.connect().wait(), peer.info());
    }
    log::with("session established");
    shown += &log::with("the peer's key is not the same as ours");
    for start in secrets.map(|secret| &secret[..8]) {
        let hex: String = start.bytes().map(|byte| format!("{byte:02x}")).collect();
        let decimal = format!("{:?}", start.as_bytes());
        for form in [start, &hex, decimal.trim_matches(['[', ']'])] {
            assert!(!shown.contains(form), "{form} is in {shown}");
        }
    }
}

#[test]
fn the_hook_sees_only_proven_peers_and_its_refusal_or_panic_harms_no_other() {
    let keyed = |secret| Worker::builder().key(SharedKey::new([secret; 32]).unwrap());
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = Arc::clone(&seen);
    let server = keyed(1).admit(move |peer| {
        record.lock().push((peer.node, peer.address.ip().is_loopback()));
        match peer.name.as_deref().expect("a private detail") {
            "friend" => Ok(()),
            other => Err(format!("{other} is not\non the list")),
        }
    });
    let mut server = server.build().unwrap();
    let address = server.listen("127.0.0.1:0").unwrap();
    let mut connect = |client: &mut Worker| {
        client.connect(address).unwrap();
        next_outcome(client, &mut [&mut server])
    };
    let mut friend = keyed(1).name("friend").build().unwrap();
    connect(&mut friend).unwrap();
    let mut asked = vec![(friend.node_id(), true)];
    for (builder, why) in [
        (keyed(1).name("foe"), r"the peer refused: foe is not\non the list"),
        (keyed(1), "the peer refused: its admission hook panicked"),
    ] {
        let mut client = builder.build().unwrap();
        let error = connect(&mut client).unwrap_err();
        assert!(error.kind() == ErrorKind::Refused && error.to_string().ends_with(why), "{error}");
        asked.push((client.node_id(), true));
    }
    connect(&mut keyed(2).name("friend").build().unwrap()).unwrap_err();
    connect(&mut friend).unwrap();
    assert_eq!(*seen.lock(), asked);
}

#[test]
fn a_peer_that_was_dialled_cannot_connect_back_past_the_hook() {
    // Its dial is asked about, and so is its first use of the session that we dialled.
    for answers in [vec![Err("never".to_owned())], vec![Ok(()), Err("never".to_owned())]] {
        let answers = Mutex::new(answers.into_iter());
        let guarded = Worker::builder().admit(move |_| answers.lock().next().unwrap());
        let (mut guarded, mut other) = (guarded.build().unwrap(), worker());
        let ours = guarded.connect(other.listen("127.0.0.1:0").unwrap()).unwrap();
        next_outcome(&mut guarded, &mut [&mut other]).unwrap();
        other.connect(guarded.listen("127.0.0.1:0").unwrap()).unwrap();
        let error = next_outcome(&mut other, &mut [&mut guarded]).unwrap_err();
        assert!(error.to_string().ends_with("the peer refused: never"), "{error}");
        assert_eq!((guarded.stats().connections, guarded.unconfirmed(ours)), (1, Some(0)));
    }
}

#[test]
fn calls_go_on_while_the_hook_is_slow() {
    let ((entered, inside), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    let server = Node::builder().listen("127.0.0.1:0").admit(move |peer| {
        if peer.name.is_some() {
            entered.send(()).unwrap();
            let _ = released.lock().recv_timeout(crate::PATIENCE);
        }
        Ok(())
    });
    let server = server.start().unwrap();
    server.serve("echo", |request| async move { Ok(request.into_body()) }).unwrap();
    let address = server.local_addr().unwrap();
    let early = Node::builder().start().unwrap().peer(address);
    early.connect().wait().unwrap();
    let mut late = Worker::builder().name("late").build().unwrap();
    late.connect(address).unwrap();
    inside.recv_timeout(crate::PATIENCE).unwrap();
    assert_eq!(early.call("echo", "hi").wait().unwrap(), "hi");
    drop(release);
    next_outcome(&mut late, &mut []).unwrap();
}

#[test]
#[ignore = "needs root"]
fn another_user_connects_but_never_by_shared_memory() {
    let mut server = worker();
    let address = server.listen("127.0.0.1:0").unwrap();
    // Credentials belong to a thread, and to those that it starts.
    let visitor = std::thread::spawn(move || {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65_534)).unwrap();
        let mut client = Worker::builder().transport(Transport::Shm).build().unwrap();
        client.connect(address).unwrap();
        let error = next_outcome(&mut client, &mut []).unwrap_err();
        assert!(error.to_string().contains("run by another user"), "{error}");
        let mut client = worker();
        let connection = client.connect(address).unwrap();
        next_outcome(&mut client, &mut []).unwrap();
        client.info(connection).unwrap().transport
    });
    crate::eventually("the visitor is done", || {
        server.poll(|_, _| ());
        visitor.is_finished()
    });
    assert_ne!(visitor.join().unwrap(), Transport::Shm);
}
