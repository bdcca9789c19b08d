//! Registering the caller's memory, against the node's budget.
//!
//! A registration is kept only by the block that it covers, so none can outlive its mapping.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::Supplier;
use super::budget::Charge;
use crate::block::Block;
use crate::device::{Domain, RegionSpec, Registration, Result, Rights};

/// A registration and what it costs.
#[derive(Debug)]
pub(crate) struct Pinned {
    pub(super) registration: Box<dyn Registration>,
    /// Only to tell whose it is: memory must not keep a closed device's port open.
    domain: Weak<dyn Domain>,
    _charge: Charge,
}

impl Pinned {
    pub(super) fn deregister(self) -> Result<()> {
        self.registration.deregister()
    }
}

impl Supplier {
    /// # Safety
    ///
    /// As for [`Domain::register`].
    pub(super) unsafe fn pin(&self, spec: &RegionSpec<'_>, what: &str) -> Result<Pinned> {
        let charge = self.budget.charge(spec.pinned_len(self.budget.page_len), what)?;
        // SAFETY: the caller's promise is the one that this needs.
        unsafe { self.register(spec, charge) }
    }

    /// # Safety
    ///
    /// As for [`Domain::register`].
    unsafe fn register(&self, spec: &RegionSpec<'_>, _charge: Charge) -> Result<Pinned> {
        // SAFETY: the caller's promise is the one that this needs.
        let registration = unsafe { self.domain.register(spec) }?;
        Ok(Pinned { registration, domain: Arc::downgrade(&self.domain), _charge })
    }

    /// A registration with no remote rights that covers `bytes`, unless they need none.
    ///
    /// # Safety
    ///
    /// The bytes must lie in `block` if there is one, and outlive the result.
    pub(super) unsafe fn pin_locally(
        &self,
        bytes: NonNull<[u8]>,
        rights: Rights,
        block: Option<&Block>,
    ) -> Result<Option<Arc<Pinned>>> {
        if bytes.is_empty() || !self.pins_memory {
            return Ok(None);
        }
        if let Some(whole) = block.and_then(|block| self.pin_for_life(block)) {
            return Ok(Some(whole));
        }
        let spec = RegionSpec { bytes, rights, file: None, keeps_address: false };
        // SAFETY: the caller keeps the bytes mapped, and peers get no rights.
        Ok(Some(Arc::new(unsafe { self.pin(&spec, "a transfer") }?)))
    }

    fn pin_for_life(&self, block: &Block) -> Option<Arc<Pinned>> {
        let mut pins = block.pins().lock();
        // Those of a device that has been lost and opened again.
        pins.retain(|pin| pin.domain.strong_count() > 0);
        let domain = Arc::downgrade(&self.domain);
        if let Some(pin) = pins.iter().find(|pin| pin.domain.ptr_eq(&domain)) {
            return Some(Arc::clone(pin));
        }
        let bytes = NonNull::slice_from_raw_parts(block.start(), block.len());
        let spec = RegionSpec { bytes, rights: Rights::SINK, file: None, keeps_address: false };
        let charge = self.budget.charge_lasting(spec.pinned_len(self.budget.page_len))?;
        // SAFETY: a block drops its registrations before its memory, a transfer that shares one
        // holds the block too, and peers get no rights.
        let pin = Arc::new(unsafe { self.register(&spec, charge) }.ok()?);
        pins.push(Arc::clone(&pin));
        Some(pin)
    }
}
