//! What a polling program makes of each event.

use std::panic::resume_unwind;

use verbline::{CallId, ConnectionId, Error, Event, Metadata, Worker};

use super::{Chore, Link, Program, Talk};
use crate::Deliberate;
use crate::chance::Chance;
use crate::ledger::{CallNumber, Ledger, Method, Pair, Place};
use crate::payload::Label;

impl Program {
    pub(super) fn on_event(&mut self, worker: &mut Worker, event: Event<'_>, ledger: &mut Ledger) {
        ledger.narrate(format_args!("{:?}/{}: {event:?}", self.site, worker.index()));
        match event {
            Event::Connected { connection, .. } => self.on_connected(worker, connection, ledger),
            Event::Message { connection, payload, .. } => {
                assert!(self.link(connection).peer.is_some(), "a message came before `Connected`");
                ledger.arrive("message", payload);
            }
            Event::Writable { connection, .. } => self.link(connection).full = false,
            Event::Closed { connection, error, unconfirmed, .. } => {
                self.on_closed(connection, error, unconfirmed, ledger);
            }
            Event::Request { call, method, payload, metadata, .. } => {
                let (number, method) = ledger.handle(method, payload);
                self.on_request(worker, call, number, method, metadata, ledger);
            }
            Event::Cancelled { call, .. } => {
                let in_hand = self.link(call.connection()).requests.remove(&call);
                assert!(in_hand, "{call:?} was cancelled after its end");
                ledger.tally.count("request cancelled");
            }
            Event::Reply { call, result, .. } => {
                let calls = &mut self.link(call.connection()).calls;
                let (number, grant) = calls.remove(&call).expect("a call ended twice");
                ledger.end_call(number, result);
                grant.into_iter().for_each(|grant| ledger.take_back(number, grant));
            }
            Event::StreamOpened { stream, metadata, .. } => {
                let talk = Talk::new(ledger.serve_stream(metadata));
                self.link(stream.connection()).streams.insert(stream, talk);
            }
            Event::StreamMessage { stream, payload, .. } => {
                ledger.read(self.talk(stream).side, payload);
            }
            Event::StreamFinished { stream, .. } => {
                let talk = self.talk(stream);
                assert!(!std::mem::replace(&mut talk.peer_finished, true), "it finished twice");
                if !talk.released {
                    ledger.complete(talk.side.reads);
                }
            }
            Event::StreamWritable { stream, .. } => self.talk(stream).full = false,
            Event::StreamClosed { stream, error, .. } => {
                let Talk { side, released, .. } = *self.talk(stream);
                self.link(stream.connection()).streams.remove(&stream);
                if error.is_none() && !released {
                    ledger.complete(side.reads);
                }
                ledger.end_stream(side, error);
            }
            Event::Subscribed { subscription, position, .. } => {
                let place = self.link(subscription.connection()).peer.unwrap();
                ledger.confirm(self.reader(subscription), place, position..=position);
            }
            Event::Publication { subscription, topic, sequence, payload, .. } => {
                ledger.deliver(self.reader(subscription), topic, sequence, payload);
            }
            Event::Gap { subscription, missing, .. } => {
                ledger.miss(self.reader(subscription), missing);
            }
            Event::Unsubscribed { subscription, error, .. } => {
                ledger.end_subscription(self.reader(subscription), error);
                self.link(subscription.connection()).subscriptions.remove(&subscription);
            }
            Event::TopicWritable { topic, .. } => _ = self.full_topics.remove(&topic),
            Event::Lagging { lag, .. } => ledger.tally.count(format_args!("lagging: {lag:?}")),
            Event::Transferred { batch, result, .. } => {
                let batches = &mut self.link(batch.connection()).batches;
                let (call, number) = batches.remove(&batch).expect("a batch ended twice");
                ledger.end_batch(number, result);
                self.answer(worker, call, result.is_ok().then_some(number), ledger);
            }
            Event::Notice { payload, .. } => ledger.notice(payload),
            Event::Datagram { payload, .. } => {
                Label::of(payload);
                ledger.tally.count("datagram arrived");
            }
            Event::Unbound { error, .. } => {
                ledger.judge("binding", Pair { from: self.site, to: self.site }, error);
                self.put_off(Chore::Rejoin, ledger);
            }
            Event::Device(_) => ledger.tally.count("device event shown"),
            _ => {}
        }
        // A callback may do whatever the program may.
        if !ledger.winding_down && ledger.rng.one_in(50) {
            self.act(worker, ledger);
        }
    }

    fn on_connected(&mut self, worker: &Worker, connection: ConnectionId, ledger: &mut Ledger) {
        let info = worker.info(connection).unwrap();
        let peer = Place::of_peer(info);
        let pair = Pair { from: self.site, to: peer.site };
        let link = self.links.entry(connection).or_insert_with(|| Link::new(pair, ledger));
        assert!(link.peer.replace(peer).is_none(), "it connected twice");
        assert_eq!(link.pair.to, peer.site, "another site answered");
        ledger.tally.count(format_args!("worker connected: {}", info.qp));
    }

    fn on_closed(
        &mut self,
        connection: ConnectionId,
        error: Option<&Error>,
        unconfirmed: u64,
        ledger: &mut Ledger,
    ) {
        let link = self.links.remove(&connection).expect("a connection closed twice");
        let left = link.channels() + link.subscriptions.len();
        assert!(left == 0, "{connection:?} closed before {left} of its channels had ended");
        if let Some(error) = error {
            ledger.judge("connection", link.pair, error);
            ledger.acknowledge(link.messages, unconfirmed);
        } else {
            ledger.tally.count("connection closed cleanly");
            ledger.promise(link.messages, 0);
        }
    }

    fn on_request(
        &mut self,
        worker: &mut Worker,
        call: CallId,
        number: CallNumber,
        method: Method,
        metadata: &Metadata,
        ledger: &mut Ledger,
    ) {
        let link = self.link(call.connection());
        if method == Method::Panic {
            resume_unwind(Box::new(Deliberate));
        }
        link.requests.insert(call);
        match method {
            Method::Now => self.answer(worker, call, Some(number), ledger),
            Method::Later => self.put_off(Chore::Reply(call, number), ledger),
            Method::Fail => self.answer(worker, call, None, ledger),
            Method::Transfer => {
                let batch = ledger.batch(number, metadata, |len| worker.region(len));
                match worker.transfer(call.connection(), batch) {
                    Ok(batch) => _ = link.batches.insert(batch, (call, number)),
                    Err(_) => self.answer(worker, call, None, ledger),
                }
            }
            Method::Never | Method::Panic | Method::Unserved => {}
        }
    }
}
