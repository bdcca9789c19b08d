//! Whatever a node is doing when its peer dies or falls silent, every waiter is told, and there is
//! one event. The settings are the defaults.

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Barrier;
use std::time::Duration;

use verbline::{Error, ErrorKind, Node, NodeEvent, Outcome, Peer, Update};

use crate::probes::{Stuck, all, failure, numbered};
use crate::proxy::Proxy;
use crate::world::{PATIENCE, World};
use crate::{on_every_path, peer, side_by_side};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Killed,
    Stopped,
    SilentProxy,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Idle,
    OnlyReceiving,
    BlockedOnCredit,
    MidCall,
    SendingSteadily,
}

const STATES: [State; 5] = [
    State::Idle,
    State::OnlyReceiving,
    State::BlockedOnCredit,
    State::MidCall,
    State::SendingSteadily,
];

type Waiter<'a> = Pin<Box<dyn Future<Output = Error> + 'a>>;

fn waiter<'a, T: Debug>(future: impl Future<Output = Result<T, Error>> + 'a) -> Waiter<'a> {
    Box::pin(async { future.await.unwrap_err() })
}

/// Gets into `state`, and returns all that then waits for the peer.
async fn enter(state: State, peer: &Peer) -> Result<Vec<Waiter<'_>>, Error> {
    let megabyte = || numbered(0, 1 << 20);
    Ok(match state {
        State::Idle => Vec::new(),
        State::OnlyReceiving => {
            let (stream, news) = (peer.open("stuck stream").await?, peer.subscribe("news").await?);
            let interrupted = async move {
                match news.recv().await? {
                    Update::Interrupted(error) => Err(error),
                    other => Ok(other),
                }
            };
            vec![waiter(async move { stream.recv().await }), waiter(interrupted)]
        }
        State::BlockedOnCredit => {
            let stream = peer.open("stuck stream").await?;
            let on_the_stream = async move {
                loop {
                    stream.send(megabyte()).await?;
                }
            };
            let one_way = async move {
                loop {
                    peer.send(megabyte()).await?;
                }
            };
            vec![waiter::<()>(on_the_stream), waiter::<()>(one_way)]
        }
        State::MidCall => {
            let calls = [numbered(0, 8), megabyte()].map(|body| peer.call("stuck", body).start());
            let stream = peer.open("stuck stream").await?;
            let unknown = calls.map(|call| {
                waiter(async {
                    call.await.inspect_err(|it| assert_eq!(it.outcome(), Outcome::Unknown))
                })
            });
            unknown.into_iter().chain([waiter(async move { stream.close().await })]).collect()
        }
        State::SendingSteadily => {
            let stream = peer.open("sink").await?;
            let steadily = async move {
                loop {
                    stream.send(numbered(0, 1000)).await?;
                    std::thread::sleep(Duration::from_millis(5));
                    futures_lite::future::yield_now().await;
                }
            };
            vec![waiter::<()>(steadily)]
        }
    })
}

fn meet_it(world: &World, state: State, address: &str, ready: &Barrier, told_of: ErrorKind) {
    let node = Node::builder().transport(world.transport()).qp(world.qp).start().unwrap();
    let peer = node.peer(address);
    let entered = world.wait(async {
        peer.connect().await?;
        let mut waiters = enter(state, &peer).await?;
        // Round trips, in which the senders use up their credit.
        for _ in 0..20 {
            for waiter in &mut waiters {
                futures_lite::future::poll_once(waiter).await.map_or(Ok(()), Err)?;
            }
            peer.call("echo", "").await?;
        }
        Ok::<_, Error>(waiters)
    });
    ready.wait();
    world.wait(all(entered.unwrap().into_iter().map(async |waiter| {
        let error = waiter.await;
        assert_eq!(error.kind(), told_of, "{error}");
    })));
    assert!(matches!(world.wait(node.event()), Ok(NodeEvent::Connected { .. })));
    let event = world.wait(node.event());
    let Ok(NodeEvent::Disconnected { error: Some(error), .. }) = event else { panic!("{event:?}") };
    assert_eq!(error.kind(), told_of, "{error}");
    assert!(told_of == ErrorKind::PeerLost || error.to_string().contains("5s"), "{error}");
    world.stop(&node);
    assert_eq!(failure(world.wait(node.event())).0, ErrorKind::Closed);
}

