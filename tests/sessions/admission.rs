//! Who may connect.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use verbline::{Error, ErrorKind, SharedKey, Worker};

use crate::{next_outcome, worker};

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
