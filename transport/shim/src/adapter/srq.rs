//! The program's SRQs, and the numbers by which every process knows the XRC ones.

use std::sync::Arc;

use verbline_transport::device::*;
use verbline_transport::verbs::abi::ibv_srq_attr;

use super::{Id, MAX_SGE, State};

/// An XRC SRQ's number is its owner's LID above this many bits, so a sender can find the owner.
const INDEX_BITS: u32 = 8;

/// The port of the context that owns an XRC SRQ.
pub fn owner(number: SrqNumber) -> Lid {
    Lid((number.get() >> INDEX_BITS) as u16)
}

#[derive(Clone, Copy)]
pub struct Xrc {
    pub domain: Id,
    pub cq: Id,
    pub number: SrqNumber,
}

pub struct Srq {
    pub engine: Arc<dyn SharedReceiveQueue>,
    pub pd: Id,
    pub attributes: ibv_srq_attr,
    pub receives_posted: u32,
    pub xrc: Option<Xrc>,
}

impl State {
    /// An XRC SRQ has a domain and a CQ.
    pub fn create_srq(
        &mut self,
        id: Id,
        pd: Id,
        attributes: ibv_srq_attr,
        domain_and_cq: Option<(Id, Id)>,
    ) -> Result<()> {
        if attributes.max_wr == 0 || attributes.max_sge > MAX_SGE {
            let cause = format!("it needs room for a receive, and takes at most {MAX_SGE} SGEs");
            return Err(DeviceError::invalid("create an SRQ", cause));
        }
        let xrc = match domain_and_cq {
            Some((domain, cq)) => Some(Xrc { domain, cq, number: self.free_srq_number(id)? }),
            None => None,
        };
        let spec = SrqSpec { depth: attributes.max_wr, xrc: xrc.is_some(), context: id.context() };
        let engine = self.factory.create_srq(&spec)?;
        let attributes = ibv_srq_attr { srq_limit: 0, ..attributes };
        self.srqs.insert(id, Srq { engine, pd, attributes, receives_posted: 0, xrc });
        Ok(())
    }

    /// The search starts from the id, so a number is not reused at once.
    fn free_srq_number(&self, id: Id) -> Result<SrqNumber> {
        let (count, lid) = (1 << INDEX_BITS, u32::from(self.port.address.lid.0));
        let number = |step| SrqNumber::new(lid << INDEX_BITS | (id.0.wrapping_add(step) % count));
        (0..count).map(number).find(|number| self.xrc_srq(*number).is_none()).ok_or_else(|| {
            DeviceError::exhausted("create an XRC SRQ", format!("a context can have {count}"))
        })
    }

    pub(super) fn xrc_srq(&self, number: SrqNumber) -> Option<&Srq> {
        self.srqs.values().find(|srq| srq.xrc.is_some_and(|xrc| xrc.number == number))
    }

    pub fn srq_number(&self, id: Id) -> Result<SrqNumber> {
        let ordinary = || DeviceError::unsupported("number an SRQ", "it is not an XRC one");
        Ok(self.srqs[&id].xrc.ok_or_else(ordinary)?.number)
    }

    pub fn query_srq(&self, id: Id) -> ibv_srq_attr {
        self.srqs[&id].attributes
    }

    pub fn arm_srq(&mut self, id: Id, limit: u32) -> Result<()> {
        let srq = self.srqs.get_mut(&id).expect("an SRQ outlives its C structure");
        if limit > srq.attributes.max_wr {
            return Err(DeviceError::invalid("arm an SRQ", "the limit is above its size"));
        }
        srq.engine.arm_limit(limit)?;
        srq.attributes.srq_limit = limit;
        Ok(())
    }

    /// Notes that a limit has fired, if that is what `event` says.
    pub(super) fn disarm_srq(&mut self, event: AsyncEvent) {
        if let (EventKind::SrqLimitReached, Some(context)) = (event.kind, event.context) {
            self.srqs.entry(context.into()).and_modify(|srq| srq.attributes.srq_limit = 0);
        }
    }

    pub(super) fn destroy_srq(&mut self, id: Id) {
        if self.srqs.remove(&id).is_some() {
            self.receives.discard(id);
        }
    }
}
