//! Posted receives, from the program's list through a buffer of the engine to a CQ entry.

use std::collections::HashMap;

use verbline_transport::device::*;
use verbline_transport::verbs::abi::*;

use super::cq::Entry;
use super::memory::total_len;
use super::{Id, MAX_MESSAGE, State};

const ACTION: &str = "post a receive";
const RECEIVE_BIT: u64 = 1 << 63;

pub fn is_receive(wr_id: WrId) -> bool {
    wr_id.0 & RECEIVE_BIT != 0
}

struct Receive {
    /// The QP or SRQ that it was posted to.
    queue: Id,
    pd: Id,
    wr_id: u64,
    list: Vec<ibv_sge>,
    buffer: Vec<u8>,
}

/// Every receive that the engine holds, by the `wr_id` that it has there.
#[derive(Default)]
pub struct Receives {
    posted: HashMap<WrId, Receive>,
    count: u64,
}

impl Receives {
    /// The engine must have let go of the queue.
    pub fn discard(&mut self, queue: Id) {
        self.posted.retain(|_, receive| receive.queue != queue);
    }
}

impl State {
    /// Posts to a QP or an SRQ.
    pub fn post_receive(&mut self, queue: Id, wr_id: u64, list: &[ibv_sge]) -> Result<()> {
        let pd = self.admit_receive(queue, list)?;
        let mut buffer = vec![0; total_len(list).min(MAX_MESSAGE)];
        self.receives.count += 1;
        let span = Span { start: buffer.as_mut_ptr(), len: buffer.len() as u32, key: LocalKey(0) };
        let request = RecvRequest { wr_id: WrId(RECEIVE_BIT | self.receives.count), span };
        // SAFETY: the queue is the engine's, and `receives` keeps the buffer until it completes
        // or the engine has let go of the queue.
        let posted = unsafe {
            match self.srqs.get(&queue) {
                Some(srq) => self.engine.post_srq_recv(srq.engine.handle(), &[request]),
                None => self.engine.post_recv(self.qps[&queue].engine.handle(), &[request]),
            }
        };
        posted.map_err(|error| error.cause)?;
        *self.receives_posted(queue) += 1;
        let receive = Receive { queue, pd, wr_id, list: list.to_vec(), buffer };
        self.receives.posted.insert(request.wr_id, receive);
        Ok(())
    }

    /// Makes the checks of a provider's post function, and returns the PD.
    fn admit_receive(&mut self, queue: Id, list: &[ibv_sge]) -> Result<Id> {
        let (pd, depth, max_sge) = match self.srqs.get(&queue) {
            Some(srq) => (Some(srq.pd), srq.attributes.max_wr, srq.attributes.max_sge),
            None => {
                let shape = self.qps[&queue].shape;
                let has_queue = shape.recv_cq.is_some() && shape.srq.is_none();
                (shape.pd.filter(|_| has_queue), shape.cap.max_recv_wr, shape.cap.max_recv_sge)
            }
        };
        let pd = pd.ok_or_else(|| DeviceError::invalid(ACTION, "the QP has no receive queue"))?;
        if list.len() > max_sge as usize {
            return Err(DeviceError::invalid(ACTION, "it has more SGEs than the queue takes"));
        }
        if *self.receives_posted(queue) >= depth {
            return Err(DeviceError::exhausted(ACTION, "the queue is full"));
        }
        Ok(pd)
    }

    fn receives_posted(&mut self, queue: Id) -> &mut u32 {
        match self.srqs.get_mut(&queue) {
            Some(srq) => &mut srq.receives_posted,
            None => &mut self.qps.get_mut(&queue).expect("the queue exists").receives_posted,
        }
    }

    pub(super) fn complete_receive(&mut self, completion: &Completion) {
        let Some(receive) = self.receives.posted.remove(&completion.wr_id) else { return };
        *self.receives_posted(receive.queue) -= 1;
        let qp = self.qp_numbers.get(&completion.qp).map(|id| &self.qps[id]);
        let mut status = completion.status;
        if status == Status::SUCCESS {
            let bytes = &receive.buffer[..completion.len as usize];
            if self.regions.scatter(receive.pd, &receive.list, bytes).is_none() {
                status = Status::LOCAL_PROTECTION;
                qp.inspect(|qp| qp.force(QpState::Error));
            }
        }
        let srq_cq = self.srqs.get(&receive.queue).and_then(|srq| srq.xrc).map(|xrc| xrc.cq);
        let Some(cq) = srq_cq.or_else(|| qp?.shape.recv_cq) else { return };
        let qp_num = self.domains.stood_in_for(completion.qp).unwrap_or(completion.qp).get();
        let mut wc = ibv_wc { wr_id: receive.wr_id, status: status.0, qp_num, ..ibv_wc::default() };
        if status == Status::SUCCESS {
            wc.opcode = IBV_WC_RECV;
            wc.byte_len = completion.len;
            wc.src_qp = completion.source_qp.get();
            wc.slid = completion.source_lid.0;
            wc.wc_flags = if completion.has_grh { IBV_WC_GRH } else { 0 };
        }
        self.add_entry(cq, Entry { wc, retires: None });
    }
}
