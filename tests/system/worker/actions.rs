//! What a polling program does of its own accord.

use verbline::{CallOptions, ConnectOptions, ConnectionId, Grant, QpKind, SendError, StreamId};
use verbline::{SubscribeOptions, Worker};

use super::{Chore, Link, Program, Talk};
use crate::KINDS;
use crate::chance::Chance;
use crate::ledger::{CallNumber, Ledger, Method, Pair, Request, Site, StreamNumber, TOPICS};
use crate::payload::{Label, short_len};

/// Few enough that each sees much traffic.
const MOST_CONNECTIONS: usize = 6;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Dial,
    Close,
    Abort,
    Send,
    Call,
    Cancel,
    Lend,
    Open,
    Write,
    Finish,
    Release,
    Reject,
    CancelStream,
    PauseStream,
    Publish,
    Subscribe,
    PauseSubscription,
    Unsubscribe,
    SendDatagram,
}

pub const ACTIONS: [(u32, Action); 19] = [
    (8, Action::Dial),
    (2, Action::Close),
    (2, Action::Abort),
    (16, Action::Send),
    (14, Action::Call),
    (4, Action::Cancel),
    (4, Action::Lend),
    (5, Action::Open),
    (14, Action::Write),
    (2, Action::Finish),
    (1, Action::Release),
    (1, Action::Reject),
    (1, Action::CancelStream),
    (2, Action::PauseStream),
    (10, Action::Publish),
    (6, Action::Subscribe),
    (4, Action::PauseSubscription),
    (1, Action::Unsubscribe),
    (1, Action::SendDatagram),
];

impl Program {
    pub(super) fn act(&mut self, worker: &mut Worker, ledger: &mut Ledger) {
        let action =
            if self.links.is_empty() { Action::Dial } else { ledger.rng.weighted(&ACTIONS) };
        if self.attempt(action, worker, ledger).is_some() {
            ledger.narrate(format_args!("{:?}/{} did {action:?}", self.site, worker.index()));
            ledger.tally.count(format_args!("worker: {action:?}"));
        }
    }

    /// `None` if there was nothing to do it to, or it was refused.
    fn attempt(&mut self, action: Action, worker: &mut Worker, ledger: &mut Ledger) -> Option<()> {
        let rng = &mut ledger.rng.fork();
        let burst = rng.pick(&[1, 1, 2, 4, 20]);
        let connection = rng.choice(self.links.keys().copied());
        let link = connection.map(|connection| &self.links[&connection]);
        let pair = link.map(|link| link.pair);
        let streams = self.links.values().flat_map(|link| link.streams.keys().copied());
        let stream = rng.choice(streams.collect::<Vec<_>>());
        let subscriptions = self.links.values().flat_map(|link| link.subscriptions.keys().copied());
        let subscription = rng.choice(subscriptions.collect::<Vec<_>>());
        match action {
            Action::Dial if self.links.len() >= MOST_CONNECTIONS => return None,
            Action::Dial => {
                let to = rng.pick(&ledger.places);
                let (index, qp) = (rng.bool().then_some(to.worker), rng.pick(&KINDS));
                self.dial(worker, to.site, index, qp, ledger);
            }
            Action::Close => worker.close(connection?),
            Action::Abort if ledger.is_sheltered(pair?) => return None,
            Action::Abort => worker.abort(connection?),
            Action::Send => (0..burst).try_for_each(|_| self.send(worker, connection?, ledger))?,
            Action::Call => {
                for _ in 0..burst.min(6) {
                    let request = ledger.any_request(pair?);
                    self.call(worker, connection?, request, None, ledger);
                }
            }
            Action::Cancel => {
                let (&call, (_, grant)) = rng.choice(&link?.calls)?;
                // Its grant would be revoked under the batch, which fails the QP.
                if grant.is_some() && ledger.is_sheltered(pair?) {
                    return None;
                }
                worker.cancel(call);
            }
            Action::Lend => {
                let request = ledger.request(pair?, Method::Transfer, None);
                let (region, access) = ledger.lend(request.number, |len| worker.region(len));
                match worker.grant(connection?, &region, .., access) {
                    Ok(grant) => self.call(worker, connection?, request, Some(grant), ledger),
                    Err(error) => ledger.end_call(request.number, Err(&error)),
                }
            }
            Action::Open => self.open(worker, connection?, ledger)?,
            Action::Write => (0..burst).try_for_each(|_| self.write(worker, stream?, ledger))?,
            Action::Finish => {
                worker.finish(stream?);
                self.talk(stream?).full = false;
            }
            Action::Release => {
                worker.release(stream?);
                self.talk(stream?).released = true;
            }
            Action::Reject => {
                worker.reject_stream(stream?, "no").ok()?;
                self.talk(stream?).released = true;
            }
            Action::CancelStream => worker.cancel_stream(stream?),
            Action::PauseStream => {
                worker.pause_stream(stream?, true);
                self.put_off(Chore::ResumeStream(stream?), ledger);
            }
            Action::Publish => {
                let topic = rng.usize(..TOPICS.len());
                (0..burst).try_for_each(|_| self.publish(worker, topic, ledger))?;
            }
            Action::Subscribe => self.subscribe(worker, connection?, ledger)?,
            Action::PauseSubscription => {
                worker.pause_subscription(subscription?, true);
                self.put_off(Chore::ResumeSubscription(subscription?), ledger);
            }
            Action::Unsubscribe => worker.unsubscribe(subscription?),
            Action::SendDatagram => {
                let datagram = Label { owner: self.site.0, sequence: 0 }.payload(short_len(rng));
                worker.send_to(self.group, &datagram).ok()?;
            }
        }
        Some(())
    }

