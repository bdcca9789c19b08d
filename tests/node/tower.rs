//! Methods as tower services, and services as handlers.

use std::future::{Ready, poll_fn, ready};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tower_service::Service;
use verbline::{Bytes, CallOptions, Error, ErrorKind as Kind, Method, Outcome, Request};

use crate::probes::{Held, failure, numbered};
use crate::world::{Bell, World};

fn readiness(method: &mut Method) -> impl Future<Output = Result<(), Error>> + Unpin {
    poll_fn(|context| method.poll_ready(context))
}

fn reserve(world: &World, method: &Method) -> Method {
    let mut clone = method.clone();
    world.wait(readiness(&mut clone)).unwrap();
    clone
}

pub fn a_method_is_ready_only_with_a_place_reserved_and_gives_it_back(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (held, hold) = (Held::serve(&server), peer.service("hold"));
    let mut reserved: Vec<_> = (0..1024).map(|_| reserve(world, &hold)).collect();
    assert!(peer.is_connected());
    // Asking again takes no second place.
    world.wait(readiness(&mut reserved[0])).unwrap();
    let mut line = [(); 4].map(|()| (peer.service("echo"), Bell::new()));
    for (method, bell) in &mut line {
        assert!(bell.poll(&mut readiness(method)).is_pending());
    }
    let unreserved = hold.clone().call(Bytes::new());
    assert_eq!(failure(world.wait(unreserved)), (Kind::Full, Outcome::NotSent));
    world.prove(&peer);

    let [(mut first, first_bell), quitter, (mut second, second_bell), (mut third, _)] = line;
    drop((quitter, reserved.pop()));
    assert!(first_bell.has_rung() && !second_bell.has_rung());
    let unpolled = reserved.pop().unwrap().call("kept".into());
    let dropped = reserved.pop().unwrap().call("dropped".into());
    world.until("both are held", || held.count() == 2);
    assert!(!second_bell.has_rung());
    drop(dropped);
    world.wait(readiness(&mut second)).unwrap();
    held.echo_all();
    world.wait(readiness(&mut third)).unwrap();
    assert_eq!(world.wait(unpolled).unwrap(), "kept");
    world.wait(readiness(&mut first)).unwrap();
    assert_eq!(world.wait(first.call("first".into())).unwrap(), "first");
}

pub fn long_requests_fill_a_method_sooner(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (held, mut hold, body) = (Held::serve(&server), peer.service("hold"), numbered(1, 1 << 20));
    let calls = [(); 4].map(|()| reserve(world, &hold).call(body.clone()));
    world.until("all are held", || held.count() == 4);
    let (mut next, bell) = (hold.clone(), Bell::new());
    for method in [&mut hold, &mut next] {
        assert!(Bell::new().poll(&mut readiness(method)).is_pending());
    }
    held.take().into_iter().for_each(|(_, responder)| responder.reply(""));
    calls.into_iter().for_each(|call| drop(world.wait(call).unwrap()));

    // There was room for both, until the first of them took it all.
    world.wait(readiness(&mut hold)).unwrap();
    let whole = hold.call(numbered(2, 4 << 20));
    assert!(bell.poll(&mut readiness(&mut next)).is_pending());
    drop(whole);
    world.until("the next is woken", || bell.has_rung());
    world.wait(readiness(&mut next)).unwrap();
}

pub fn a_failed_dial_fails_one_call_and_leaves_the_service_usable(world: &World) {
    let (address, client) = (world.vacant_address(), world.start(world.builder()));
    let options = CallOptions::new().metadata("from", "tower");
    let mut method = client.peer(address).service_with("from", options);
    world.wait(readiness(&mut method)).unwrap();
    let unsent = world.wait(method.call(Bytes::new()));
    assert_eq!(failure(unsent), (Kind::Unreachable, Outcome::NotSent));

    let (peer, mut forgetful) = (client.peer(address), method.clone());
    world.wait(readiness(&mut forgetful)).unwrap();

    let server = world.server_at(world.builder(), address);
    server.serve_inline("from", |it| Ok(it.metadata().get("from").unwrap().to_vec())).unwrap();
    world.wait(readiness(&mut method)).unwrap();
    assert_eq!(world.wait(method.call(Bytes::new())).unwrap(), "tower");
    // A failure that nobody collected is not kept for a peer that is back.
    assert!(peer.is_connected());
    world.wait(readiness(&mut forgetful)).unwrap();
    assert_eq!(world.wait(forgetful.call(Bytes::new())).unwrap(), "tower");

    let mut nameless = client.peer(address).service("");
    assert_eq!(failure(world.wait(readiness(&mut nameless))).0, Kind::InvalidInput);
    world.stop(&client);
    assert_eq!(failure(world.wait(readiness(&mut method))).0, Kind::Closed);
}

/// Echoes as many requests as it has been given tokens for.
#[derive(Default)]
struct Meter {
    tokens: usize,
    broken: bool,
    promised: bool,
    waker: Option<Waker>,
    served: Vec<Bytes>,
}

struct Metered(Arc<Mutex<Meter>>);

impl Service<Request> for Metered {
    type Response = Bytes;
    type Error = &'static str;
    type Future = Ready<Result<Bytes, &'static str>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
        let mut meter = self.0.lock();
        meter.promised = meter.tokens > 0;
        if meter.broken || meter.promised {
            return Poll::Ready(if meter.broken { Err("it is worn out") } else { Ok(()) });
        }
        meter.waker = Some(context.waker().clone());
        Poll::Pending
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let mut meter = self.0.lock();
        assert!(std::mem::take(&mut meter.promised), "it was called before it was ready");
        meter.tokens -= 1;
        meter.served.push(request.body().clone());
        ready(Ok(request.into_body()))
    }
}

pub fn a_service_is_called_only_when_ready_and_never_once_it_has_failed(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let meter = Arc::new(Mutex::new(Meter::default()));
    server.serve_service("metered", Metered(Arc::clone(&meter))).unwrap();
    let change = |change: fn(&mut Meter)| {
        world.until("a request waits", || meter.lock().waker.is_some());
        let mut meter = meter.lock();
        change(&mut meter);
        meter.waker.take().unwrap().wake();
    };
    // It leaves from the head of the line, with the only waker that the service has.
    let impatient = peer.call("metered", "impatient").start();
    world.until("a request waits", || meter.lock().waker.take().is_some());
    let brief = peer.call("metered", "brief").timeout(Duration::from_millis(10)).start();
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|body| peer.call("metered", body).start());
    assert_eq!(failure(world.wait(brief)).0, Kind::TimedOut);
    drop(impatient);
    world.prove(&peer);
    assert!(meter.lock().served.is_empty());

    change(|meter| meter.tokens = 2);
    assert_eq!([a, b].map(|call| world.wait(call).unwrap()), ["a", "b"]);
    change(|meter| meter.broken = true);
    for call in [c, d, peer.call("metered", "late")] {
        let error = world.wait(call).unwrap_err();
        assert!(error.kind() == Kind::Remote && error.to_string().contains("worn out"), "{error}");
    }
    assert_eq!(meter.lock().served, ["a", "b"]);
    assert_eq!(Arc::strong_count(&meter), 1);
}
