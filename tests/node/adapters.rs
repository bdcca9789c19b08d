//! The `futures` streams and sinks, and a worker on a task.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use futures_lite::StreamExt;
use futures_sink::Sink;
use tokio::runtime::Handle;
use verbline::{Error, ErrorKind as Kind, Event, MessageSink, TokioWorker, Update};

use crate::hosted::{pair, run};
use crate::probes::{failure, numbered};
use crate::world::{PATIENCE, World, own_address};

const COUNT: u64 = 3000;
const LEN: usize = 200;

async fn feed(sink: &mut MessageSink, number: u64) -> Result<(), Error> {
    poll_fn(|context| Pin::new(&mut *sink).poll_ready(context)).await?;
    Pin::new(sink).start_send(numbered(number, LEN))
}

async fn feed_all_and_close(sink: &mut MessageSink, from: u64) {
    for number in from..COUNT {
        feed(sink, number).await.unwrap();
    }
    poll_fn(|context| Pin::new(&mut *sink).poll_close(context)).await.unwrap();
}

pub fn a_streams_sink_waits_for_room_and_closing_it_ends_what_comes_in(world: &World) {
    run(async {
        let (server, peer) = pair(world.narrow());
        let listener = server.listener("stream").unwrap();
        let near = peer.open("stream").await.unwrap();
        let (far, mut sink, mut fed) = (listener.accept().await.unwrap().1, near.sink(), 0);
        loop {
            tokio::select! {
                biased;
                outcome = feed(&mut sink, fed) => fed += outcome.map(|()| 1).unwrap(),
                _ = async { for _ in 0..10 { peer.call("echo", "").await.unwrap(); } } => break,
            }
            assert!(fed < 200, "the sink took {fed} messages and none was read");
        }
        assert_eq!(failure(Pin::new(&mut sink).start_send("unready".into())).0, Kind::Full);
        let read = far.incoming().map(Result::unwrap).collect::<Vec<_>>();
        let ((), read) = tokio::join!(feed_all_and_close(&mut sink, fed), read);
        assert!(read.into_iter().eq((0..COUNT).map(|number| numbered(number, LEN))));
        assert_eq!(failure(feed(&mut sink, 0).await).0, Kind::Closed);

        far.cancel();
        let mut replies = near.incoming();
        assert_eq!(failure(replies.next().await.unwrap()).0, Kind::Cancelled);
        assert!(replies.next().await.is_none() && replies.next().await.is_none());
    });
}

pub fn messages_and_publications_flow_from_a_sink_to_a_stream(world: &World) {
    run(async {
        let (server, peer) = pair(world.narrow());
        feed_all_and_close(&mut peer.sink(), 0).await;
        for number in 0..COUNT - 1 {
            assert_eq!(server.try_recv().unwrap().unwrap().payload, numbered(number, LEN));
        }
        let mut messages = server.incoming();
        assert_eq!(messages.next().await.unwrap().unwrap().payload, numbered(COUNT - 1, LEN));

        let mut sink = server.publisher("topic").unwrap().sink();
        let mut updates = peer.subscribe("topic").await.unwrap().incoming();
        let read = async {
            for number in 0..COUNT {
                let Some(Ok(Update::Publication(it))) = updates.next().await else {
                    panic!("a gap")
                };
                assert_eq!((it.sequence(), it.payload()), (number + 1, &numbered(number, LEN)));
            }
        };
        tokio::join!(feed_all_and_close(&mut sink, 0), read);

        let mut streams = server.listener("stream").unwrap().into_incoming();
        server.shutdown(PATIENCE).await;
        assert!(messages.next().await.is_none() && streams.next().await.is_none());
        assert_eq!(failure(feed(&mut sink, 0).await).0, Kind::Closed);
    });
}

pub fn a_task_drives_a_plain_worker_beside_others(world: &World) {
    run(async {
        let [mut server, mut client] =
            [(); 2].map(|()| TokioWorker::new(world.worker(&[]), &Handle::current()).unwrap());
        let connection =
            client.connect_with(server.listen(own_address()).unwrap(), world.options());
        tokio::spawn(async move {
            let echo = |worker: &mut verbline::Worker, event: Event<'_>| {
                if let Event::Message { connection, payload, .. } = event {
                    worker.send(connection, payload).unwrap();
                }
            };
            while server.wait(echo).await.is_ok() {}
        });
        let connection = connection.unwrap();
        for number in 0..200 {
            if number % 50 == 0 {
                // Long enough for both to fall asleep, and it drops a wait.
                let idle = async { while client.wait(|_, _| ()).await.is_ok() {} };
                tokio::time::timeout(Duration::from_millis(5), idle).await.unwrap_err();
            }
            client.send(connection, &numbered(number, 32)).unwrap();
            let mut echoed = None;
            while echoed.is_none() {
                let keep = |worker: &mut verbline::Worker, event: Event<'_>| {
                    if let Event::Message { payload, .. } = event {
                        echoed = Some(worker.keep(payload));
                    }
                };
                client.wait(keep).await.unwrap();
            }
            assert_eq!(echoed, Some(numbered(number, 32)));
        }
    });
}