    pub(super) fn dial(
        &mut self,
        worker: &mut Worker,
        to: Site,
        index: Option<usize>,
        qp: QpKind,
        ledger: &mut Ledger,
    ) -> ConnectionId {
        let options = index.into_iter().fold(ConnectOptions::new().qp(qp), ConnectOptions::worker);
        let connection = worker.connect_with(to.address(), options).unwrap();
        ledger.narrate(format_args!("{connection:?} dials {to:?}/{index:?} on {qp}"));
        self.links.insert(connection, Link::new(Pair { from: self.site, to }, ledger));
        connection
    }

    fn send(&mut self, worker: &mut Worker, id: ConnectionId, ledger: &mut Ledger) -> Option<()> {
        let link = self.link(id);
        let message = ledger.next_message(link.messages);
        let sent = match ledger.rng.u8(..3) {
            0 => worker.send(id, &message),
            1 => worker.send_bytes(id, &message),
            _ => worker.send_in_place(id, message.len(), |room| room.copy_from_slice(&message)),
        };
        link.full = is_full(&sent, "connection", ledger);
        sent.ok().map(|()| ledger.accept(link.messages))
    }

    pub(super) fn call(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        Request { number, method, body, timeout }: Request,
        grant: Option<Grant>,
        ledger: &mut Ledger,
    ) {
        let mut options = timeout.into_iter().fold(CallOptions::new(), CallOptions::timeout);
        if let Some(grant) = &grant {
            options = options.metadata(CallNumber::DESCRIPTOR_KEY, grant.descriptor().to_bytes());
        }
        let call = match ledger.rng.bool() {
            true => worker.call_with(connection, method.name(), &body, &options),
            false => worker.call_bytes(connection, method.name(), &body, &options),
        };
        match call {
            Ok(call) => _ = self.link(connection).calls.insert(call, (number, grant)),
            Err(error) => ledger.end_call(number, Err(&error.into())),
        }
    }

    fn open(&mut self, worker: &mut Worker, id: ConnectionId, ledger: &mut Ledger) -> Option<()> {
        let link = self.link(id);
        let side = ledger.open_stream(link.pair);
        let mut options = CallOptions::new().metadata(StreamNumber::KEY, side.number.to_bytes());
        if ledger.rng.one_in(8) {
            options = options.timeout(ledger.rng.moment());
        }
        let stream = worker.open_with(id, StreamNumber::METHOD, &options).ok()?;
        link.streams.insert(stream, Talk::new(side));
        Some(())
    }

    fn write(&mut self, worker: &mut Worker, stream: StreamId, ledger: &mut Ledger) -> Option<()> {
        let talk = self.talk(stream);
        let message = ledger.next_message(talk.side.writes);
        let written = match ledger.rng.bool() {
            true => worker.write(stream, &message),
            false => worker.write_bytes(stream, &message),
        };
        talk.full = is_full(&written, "stream", ledger);
        written.ok().map(|()| ledger.accept(talk.side.writes))
    }

    fn publish(&mut self, worker: &mut Worker, topic: usize, ledger: &mut Ledger) -> Option<()> {
        let (id, message) = (self.topics[topic], ledger.next_publication(self.publisher, topic));
        let published = match ledger.rng.bool() {
            true => worker.publish(id, &message),
            false => worker.publish_bytes(id, &message),
        };
        self.full_topics.extend(is_full(&published, "topic", ledger).then_some(id));
        published.ok().map(|sequence| ledger.publish(self.publisher, topic, sequence))
    }

    fn subscribe(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        ledger: &mut Ledger,
    ) -> Option<()> {
        let wish = ledger.wish(self.link(connection).pair);
        let options = SubscribeOptions::new().lag(wish.lag);
        let options = if wish.multicast { options.multicast(self.group) } else { options };
        let Ok(subscription) = worker.subscribe_with(connection, wish.pattern, &options) else {
            ledger.end_subscription(wish.number, None);
            return None;
        };
        self.link(connection).subscriptions.insert(subscription, wish.number);
        Some(())
    }
}

fn is_full<T>(outcome: &Result<T, SendError>, what: &str, ledger: &mut Ledger) -> bool {
    let full = matches!(outcome, Err(SendError::Full));
    if full {
        ledger.tally.count(format_args!("{what} was full"));
    }
    full
}
