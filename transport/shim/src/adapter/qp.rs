//! The program's QPs: making, changing and destroying them.

use std::sync::Arc;
use std::time::Duration;

use verbline_transport::device::*;
use verbline_transport::verbs::abi::{ibv_qp_attr, ibv_qp_cap};

use super::lanes::Lanes;
use super::send::SendQueue;
use super::{Id, MAX_SGE, State, attributes};

const MAX_INLINE: u32 = 512;

/// What the program asked for. Its caps are granted exactly, which is the least forgiving choice.
#[derive(Clone, Copy)]
pub struct Shape {
    pub qp_type: QpType,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub pd: Option<Id>,
    pub domain: Option<Id>,
    pub send_cq: Option<Id>,
    pub recv_cq: Option<Id>,
    pub srq: Option<Id>,
}

impl Shape {
    /// Forgets what this type ignores, and fails if it lacks what this type needs.
    pub fn normalized(mut self) -> Result<Self> {
        let xrc = matches!(self.qp_type, QpType::XrcSend | QpType::XrcRecv);
        if xrc {
            (self.recv_cq, self.srq) = (None, None);
        }
        if xrc || self.srq.is_some() {
            (self.cap.max_recv_wr, self.cap.max_recv_sge) = (0, 0);
        }
        let complete = if self.qp_type == QpType::XrcRecv {
            (self.pd, self.send_cq, self.cap) = (None, None, ibv_qp_cap::default());
            self.domain.is_some()
        } else {
            self.domain = None;
            self.pd.is_some() && self.send_cq.is_some() && (xrc || self.recv_cq.is_some())
        };
        let cap = self.cap;
        if !complete {
            return Err(refusal("it lacks a PD, a CQ or the XRC domain that its type needs"));
        }
        if cap.max_send_sge.max(cap.max_recv_sge) > MAX_SGE || cap.max_inline_data > MAX_INLINE {
            return Err(refusal(format!(
                "the limits are {MAX_SGE} SGEs and {MAX_INLINE} B inline"
            )));
        }
        Ok(self)
    }

    pub fn parents(&self) -> [Option<Id>; 5] {
        [self.pd, self.domain, self.send_cq, self.recv_cq, self.srq]
    }
}

fn refusal(cause: impl Into<String>) -> DeviceError {
    DeviceError::invalid("create a QP", cause)
}

pub struct Qp {
    pub engine: Arc<dyn QueuePair>,
    pub shape: Shape,
    pub sends: SendQueue,
    /// The receives in its own queue.
    pub receives_posted: u32,
    pub lanes: Lanes,
    /// The last value that each attribute was given.
    record: ibv_qp_attr,
}

impl Qp {
    /// How long hardware would go on sending to a silent peer. "For ever" is not imitated.
    pub fn patience(&self) -> Duration {
        let timeout = AckTimeout(self.record.timeout).duration().unwrap_or_default();
        timeout * (u32::from(self.record.retry_cnt) + 1)
    }

    /// Moves it to ERR or RESET, with the QPs that help it to reach other processes.
    pub fn force(&self, state: QpState) {
        for engine in self.lanes.side_qps().chain([&self.engine]) {
            // The one refusal is of RESET to ERR, and a QP in RESET has nothing to flush.
            let _ = engine.modify(&QpAttributes::to(state));
        }
    }
}

impl State {
    pub fn create_qp(&mut self, id: Id, shape: Shape) -> Result<QpNumber> {
        let receives = match (shape.qp_type, shape.srq.map(|srq| &self.srqs[&srq])) {
            (QpType::XrcSend | QpType::XrcRecv, _) => Receives::None,
            (_, Some(srq)) if srq.xrc.is_some() => return Err(refusal("its SRQ is an XRC one")),
            (_, Some(srq)) => Receives::Shared(srq.engine.clone()),
            (_, None) => Receives::Private(shape.cap.max_recv_wr.max(1)),
        };
        let engine = match shape.qp_type {
            QpType::XrcRecv => self.device.create_xrc_recv_qp(id.context())?,
            _ => self.create_engine_qp(id, &shape, receives)?,
        };
        let number = engine.number();
        let (sends, lanes, record) = Default::default();
        self.qps.insert(id, Qp { engine, shape, sends, receives_posted: 0, lanes, record });
        self.qp_numbers.insert(number, id);
        Ok(number)
    }

    pub(super) fn create_engine_qp(
        &self,
        id: Id,
        shape: &Shape,
        receives: Receives,
    ) -> Result<Arc<dyn QueuePair>> {
        let (qp_type, send_depth) = (shape.qp_type, shape.cap.max_send_wr.max(1));
        let spec = QpSpec { qp_type, send_depth, receives, max_inline: 0, context: id.context() };
        self.factory.create_qp(&spec)
    }

    pub(super) fn qp(&mut self, id: Id) -> &mut Qp {
        self.qps.get_mut(&id).expect("a QP outlives its C structure")
    }

    pub fn query_qp(&self, id: Id) -> Result<(ibv_qp_attr, Shape)> {
        let qp = &self.qps[&id];
        let qp_state = attributes::state_code(qp.engine.state()?);
        let cap = qp.shape.cap;
        Ok((ibv_qp_attr { qp_state, cur_qp_state: qp_state, cap, ..qp.record }, qp.shape))
    }

    pub fn modify_qp(&mut self, id: Id, given: &ibv_qp_attr, mask: i32) -> Result<()> {
        let qp = self.qp(id);
        let mut record = qp.record;
        let attributes = attributes::read(given, mask, qp.engine.state()?, &mut record)?;
        qp.engine.modify(&attributes)?;
        qp.record = record;
        qp.lanes.remember(&attributes);
        match attributes.state {
            QpState::Error => {
                qp.force(QpState::Error);
                // So that the engine's own verdicts are in before they are overruled.
                self.empty_engine()?;
                self.qp(id).sends.stop_retrying();
                self.finish_sends(id);
            }
            QpState::Reset => self.reset_qp(id),
            _ => {}
        }
        Ok(())
    }

    /// Takes back from the engine every buffer of the QP's own queues.
    fn reset_qp(&mut self, id: Id) {
        self.qp(id).force(QpState::Reset);
        // What completed earlier still needs the QP to find its CQ. The progress thread reports
        // an engine that fails.
        let _ = self.empty_engine();
        self.receives.discard(id);
        let qp = self.qp(id);
        qp.sends.discard();
        qp.receives_posted = 0;
        qp.lanes = Lanes::default();
    }

    pub(super) fn destroy_qp(&mut self, id: Id) {
        if let Some(number) = self.qps.get(&id).map(|qp| qp.engine.number()) {
            self.reset_qp(id);
            self.qp_numbers.remove(&number);
            self.qps.remove(&id);
        }
    }
}
