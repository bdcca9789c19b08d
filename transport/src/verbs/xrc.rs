//! The XRC verbs, which no library exports, and the private XRC domain.

use std::ffi::c_int;
use std::io;
use std::mem::offset_of;

use parking_lot::Mutex;

use super::abi::*;
use super::context::Adapter;
use super::owned::Owned;

#[derive(Debug)]
pub(super) struct Xrc {
    pub create_qp: Create<ibv_qp_init_attr_ex, ibv_qp>,
    pub create_srq: Create<ibv_srq_init_attr_ex, ibv_srq>,
    pub get_srq_num: unsafe extern "C" fn(*mut ibv_srq, *mut u32) -> c_int,
    open_domain: Create<ibv_xrcd_init_attr, ibv_xrcd>,
    close_domain: unsafe extern "C" fn(*mut ibv_xrcd) -> c_int,
    domain: Mutex<Option<Owned<ibv_xrcd>>>,
}

impl Xrc {
    /// `None` unless both the device and its provider have XRC.
    pub fn offered(adapter: &Adapter, attr: &ibv_device_attr) -> Option<Self> {
        Self::find(adapter).filter(|_| attr.device_cap_flags & IBV_DEVICE_XRC != 0)
    }

    /// Reads the extended table that lies just before the context, if it has every entry needed.
    pub fn find(adapter: &Adapter) -> Option<Self> {
        const NEEDED: usize = size_of::<verbs_context>() - offset_of!(verbs_context, create_qp_ex);
        let context = adapter.as_ptr();
        // SAFETY: an extended context is preceded by `sz`, and by as much of the table as that
        // covers. Only those members are read, and none changes once the device is open.
        unsafe {
            if (*context).abi_compat != VERBS_ABI_IS_EXTENDED {
                return None;
            }
            let table = context.wrapping_byte_sub(offset_of!(verbs_context, context));
            let table = table.cast::<verbs_context>();
            if (*table).sz < NEEDED {
                return None;
            }
            Some(Self {
                create_qp: (*table).create_qp_ex?,
                create_srq: (*table).create_srq_ex?,
                get_srq_num: (*table).get_srq_num?,
                open_domain: (*table).open_xrcd?,
                close_domain: (*table).close_xrcd?,
                domain: Mutex::new(None),
            })
        }
    }

    /// The domain, valid while `self` lives.
    ///
    /// # Safety
    ///
    /// `adapter` must be the one that `self` was found in, and must outlive it.
    pub unsafe fn domain(&self, adapter: &Adapter) -> io::Result<*mut ibv_xrcd> {
        let mut slot = self.domain.lock();
        if let Some(domain) = &*slot {
            return Ok(domain.as_ptr());
        }
        // With no file to name it, no other process can open the domain.
        let mut attr = ibv_xrcd_init_attr {
            comp_mask: IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: -1,
            oflags: libc::O_CREAT,
        };
        // SAFETY: the caller vouches for the adapter.
        let domain = unsafe {
            Owned::new(|| (self.open_domain)(adapter.as_ptr(), &mut attr), self.close_domain)
        }?;
        Ok(slot.insert(domain).as_ptr())
    }
}
