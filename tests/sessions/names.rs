//! Insisting on a peer's name.

use verbline::{ConnectOptions, ErrorKind, Node, Outcome, QpKind, Worker};

use crate::{next_outcome, worker};

fn named(name: &str) -> ConnectOptions {
    ConnectOptions::new().peer_name(name)
}

#[test]
fn a_node_with_another_name_or_none_sees_no_connection() {
    for (builder, found) in [
        (Worker::builder().name("audit"), "is named \"audit\""),
        (Worker::builder(), "has no name"),
    ] {
        let (mut client, mut server) = (worker(), builder.build().unwrap());
        let address = server.listen("127.0.0.1:0").unwrap();
        let connection = client.connect_with(address, named("billing")).unwrap();
        client.send(connection, b"for billing alone").unwrap();
        let error = next_outcome(&mut client, &mut []).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WrongPeer);
        assert!(error.to_string().contains(&format!("{found}, not \"billing\"")), "{error}");
        server.poll(|_, event| panic!("{event:?}"));
        assert_eq!(server.stats().connections, 0);
    }
}

#[test]
fn each_expectation_has_its_own_route_and_is_checked_again_at_every_dial() {
    let serve = |name, address: &str| {
        let server = Node::builder().name(name).start().unwrap();
        server.serve("who", move |_| async move { Ok(name) }).unwrap();
        (server.listen(address).unwrap().to_string(), server)
    };
    let (client, (address, first)) = (Node::builder().start().unwrap(), serve("a", "127.0.0.1:0"));
    let [a, b] = ["a", "b"].map(|name| client.peer_with(&address, named(name)));
    assert!(a != b && a != client.peer(&address) && a == client.peer_with(&address, named("a")));
    let check = |right: &verbline::Peer, name: &str, wrong: &verbline::Peer| {
        assert_eq!(right.call("who", "").wait().unwrap(), name);
        let error = wrong.call("who", "").wait().unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::WrongPeer, Outcome::NotSent));
    };
    check(&a, "a", &b);
    drop(first);
    crate::next_disconnection(&client);
    let _second = serve("b", &address);
    // A dial may still meet the end of the old session.
    let _ = b.connect().wait();
    check(&b, "b", &a);
}

#[test]
fn the_right_node_is_found_when_it_takes_the_address_from_one_that_lives_on() {
    let mut wrong = Worker::builder().name("wrong").build_many(2).unwrap();
    let (mut client, address) = (worker(), wrong[1].listen("127.0.0.1:0").unwrap());
    client.connect_with(address, named("right")).unwrap();
    assert_eq!(next_outcome(&mut client, &mut []).unwrap_err().kind(), ErrorKind::WrongPeer);
    wrong.pop();
    let mut right = Worker::builder().name("right").build().unwrap();
    client.connect_with(right.listen(address).unwrap(), named("right")).unwrap();
    next_outcome(&mut client, &mut [&mut right]).unwrap();
}

#[test]
fn insisting_on_a_name_keeps_the_kind_of_qp_that_the_node_dials_with() {
    let server = Node::builder().name("ledger").start().unwrap();
    let address = server.listen("127.0.0.1:0").unwrap();
    for builder in
        [Node::builder().qp(QpKind::Ud), Node::builder().environment([("VERBLINE_QP", "ud")])]
    {
        let client = builder.start().unwrap();
        let options = named("ledger");
        for (options, qp) in [(options.clone(), QpKind::Ud), (options.qp(QpKind::Rc), QpKind::Rc)] {
            let peer = client.peer_with(address, options);
            peer.connect().wait().unwrap();
            assert_eq!(peer.info().unwrap().qp, qp);
        }
    }
}