fn every_state_meets(fault: Fault, world: &World) {
    let (mut process, address) = peer::start(world);
    let proxy = Proxy::start(&address, |_| false);
    let (address, told_of) = match fault {
        Fault::Killed => (address, ErrorKind::PeerLost),
        Fault::Stopped => (address, ErrorKind::PeerSilent),
        Fault::SilentProxy => (proxy.address.to_string(), ErrorKind::PeerSilent),
    };
    let (ready, device, qp) = (Barrier::new(STATES.len() + 1), world.device, world.qp);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            ready.wait();
            match fault {
                Fault::Killed => process.kill(),
                Fault::Stopped => process.stop(),
                Fault::SilentProxy => proxy.fall_silent(),
            }
        });
        side_by_side(STATES, |state| {
            meet_it(&World::new(device, qp), state, &address, &ready, told_of);
        });
    });
}

#[test]
fn every_waiter_is_told_of_a_killed_peer_and_there_is_one_event() {
    on_every_path(|world| every_state_meets(Fault::Killed, world));
}

#[test]
fn every_waiter_is_told_of_a_stopped_peer_or_a_silent_proxy_and_there_is_one_event() {
    side_by_side([Fault::Stopped, Fault::SilentProxy], |fault| {
        on_every_path(|world| every_state_meets(fault, world));
    });
}

#[test]
fn a_killed_peer_frees_the_publisher_and_the_handlers_that_waited_for_it() {
    on_every_path(|world| {
        let node = world.server(world.builder());
        let (held, topic) = (Stuck::serve(&node), node.publisher("news").unwrap());
        let ((mut process, _), address) = (peer::start(world), node.local_addr().unwrap());
        process.line.ask(format_args!("subscribe {address} news Wait"));
        process.line.say(format_args!("wait-on {address}"));
        world.until("both handlers run", || held.begun() == 2);
        world.until("the subscriber is waited for", || {
            let _ = topic.try_publish(numbered(0, 100_000));
            matches!(node.try_event(), Some(Ok(NodeEvent::Lagging { .. })))
        });
        process.kill();
        world.wait(crate::neighbours::publish(&topic, 20, 100_000));
        world.until("it is forgotten", || (topic.subscribers(), held.dropped()) == (0, 2));
    });
}

#[test]
fn a_shutdown_ends_at_its_limit_although_a_peer_is_stopped() {
    on_every_path(|world| {
        let node = world.server(world.builder());
        let stuck = Stuck::serve(&node);
        let ((mut process, address), own) = (peer::start(world), node.local_addr().unwrap());
        let _silent = std::net::TcpStream::connect(own).unwrap();
        process.line.ask(format_args!("subscribe {own} news Wait"));
        process.line.say(format_args!("wait-on {own}"));
        world.until("both handlers run", || stuck.begun() == 2);
        let peer = node.peer(address);
        let subscription = world.wait(peer.subscribe("news")).unwrap();
        process.stop();
        let call = peer.call("echo", "").start();
        (0..3).for_each(|_| peer.try_send("unread").unwrap());

        let (limit, start) = (Duration::from_secs(1), world.elapsed());
        let abandoned = world.wait(node.shutdown(limit)).to_string();
        assert_eq!(abandoned, "1 call, 1 request, 1 stream, 3 messages, 2 connections");
        // Every other timeout is longer.
        assert!((limit..PATIENCE / 4).contains(&(world.elapsed() - start)));
        assert_eq!(failure(world.wait(call)), (ErrorKind::Closed, Outcome::Unknown));
        assert_eq!(failure(world.wait(subscription.recv())).0, ErrorKind::Closed);
        assert_eq!(stuck.dropped(), 2);
    });
}
