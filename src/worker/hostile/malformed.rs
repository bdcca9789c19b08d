//! Malformed packets and frames between real workers, while a bystander's traffic flows.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::frame;
use crate::wire::packet::{Flow, FrameKind, PacketHeader};
use crate::{ConnectOptions, ConnectionId, ErrorKind, Event, QpKind, Transport, Worker};

const PATIENCE: Duration = Duration::from_secs(120);

struct Scene {
    victim: Worker,
    forger: Worker,
    bystander: Worker,
    address: SocketAddr,
    qp: QpKind,
    /// At the bystander.
    aside: ConnectionId,
    sent: u32,
    echoed: u32,
    /// At the forger, while it is up.
    attempt: Option<ConnectionId>,
    /// How the victim saw each connection end.
    endings: Vec<Option<ErrorKind>>,
}

fn numbered(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat([1, 500, 3000][number as usize % 3])
}

impl Scene {
    fn new(transport: Transport, qp: QpKind) -> Self {
        let builder = Worker::builder().transport(transport).max_message_len(1 << 16);
        let builder = builder.connect_timeout(PATIENCE).peer_timeout(PATIENCE);
        let [mut victim, forger, mut bystander] =
            [(); 3].map(|()| builder.clone().build().unwrap());
        let address = victim.listen("127.0.0.1:0").unwrap();
        let aside = bystander.connect_with(address, ConnectOptions::new().qp(qp)).unwrap();
        let (sent, echoed, attempt, endings) = Default::default();
        let mut scene =
            Self { victim, forger, bystander, address, qp, aside, sent, echoed, attempt, endings };
        scene.until(|scene| scene.echoed > 0);
        scene
    }

    #[track_caller]
    fn until(&mut self, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !holds(self) {
            assert!(Instant::now() < deadline, "it never came to pass");
            if self.sent < self.echoed + 4 {
                self.bystander.send(self.aside, &numbered(self.sent)).unwrap();
                self.sent += 1;
            }
            self.victim.poll(|victim, event| match event {
                Event::Message { connection, payload } => _ = victim.send(connection, payload),
                Event::Closed { error, .. } => self.endings.push(error.map(|error| error.kind())),
                _ => {}
            });
            self.forger.poll(|_, event| match event {
                Event::Connected { connection } => self.attempt = Some(connection),
                Event::Closed { .. } => self.attempt = None,
                _ => {}
            });
            self.bystander.poll(|_, event| match event {
                Event::Message { payload, .. } => {
                    assert!(payload == numbered(self.echoed), "the bystander lost a message");
                    self.echoed += 1;
                }
                Event::Connected { .. } => {}
                other => panic!("the bystander saw {other:?}"),
            });
            std::thread::yield_now();
        }
    }

    fn attempt(&mut self, forge: impl Fn(&mut Worker, ConnectionId) -> bool) {
        self.forger.connect_with(self.address, ConnectOptions::new().qp(self.qp)).unwrap();
        self.until(|scene| scene.attempt.is_some_and(|id| forge(&mut scene.forger, id)));
    }

    #[track_caller]
    fn assert_ends(&mut self, what: &str, forge: impl Fn(&mut Worker, ConnectionId) -> bool) {
        self.attempt(forge);
        self.until(|scene| scene.attempt.is_none() && !scene.endings.is_empty());
        assert_eq!(std::mem::take(&mut self.endings), [Some(ErrorKind::Protocol)], "{what}");
    }

    #[track_caller]
    fn assert_ignored(&mut self, packet: &[u8]) {
        let strays = self.victim.stats().stray_packets;
        self.attempt(|forger, id| forger.forge_send(id, packet));
        self.until(|scene| scene.victim.stats().stray_packets > strays);
        self.forger.close(self.attempt.unwrap());
        self.until(|scene| scene.attempt.is_none() && !scene.endings.is_empty());
        assert_eq!(std::mem::take(&mut self.endings), [None]);
    }
}

fn malformed_frames() -> [(&'static str, Vec<u8>); 11] {
    let frame = |kind: FrameKind, body: &[u8]| frame(kind as u16, body);
    [
        ("an unknown kind", super::frame(0xff, b"")),
        ("a cut header", vec![1, 0]),
        ("a length beyond the packet", vec![1, 0, 0xff, 0xff, 7]),
        ("a fragment of nothing", frame(FrameKind::Fragment, b"x")),
        ("a message beyond the limit", frame(FrameKind::FirstFragment, &[0xff; 5])),
        ("a close with a body", frame(FrameKind::Close, b"x")),
        ("credits that it lacks", frame(FrameKind::ReturnCredits, &[0xff])),
        ("a cut call", frame(FrameKind::Call, &[0; 5])),
        ("a call by an undefined alias", frame(FrameKind::Call, &[0; 12])),
        ("an unknown signal", frame(FrameKind::Signal, &[0, 0, 0x7f])),
        ("an unknown region head", frame(FrameKind::Region, &[0x7f])),
    ]
}

fn only_the_forger_suffers(transport: Transport, qp: QpKind) {
    let mut scene = Scene::new(transport, qp);
    for (what, frames) in malformed_frames() {
        scene.assert_ends(what, |forger, id| forger.forge_frames(id, &frames));
    }
    let (message, control) = (frame(FrameKind::Message as u16, b"x"), qp != QpKind::Ud);
    scene.assert_ends("frames in a control packet, or a cut datagram", |forger, id| {
        forger.forge_packet(id, Flow { control, credits: 1, ..Flow::default() }, &message)
    });

    let link = scene.bystander.connections.get(scene.aside.0).unwrap().link.as_ref().unwrap();
    let header = PacketHeader { token: link.peer_token, flow: Flow::default() }.encode();
    for packet in [vec![], vec![0xff; 100], [&header[..], &message].concat()] {
        match qp {
            QpKind::Rc => {
                scene.assert_ends("no token", |forger, id| forger.forge_send(id, &packet))
            }
            _ => scene.assert_ignored(&packet),
        }
    }
    let sent = scene.sent;
    scene.until(|scene| scene.echoed > sent && scene.victim.stats().connections == 1);
}

#[test]
fn on_shm_only_the_forger_suffers() {
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        only_the_forger_suffers(Transport::Shm, qp);
    }
}

#[test]
fn on_tcp_only_the_forger_suffers() {
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        only_the_forger_suffers(Transport::Tcp, qp);
    }
}
