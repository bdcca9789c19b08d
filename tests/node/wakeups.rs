//! Nobody sleeps while there is something to do. No timer runs, so none can mask a miss.

use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbline::{NodeBuilder, Outcome, PollMode, Update};

use crate::probes::{Held, failure, numbered};
use crate::streams::{both_ends, fill};
use crate::world::{Bell, PATIENCE, World};

pub fn without_timers(world: &World) -> NodeBuilder {
    let builder = world.narrow().peer_timeout(Duration::MAX).call_timeout(Duration::MAX);
    builder.stall_timeout(Duration::MAX).idle_after(Duration::MAX)
}

pub fn ping_pong_around_the_point_of_falling_asleep_never_stalls(world: &World) {
    for mode in [PollMode::Adaptive, PollMode::Event] {
        let (server, peer) = world.pair(without_timers(world).poll_mode(mode).stream_window(1));
        server.serve("async", |request| async move { Ok(request.into_body()) }).unwrap();
        let (near, far) = both_ends(world, &server, &peer, "stream");
        let mut gaps = fastrand::Rng::with_seed(0);
        for nth in 0..world.scaled(800, 100) {
            let end = Instant::now() + Duration::from_micros(gaps.u64(..120));
            while Instant::now() < end {}
            let ball = numbered(nth, 8);
            let back = world.wait(async {
                match nth % 4 {
                    0 => return peer.call("echo", ball.clone()).await,
                    1 => return peer.call("async", ball.clone()).await,
                    2 => peer.send(ball.clone()).await?,
                    _ => near.send(ball.clone()).await?,
                }
                Ok(if nth % 4 == 2 {
                    server.recv().await?.payload
                } else {
                    far.recv().await?.unwrap()
                })
            });
            assert_eq!(back.unwrap(), ball);
        }
    }
}

/// Leaves `future` pending in one task and then in another, which alone `cause` must wake.
#[track_caller]
fn woken_by<F: Future>(world: &World, future: F, cause: impl FnOnce()) -> F::Output {
    let (mut future, first, second) = (pin!(future), Bell::new(), Bell::new());
    assert!(first.poll(&mut future).is_pending() && second.poll(&mut future).is_pending());
    cause();
    loop {
        world.until("the second task is woken", || second.has_rung());
        if let std::task::Poll::Ready(output) = second.poll(&mut future) {
            world.until("the first task is let go of", || Arc::strong_count(&first) == 1);
            return output;
        }
    }
}

pub fn a_pending_future_wakes_the_task_that_it_was_moved_to(world: &World) {
    let (server, peer) = world.pair(without_timers(world).poll_mode(PollMode::Event));
    let (held, topic) = (Held::serve(&server), server.publisher("news").unwrap());
    let answer = || {
        world.until("it is in hand", || held.count() == 1);
        held.echo_all();
    };
    assert_eq!(woken_by(world, peer.call("hold", "call"), answer).unwrap(), "call");
    let send = || peer.try_send("message").unwrap();
    assert_eq!(woken_by(world, server.recv(), send).unwrap().payload, "message");

    let mut subscription = None;
    let subscribe = || subscription = world.wait(peer.subscribe("news")).ok();
    woken_by(world, topic.wait_for_subscribers(1), subscribe).unwrap();
    let publish = || assert_eq!(topic.try_publish("").unwrap(), 1);
    assert!(matches!(
        woken_by(world, subscription.unwrap().recv(), publish),
        Ok(Update::Publication(_))
    ));
}

