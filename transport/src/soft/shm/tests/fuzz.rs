//! The fuzz target of the link: a hello, then records, receipts, offers and scribbles. Until the
//! first scribble, what the engine is offered must be what a model of the reader says.

use std::sync::atomic::Ordering::Relaxed;

use verbline_fuzz::{Input, target};

use super::*;
use crate::soft::fuzz::{self, Offered, ZEROS, verdict_on};
use crate::soft::link::MAX_MESSAGE;
use crate::soft::operation::{MAX_TRANSFER, Operation};
use crate::soft::shm::memory::SPILL_LEN;
use crate::soft::shm::ring::{LINES, Reader};

target!(fuzz_shm_ring, run: shm_ring, seeds: 400, heap: 2 << 20);

const SERVICES: [Service; 3] = [Service::Rc, Service::Xrc, Service::Ud];
const BLOCK_ID: u64 = 77;
/// The peer's send memory is also the one block that it offers, and is all of this byte.
const FILL: u8 = 0xab;

#[derive(Default)]
struct Model {
    routes: [Option<Route>; 2],
    round: bool,
    has_block: bool,
    broken: bool,
    offered: Vec<Offered>,
}

impl Model {
    /// `None` if the record breaks the link.
    fn read(&mut self, Label { kind, route, round, len }: Label, body: &Body) -> Option<()> {
        if kind == Kind::Route {
            let [source, destination, srq, key] = [1, 2, 3, 4].map(|word| body[word] as u32);
            let service = *SERVICES.get(body[0] as usize)?;
            let (source, destination, srq) = (source.into(), destination.into(), srq.into());
            self.routes[route] = Some(Route { service, source, destination, srq, key });
            return Some(());
        }
        let route = self.routes[route]?;
        let reliable = route.service != Service::Ud;
        if reliable && round != self.round {
            return Some(());
        }
        let within = |offset: u64, area: usize, longest: usize| {
            let fits = u128::from(offset) + u128::from(len) <= area as u128;
            (fits && len as usize <= longest).then_some(len as usize)
        };
        let spilled = |offset, longest| Some(&ZEROS[..within(offset, SPILL_LEN, longest)?]);
        let lent =
            |offset| Some(&[FILL; SEND_MEMORY_LEN][..within(offset, SEND_MEMORY_LEN, usize::MAX)?]);
        self.offered.push(match kind {
            Kind::Inline => Offered::new(route, None, body.as_bytes().get(..len as usize)?),
            Kind::Spilled => Offered::new(route, None, spilled(body[0], MAX_MESSAGE)?),
            Kind::Lent => Offered::new(route, None, lent(body[0])?),
            _ => {
                let operation = Some(Operation::decode(*body.first_chunk()?)?);
                if body[4] >> 63 == 0 {
                    Offered::new(route, operation, spilled(body[4], MAX_TRANSFER)?)
                } else if self.has_block && body[5] == BLOCK_ID {
                    let offered = Offered::new(route, operation, lent(body[4] << 1 >> 1)?);
                    let revoked = body[6] != 0 && body[6].to_ne_bytes() != [FILL; 8];
                    if revoked { Offered { ends: Vec::new(), ..offered } } else { offered }
                } else {
                    self.round ^= reliable;
                    return Some(());
                }
            }
        });
        self.round ^= reliable && verdict_on(&route).rewinds();
        Some(())
    }
}

/// Mostly a good one, and otherwise one that is just beyond a limit.
fn record(input: &mut Input<'_>, model: &Model) -> (Label, Body) {
    let (route, wild) = (input.within(0..=1), input.one_in(16));
    let kind = match model.routes[route].is_none() && !wild {
        true => Kind::Route,
        false => {
            input.pick(&[Kind::Inline, Kind::Spilled, Kind::Lent, Kind::Transfer, Kind::Route])
        }
    };
    let limits = [56, SEND_MEMORY_LEN, MAX_TRANSFER, MAX_MESSAGE].map(|limit| limit as u64);
    let len = if wild { input.near(&limits) as u32 } else { input.within(0..=56) };
    let last = |area: usize| (area as u64).wrapping_sub(len.into());
    let ends = [0, last(SEND_MEMORY_LEN), last(SPILL_LEN), last(0)];
    let offset = if wild { input.near(&ends) } else { input.pick(&ends[..2]) };
    let mut body = [offset, input.any(), 0, 0, 0, 0, 0];
    if kind == Kind::Route {
        body = record::encode_route(&fuzz::route(input, &SERVICES));
        body[0] = if wild { input.near(&[3]) } else { body[0] };
    } else if kind == Kind::Transfer {
        body[..4].copy_from_slice(&fuzz::operation(input));
        body[4] = offset ^ u64::from(input.any::<bool>()) << 63;
        body[5] = BLOCK_ID + u64::from(input.one_in(8));
        body[6] = input.pick(&[0, u64::from_ne_bytes([FILL; 8]), 1]);
    }
    (Label { kind, route, round: model.round ^ input.one_in(8), len }, body)
}

fn scribble(input: &mut Input<'_>, ring: &Ring, position: u64) {
    let place = position.wrapping_add(input.within(0..=2)) % LINES;
    let index = (place * (place + 1) / 2 * 73 % LINES) as usize;
    let anywhere = input.within(0..=words(ring).len() - 1);
    let word = input.pick(&[0, 1, 16, 32 + 8 * index, 33 + 8 * index, 4128 + index, anywhere]);
    let value = input.near(&[0, position, 1 << 63, 3 << 62, position << 8 | 36]);
    words(ring)[word].store(value, Relaxed);
}

