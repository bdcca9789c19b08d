//! One end of a test: a CQ, its memory, and the completions seen on it so far.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use verbline_transport::device::*;

/// A QP of any device.
pub type Qp = Arc<dyn QueuePair>;
/// An SRQ of any device.
pub type Srq = Arc<dyn SharedReceiveQueue>;

/// The depth asked of every queue. Devices may round it up.
pub const DEPTH: u32 = 32;
/// The context of every CQ.
pub const CQ_CONTEXT: EventContext = EventContext(0xc0);

const MEMORY: usize = 1 << 20;
/// Untouched bytes after each buffer, which show a device writing past its end.
const GUARD: usize = 64;

/// Bytes that differ by position and by message.
pub fn payload(id: u64, len: usize) -> Vec<u8> {
    (0..len as u64).map(|at| ((at + id * 31) % 251 + 1) as u8).collect()
}

/// Registered memory, handed out once and never reused.
struct Arena {
    memory: Box<dyn Memory>,
    used: usize,
}

impl Arena {
    fn new(factory: &dyn Factory, purpose: Purpose) -> Self {
        Self { memory: factory.allocate(MEMORY, purpose).unwrap(), used: 0 }
    }

    fn take(&mut self, len: usize) -> Span {
        let start = self.memory.bytes().cast::<u8>().as_ptr().wrapping_add(self.used);
        self.used += len + GUARD;
        assert!(self.used <= MEMORY, "the test needs more registered memory");
        Span { start, len: len as u32, key: self.memory.key() }
    }
}

pub struct End {
    // Dropped before the memory that its requests point to.
    pub cq: Cq,
    pub factory: Arc<dyn Factory>,
    pub device: Arc<dyn Device>,
    pub port: LocalPort,
    pub completions: VecDeque<Completion>,
    /// Whether the rig polls this CQ while it waits.
    pub polled: bool,
    send_memory: Arena,
    receive_memory: Arena,
    buffers: HashMap<WrId, Span>,
}

impl End {
    pub fn new(device: Arc<dyn Device>, entries: u32) -> Self {
        let spec = CqSpec { entries, send_memory: MEMORY, context: CQ_CONTEXT };
        let (cq, factory) = device.create_cq(&spec).unwrap();
        Self {
            cq,
            port: device.local_port(None).unwrap(),
            completions: VecDeque::new(),
            polled: true,
            send_memory: Arena::new(&*factory, Purpose::Send),
            receive_memory: Arena::new(&*factory, Purpose::Receive),
            buffers: HashMap::new(),
            factory,
            device,
        }
    }

    /// Empties the CQ into `completions`, in batches small enough to be filled.
    pub fn poll(&mut self) -> Result<()> {
        let mut batch = [Completion::default(); 3];
        loop {
            let count = self.cq.poll(&mut batch)?;
            self.completions.extend(&batch[..count]);
            if count < batch.len() {
                return Ok(());
            }
        }
    }

    pub fn qp(&self, qp_type: QpType, receives: Receives, context: EventContext) -> Qp {
        let spec = QpSpec { qp_type, send_depth: DEPTH, receives, max_inline: 48, context };
        self.factory.create_qp(&spec).unwrap()
    }

    /// An RC QP in RESET with a receive queue of its own.
    pub fn rc_qp(&self) -> Qp {
        self.qp(QpType::Rc, Receives::Private(DEPTH), EventContext(0))
    }

    pub fn srq(&self, context: EventContext) -> Srq {
        self.factory.create_srq(&SrqSpec { depth: DEPTH, xrc: false, context }).unwrap()
    }

    /// A signalled RC send of `payload(id, len)` from registered memory.
    pub fn message(&mut self, id: u64, len: usize) -> SendRequest {
        let span = self.send_memory.take(len);
        // SAFETY: the arena has just set these bytes aside, and no request uses them yet.
        unsafe { span.start.copy_from_nonoverlapping(payload(id, len).as_ptr(), len) };
        let target = Target::Connected;
        SendRequest { wr_id: WrId(id), span, target, signalled: true, inline: false }
    }

    /// Zeroes that the device may write.
    pub fn blank(&mut self, len: usize) -> Span {
        self.receive_memory.take(len)
    }

    pub fn post(&mut self, qp: &Qp, list: &[SendRequest]) -> Result<(), PostError> {
        // SAFETY: tests post to an end only its own QPs and handles, and spans that are inline
        // or from `message`, whose memory outlives the CQ and is never written again.
        unsafe { self.cq.post_send(qp.handle(), list) }
    }

    pub fn send(&mut self, qp: &Qp, id: u64, len: usize) {
        self.send_to(qp, Target::Connected, id, len);
    }

    pub fn send_to(&mut self, qp: &Qp, target: Target, id: u64, len: usize) {
        let request = SendRequest { target, ..self.message(id, len) };
        self.post(qp, &[request]).unwrap();
    }

    pub fn send_unsignalled(&mut self, qp: &Qp, id: u64, len: usize) {
        let request = SendRequest { signalled: false, ..self.message(id, len) };
        self.post(qp, &[request]).unwrap();
    }

    fn buffers(&mut self, ids: impl IntoIterator<Item = u64>, len: usize) -> Vec<RecvRequest> {
        let request = |id| {
            let span = self.receive_memory.take(len);
            self.buffers.insert(WrId(id), span);
            RecvRequest { wr_id: WrId(id), span }
        };
        ids.into_iter().map(request).collect()
    }

    /// Posts one list, with a buffer of `len` bytes for each id.
    pub fn receive(
        &mut self,
        qp: &Qp,
        ids: impl IntoIterator<Item = u64>,
        len: usize,
    ) -> Result<(), PostError> {
        let list = self.buffers(ids, len);
        // SAFETY: the QP is this end's, and the buffers are fresh and outlive the CQ.
        unsafe { self.cq.post_recv(qp.handle(), &list) }
    }

    /// As [`receive`](Self::receive), on an SRQ.
    pub fn receive_shared(
        &mut self,
        srq: &Srq,
        ids: impl IntoIterator<Item = u64>,
        len: usize,
    ) -> Result<(), PostError> {
        let list = self.buffers(ids, len);
        // SAFETY: the SRQ is this end's, and the buffers are fresh and outlive the CQ.
        unsafe { self.cq.post_srq_recv(srq.handle(), &list) }
    }

    /// The bytes that a successful receive delivered.
    #[track_caller]
    pub fn received(&self, completion: &Completion) -> &[u8] {
        assert_eq!(completion.status, Status::SUCCESS);
        &self.buffer(completion)[..completion.len as usize]
    }

    /// The whole buffer of a completed receive. Fails if the device wrote past it.
    #[track_caller]
    pub fn buffer(&self, completion: &Completion) -> &[u8] {
        let span = self.buffers[&completion.wr_id];
        // SAFETY: the completion handed the buffer back, and the arena set the guard aside with it.
        let bytes = unsafe { std::slice::from_raw_parts(span.start, span.len as usize + GUARD) };
        let (buffer, guard) = bytes.split_at(span.len as usize);
        assert_eq!(guard, [0; GUARD], "the device wrote past a receive buffer");
        buffer
    }
}