pub fn credit_a_close_and_a_death_each_wake_sleepers(world: &World) {
    let (server, peer) = world.pair(without_timers(world).poll_mode(PollMode::Event));
    let (near, far) = both_ends(world, &server, &peer, "credit");
    let mut unread = fill(world, &near);
    let write = async {
        for _ in 0..80 {
            near.send(numbered(0, 100)).await.unwrap();
        }
    };
    let read = async {
        unread += 80;
        for _ in 0..unread {
            far.recv().await.unwrap();
        }
    };
    world.wait(futures_lite::future::zip(write, read));
    assert_eq!(woken_by(world, far.recv(), || near.finish()).unwrap(), None);
    assert!(woken_by(world, near.recv(), || peer.disconnect()).is_err());

    let held = Held::serve(&server);
    let subscription = world.wait(peer.subscribe("news")).unwrap();
    let (near, _far) = both_ends(world, &server, &peer, "death");
    fill(world, &near);
    let call = peer.call("hold", "").start();
    world.until("it is in hand", || held.count() == 1);
    let sleepers = crate::probes::all::<Pin<Box<dyn Future<Output = ()>>>>([
        Box::pin(async { assert_eq!(failure(call.await).1, Outcome::Unknown) })
            as Pin<Box<dyn Future<Output = ()>>>,
        Box::pin(async { assert_eq!(failure(near.recv().await).1, Outcome::Unknown) }),
        Box::pin(async { while near.send(numbered(0, 100)).await.is_ok() {} }),
        Box::pin(async {
            assert!(matches!(subscription.recv().await, Ok(Update::Interrupted(_))))
        }),
    ]);
    woken_by(world, sleepers, || _ = world.stop(&server));
}

/// A task that is polled by whoever wakes it, there and then.
#[derive(Default)]
struct Eager {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    again: std::sync::atomic::AtomicBool,
}

impl Wake for Eager {
    fn wake(self: Arc<Self>) {
        use std::sync::atomic::Ordering::SeqCst;
        self.again.store(true, SeqCst);
        while self.again.load(SeqCst)
            && let Some(mut future) = self.future.try_lock()
        {
            self.again.store(false, SeqCst);
            let waker = Waker::from(Arc::clone(&self));
            future.take_if(|it| it.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
        }
    }
}

fn run_eagerly(future: Pin<Box<dyn Future<Output = ()> + Send>>) {
    Arc::new(Eager { future: Mutex::new(Some(future)), ..Eager::default() }).wake();
}

pub fn a_waker_may_poll_at_once(world: &World) {
    let (server, peer) = world.pair(without_timers(world).spawner(run_eagerly));
    let mirror = |_, stream: verbline::Stream| async move {
        while let Some(message) = stream.recv().await? {
            stream.send(message).await?;
        }
        Ok(())
    };
    server.serve_stream("mirror", mirror).unwrap();
    let (node, (tell, told)) = (server.clone(), mpsc::channel());
    run_eagerly(Box::pin(async move {
        let topic = node.publisher("news").unwrap();
        let subscription = peer.subscribe("news").await.unwrap();
        let stream = peer.open("mirror").await.unwrap();
        for nth in 0..50 {
            let mut ball = peer.call("echo", numbered(nth, 5000)).await.unwrap();
            stream.send(ball).await.unwrap();
            ball = stream.recv().await.unwrap().unwrap();
            peer.send(ball).await.unwrap();
            peer.flush().await.unwrap();
            topic.publish(node.recv().await.unwrap().payload).await.unwrap();
            let Ok(Update::Publication(message)) = subscription.recv().await else { return };
            tell.send(message.into_payload()).unwrap();
        }
    }));
    for nth in 0..50 {
        assert!(told.recv_timeout(PATIENCE).unwrap() == numbered(nth, 5000));
    }
}

pub fn a_waker_that_panics_ends_no_reactor(world: &World) {
    struct Broken;
    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("its runtime has ended");
        }
    }
    let (server, peer) = world.pair(world.builder());
    let (held, waker) = (Held::serve(&server), Waker::from(Arc::new(Broken)));
    let (mut call, mut message) = (pin!(peer.call("hold", "call")), pin!(server.recv()));
    assert!(call.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    assert!(message.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    world.wait(peer.send("message")).unwrap();
    world.wait(peer.flush()).unwrap();
    world.until("it is in hand", || held.count() == 1);
    held.echo_all();
    world.prove(&peer);
    assert_eq!(world.wait(call).unwrap(), "call");
    assert_eq!(world.wait(message).unwrap().payload, "message");
}
