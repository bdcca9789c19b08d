//! Talking to a later release.

use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::thread;

use verbline::{ConnectOptions, ErrorKind, Node, QpKind, SharedKey, Transport};

use crate::raw::{self, GOODBYE, Raw, WELCOME};
use crate::{log, next_outcome, worker};

/// The same greeting with versions up to 300, every feature bit and an offer of transport 99.
fn modernised(greeting: &[u8]) -> Vec<u8> {
    type Head = (u16, u16, u64, [u64; 4], bool, u64, u8);
    let (mut head, offers): (Head, _) = postcard::take_from_bytes(greeting).unwrap();
    (head.1, head.2, head.6) = (300, u64::MAX, head.6 + 1);
    let unknown = [&[99, 0, 1, 0][..], &[5; 16], &[0, 1]].concat();
    [&postcard::to_stdvec(&head).unwrap(), &unknown, offers].concat()
}

/// Makes each side look like a later release to the other, for one session.
fn relay_to(server: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let ends = [Raw::over(listener.accept().unwrap().0), Raw::dial(server)];
        let opposites = [1, 0].map(|end| ends[end].stream.try_clone().unwrap());
        for (mut from, mut to) in ends.into_iter().zip(opposites) {
            thread::spawn(move || {
                let greeting = from.receive().map(|greeting| modernised(&greeting));
                for message in greeting.into_iter().chain(std::iter::from_fn(|| from.receive())) {
                    let _ = to.write_all(&raw::framed(&[&message[..], b"new fields"].concat()));
                }
                to.shutdown(Shutdown::Both)
            });
        }
    });
    address
}

#[test]
fn a_later_release_with_more_versions_features_fields_and_transports_is_understood() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let [client, server] =
            [(); 2].map(|()| Node::builder().transport(transport).start().unwrap());
        server.serve("echo", |request| async move { Ok(request.into_body()) }).unwrap();
        let address = relay_to(server.listen("127.0.0.1:0").unwrap());
        for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
            let peer = client.peer_with(address, ConnectOptions::new().qp(qp));
            assert_eq!(peer.call("echo", "hi").wait().unwrap(), "hi");
        }
        assert!(client.shutdown(crate::PATIENCE).wait().is_empty());
    }
}

#[test]
fn the_proofs_of_the_key_cover_a_later_releases_whole_greeting() {
    let secret = [9; 32];
    let builder = Node::builder().key(SharedKey::new(secret).unwrap());
    let server = builder.listen("127.0.0.1:0").start().unwrap();
    let mut later = Raw::dial(server.local_addr().unwrap());
    let greeting = [&modernised(&raw::greeting(true))[..], b"new fields"].concat();
    later.send(&greeting);
    let key = raw::session_key(&secret, &greeting, &later.receive().unwrap());
    later.send(&raw::tagged(&key, 0, 1, &[raw::INTRODUCE, b"new fields"].concat()));
    let welcome = later.receive().unwrap();
    assert_eq!(welcome[0], WELCOME);
    assert_eq!(welcome, raw::tagged(&key, 1, 1, &welcome[..welcome.len() - 16]));
}

#[test]
fn no_common_version_is_named_on_both_sides_whatever_the_later_greeting_holds() {
    log::capture();
    let mut node = worker();
    let mut later = Raw::dial(node.listen("127.0.0.1:0").unwrap());
    later.send(&[7, 8, 0xff]);
    assert_eq!(later.receive().unwrap()[..2], [1, 1], "it learns our versions");
    assert_eq!(later.receive(), None);
    log::with("the peer speaks protocol versions 7 to 8 and this side 1 to 1; upgrade the older");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    node.connect(listener.local_addr().unwrap()).unwrap();
    let mut later = Raw::over(listener.accept().unwrap().0);
    later.send(&[2, 9, 0xff]);
    let error = next_outcome(&mut node, &mut []).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert!(error.to_string().contains("versions 2 to 9 and this side 1 to 1; upgrade"), "{error}");
}

#[test]
fn a_message_that_no_feature_allows_or_a_change_of_name_ends_the_session_with_the_reason() {
    let mut server = worker();
    let address = server.listen("127.0.0.1:0").unwrap();
    for (message, why) in [(&[99][..], "unreadable"), (&[9, 1, 1, b'x', 0], "changed its name")] {
        let mut peer = Raw::established(address);
        peer.send(message);
        let last = std::iter::from_fn(|| peer.receive()).last().unwrap();
        assert_eq!(last[..2], [GOODBYE, 0]);
        assert!(String::from_utf8_lossy(&last).contains(why), "{last:?}");
    }
}
