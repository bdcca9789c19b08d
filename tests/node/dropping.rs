//! Every kind of future, dropped or forgotten at every stage.

use std::cell::RefCell;
use std::pin::Pin;

use verbline::{Bytes, ErrorKind, Node, Peer, Publisher, Stream, Subscription, Update};

use crate::probes::{Held, Stuck, number_of, numbered};
use crate::streams::both_ends;
use crate::world::{Bell, PATIENCE, World};

const MAX_CALLS: usize = 64;
/// The one-way messages', the stream's and the subscription's.
const LASTING_CHANNELS: usize = 3;
const LEN: usize = 20_000;
const STAGES: u64 = 4;

type Any<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

fn any<'a>(future: impl Future + 'a) -> Any<'a> {
    Box::pin(async { drop(future.await) })
}

/// Polls it `polls` times, with a round trip after each, and lets go of it.
fn abandon(world: &World, peer: &Peer, mut future: Any<'_>, polls: u64, forget: bool) {
    for poll in 0..polls {
        if poll > 0 {
            world.prove(peer);
        }
        if Bell::new().poll(&mut future).is_ready() {
            return;
        }
    }
    if forget {
        std::mem::forget(future);
    }
}

struct Scene {
    server: Node,
    client: Node,
    peer: Peer,
    stuck: Stuck,
    topic: Publisher,
    subscription: Subscription,
    ends: (Stream, Stream),
}

impl Scene {
    fn new(world: &World) -> Self {
        let server = world.server(world.narrow().max_calls(MAX_CALLS));
        let client = world.start(world.narrow());
        let peer = client.peer(server.local_addr().unwrap());
        let (stuck, topic) = (Stuck::serve(&server), server.publisher("news").unwrap());
        let subscription = world.wait(peer.subscribe("news")).unwrap();
        let ends = both_ends(world, &server, &peer, "stream");
        Self { server, client, peer, stuck, topic, subscription, ends }
    }

    /// Those that begin something. Returns the buffers that they were given.
    fn abandon_requests(&self, world: &World, forget: bool) -> Vec<Bytes> {
        let Self { client, peer, .. } = self;
        let (mut lent, mut markers) = (Vec::new(), Vec::new());
        for polls in 0..STAGES {
            let body = Bytes::from(vec![1; LEN]);
            let futures = [
                any(peer.call("echo", body.clone())),
                any(peer.call("stuck", body.clone())),
                any(peer.call_typed::<u8>("stuck", &1)),
                any(peer.open("stuck stream")),
                any(peer.subscribe("other")),
                any(peer.connect()),
                any(peer.flush()),
                any(client.event()),
                any(self.topic.wait_for_subscribers(9)),
            ];
            for future in futures {
                abandon(world, peer, future, polls, forget);
                markers.push(vec![0xa5; LEN]);
            }
            lent.push(body);
        }
        world.prove(peer);
        assert!(markers.iter().all(|marker| *marker == [0xa5; LEN]));
        lent
    }

    /// Whatever a sending future had accepted arrives once, and nothing else does.
    fn abandon_transfers(&self, world: &World, forget: bool) {
        let Self { server, peer, topic, subscription, ends: (near, far), .. } = self;
        for kind in ["message", "stream", "topic"] {
            let (accepted, arrived) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
            let send = async |number| {
                let message = numbered(number, LEN);
                match kind {
                    "message" => peer.send(message).await.unwrap(),
                    "stream" => near.send(message).await.unwrap(),
                    _ => drop(topic.publish(message).await.unwrap()),
                }
                accepted.borrow_mut().push(number);
            };
            let receive = async || {
                let message = match kind {
                    "message" => server.recv().await.unwrap().payload,
                    "stream" => far.recv().await.unwrap().unwrap(),
                    _ => match subscription.recv().await.unwrap() {
                        Update::Publication(message) => message.into_payload(),
                        other => panic!("{other:?}"),
                    },
                };
                assert!(message == numbered(number_of(&message), LEN));
                arrived.borrow_mut().push(number_of(&message));
            };
            // More than there is room for, so that some are let go of while they wait.
            for number in 0..4 * STAGES {
                if number < STAGES {
                    abandon(world, peer, any(receive()), number, forget);
                }
                abandon(world, peer, any(send(number)), number % STAGES, forget);
            }
            while arrived.borrow().len() < accepted.borrow().len() {
                abandon(world, peer, any(receive()), 1, forget);
                if arrived.borrow().len() < accepted.borrow().len() {
                    world.wait(receive());
                }
            }
            world.wait(send(99));
            world.wait(receive());
            assert_eq!(arrived, accepted, "{kind}");
        }
    }
}

pub fn dropped_futures_give_back_all_that_they_took(world: &World) {
    let scene = Scene::new(world);
    let lent = scene.abandon_requests(world, false);
    scene.abandon_transfers(world, false);
    let Scene { server, peer, stuck, ends: (near, _), .. } = &scene;
    let other = server.publisher("other").unwrap();
    world.until("every buffer is back", || lent.iter().all(Bytes::is_unique));
    world.until("no handler is left", || stuck.begun() == stuck.dropped());
    world.until("no subscriber is left", || other.subscribers() == 0);

    let held = Held::serve(server);
    let mut calls = Vec::new();
    world.until("the server takes as many calls as ever", || {
        calls.retain_mut(|call: &mut verbline::Call| call.try_wait().is_none());
        calls.resize_with(MAX_CALLS - LASTING_CHANNELS, || peer.call("hold", "").start());
        held.count() == calls.len()
    });
    assert_eq!(world.wait(peer.call("echo", "")).unwrap_err().kind(), ErrorKind::Overloaded);
    held.echo_all();
    calls.into_iter().for_each(|call| assert_eq!(world.wait(call).unwrap(), ""));

    abandon(world, peer, any(near.close()), 2, false);
    scene.ends.1.finish();
    world.wait(near.close()).unwrap();
    drop(scene.client.shutdown(PATIENCE));
    assert_eq!(world.wait(scene.client.shutdown(PATIENCE)).to_string(), "nothing");
}

pub fn forgotten_futures_corrupt_nothing_and_hold_up_no_shutdown(world: &World) {
    let scene = Scene::new(world);
    let lent = scene.abandon_requests(world, true);
    scene.abandon_transfers(world, true);
    assert!(lent.iter().all(|body| *body == [1; LEN][..]));
    assert_eq!(world.stop(&scene.client).calls, 2 * (STAGES as usize - 1));
    world.until("no handler is left", || scene.stuck.begun() == scene.stuck.dropped());
    world.stop(&scene.server);
}