/// Returns whether it is welcome.
fn greet(input: &mut Input<'_>, host: &mut Host, dialler: &mut Dialler) -> bool {
    let mut bytes = hello().as_bytes().to_vec();
    let swapped = input.one_in(32);
    if swapped {
        dialler.files.swap(0, input.within(1..=2));
    } else if input.one_in(8) {
        input.damage(&mut bytes);
        bytes.resize(bytes.len().max(1), 0);
    }
    let welcome = dialler.say(host, &bytes).0 == Answer::WELCOME.as_bytes();
    let good = bytes.len() == 33 && bytes.starts_with(b"VERBSHM1") && bytes[32] == 1 && !swapped;
    let len = bytes.get(8..16).map(|len| u64::from_le_bytes(len.try_into().unwrap()));
    assert_eq!(welcome, good && matches!(len, Some(1..=8192)));
    welcome && len == Some(8192)
}

/// The peer's end of the host's link to it.
struct Acceptor {
    socket: Socket,
    ring: Shared<Ring>,
    reader: Reader,
    position: u64,
}

impl Acceptor {
    fn new(input: &mut Input<'_>, socket: Socket) -> Self {
        let ring = Shared::adopt(receive(&socket).1[0].as_fd()).unwrap();
        let mut answer = Answer::WELCOME.as_bytes().to_vec();
        if input.one_in(16) {
            input.damage(&mut answer);
        }
        let files = [Shared::<Bell>::create().unwrap().0, Shared::<Sleep>::create().unwrap().0];
        let files = &files.each_ref().map(AsFd::as_fd)[usize::from(input.one_in(16))..];
        let _ = socket.send(&answer, files);
        Self { socket, ring, reader: Reader::default(), position: 0 }
    }

    fn consume(&mut self, input: &mut Input<'_>) {
        let (count, refused) = (input.pick(&[1, 2, 3, LINES]), input.within(0..=7));
        for nth in 0..count {
            if self.reader.has_record(&self.ring) {
                if nth == refused {
                    self.reader.refuse(&self.ring, input.within(30..=37));
                }
                self.reader.advance();
                self.position += 1;
            }
        }
        self.reader.acknowledge(&self.ring);
    }
}

fn shm_ring(input: &mut Input<'_>) {
    let (mut host, (peer, listener)) = (Host::new(), listen());
    let mut dialler = Dialler::knock(&host);
    // SAFETY: the mapping is that long, and nothing else has it yet.
    unsafe { dialler.memory.start().write_bytes(FILL, SEND_MEMORY_LEN) };
    if !greet(input, &mut host, &mut dialler) {
        return;
    }
    let (mut model, mut acceptor, mut written) = (Model::default(), None::<Acceptor>, 0);
    let scribbles = input.one_in(3);
    if input.any() {
        let offer = [BLOCK_ID, input.pick(&[8192, 8192, 0, 8193, u64::MAX])];
        dialler.socket.send(offer.as_bytes(), &[dialler.files[2].as_fd()]).unwrap();
        model.has_block = offer[1] == 8192;
    }
    while input.has_more() {
        match (input.within(0..=15), &mut acceptor) {
            (0..6, _) => {
                let (label, body) = record(input, &model);
                for _ in 0..if label.len <= 56 && input.one_in(32) { 200 } else { 1 } {
                    let _ = dialler.writer.refresh(&dialler.ring, |_, _| ());
                    if dialler.writer.room() > 0 && written < 3 * LINES {
                        dialler.writer.write(&dialler.ring, label.encode(), &body);
                        model.broken = model.broken || model.read(label, &body).is_none();
                        written += 1;
                    }
                }
            }
            (6 | 7, _) => host.links.receive(input.pick(&[1, 16, 512]), &mut host.recorder),
            (8, _) => drop(host.sends.settle(&mut host.links, input.any())),
            (9 | 10, _) => {
                let route = fuzz::route(input, &SERVICES);
                host.sends.send(input, &mut host.links, &peer, &route);
                if let Ok(socket) = listener.accept() {
                    acceptor = Some(Acceptor::new(input, socket));
                }
            }
            (11 | 12, Some(acceptor)) => acceptor.consume(input),
            (13, Some(acceptor)) if scribbles => scribble(input, &acceptor.ring, acceptor.position),
            (14, _) if scribbles => scribble(input, &dialler.ring, written.wrapping_sub(1)),
            (15, Some(acceptor)) if input.any() => _ = acceptor.socket.wake_peer(),
            (15, _) => host.sends.withdraw(&mut host.links, Slot(input.within(0..=1))),
            _ => host.links.take_notifications(),
        }
    }

    (0..2 * LINES).for_each(|_| host.links.receive(16, &mut host.recorder));
    if !scribbles {
        assert_eq!(host.recorder.0, model.offered);
        assert_eq!(is_closed(&dialler.socket), model.broken);
    }
    drop((dialler, acceptor, listener));
    // A poll takes one of the wake-ups that come before the end.
    for _ in 0..2 * LINES {
        if host.poll(16).is_empty() && host.sends.awaited.is_empty() {
            break;
        }
    }
    assert!(host.sends.awaited.is_empty(), "a send outlived its link");
}
