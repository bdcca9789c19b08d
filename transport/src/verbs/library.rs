//! The exported functions of libibverbs and librdmacm, loaded at run time or linked.
//!
//! Only functions that every release of rdma-core has are used. The rest of the verbs are inline
//! in the C header, and are called through the tables in a device's context.

use std::error::Error;
use std::ffi::{OsStr, OsString, c_int, c_void};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::abi::*;
use crate::Signal;
use crate::device::{DeviceError, Result};

const OVERRIDE: &str = "VERBLINE_LIBIBVERBS";

macro_rules! library {
    (
        $(#[$doc:meta])*
        $table:ident = $file:literal from $package:literal {
            $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            #[cfg(not(feature = "rdma-sys"))]
            pub fn system() -> Result<Self> {
                let remedy = concat!("install rdma-core (on Debian, ", $package, ")");
                Self::load(OsStr::new($file), remedy)
            }

            #[cfg(feature = "rdma-sys")]
            pub fn system() -> Result<Self> {
                Ok(Self {
                    // SAFETY: both types describe this one C function, and the build script has
                    // checked our structures against its header.
                    $($name: unsafe {
                        std::mem::transmute::<
                            *const (),
                            unsafe extern "C" fn($($argument),*) $(-> $result)?,
                        >(rdma_sys::$name as *const ())
                    },)*
                })
            }

            #[cfg_attr(feature = "rdma-sys", allow(dead_code))]
            fn load(file: &OsStr, remedy: &str) -> Result<Self> {
                let explain = |error| load_error(file, &error, remedy);
                // SAFETY: the file is rdma-core's or one that the user vouches for in its place.
                let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
                let library = library.map_err(explain)?;
                let table = Self {
                    // SAFETY: this is the function's C signature, and the library stays loaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(explain)?,)*
                };
                // Its providers and their threads do not expect to be unloaded.
                std::mem::forget(library);
                Ok(table)
            }
        }
    };
}

library! {
    /// libibverbs.
    Verbs = "libibverbs.so.1" from "libibverbs1 and ibverbs-providers" {
        ibv_fork_init() -> c_int;
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int)
            -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, u32);
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah(*mut ibv_ah) -> c_int;
        ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
        ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    }
}

library! {
    /// librdmacm.
    Cm = "librdmacm.so.1" from "librdmacm1" {
        rdma_create_event_channel() -> *mut rdma_event_channel;
        rdma_destroy_event_channel(*mut rdma_event_channel);
        rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
        rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        rdma_bind_addr(*mut rdma_cm_id, *mut libc::sockaddr) -> c_int;
        rdma_join_multicast(*mut rdma_cm_id, *mut libc::sockaddr, *mut c_void) -> c_int;
        rdma_leave_multicast(*mut rdma_cm_id, *mut libc::sockaddr) -> c_int;
        rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    }
}

impl Verbs {
    /// The library that the environment names, or else the system's, made safe against `fork`.
    pub fn bind() -> Result<Self> {
        let verbs = match stand_in() {
            Some(file) => Self::load(&file, &format!("correct or unset {OVERRIDE}"))?,
            None => Self::system()?,
        };
        verbs.prepare_for_fork();
        Ok(verbs)
    }

    /// Our own buffers are never inherited. This does the same for the provider's rings, on
    /// kernels that would otherwise make pinned pages copy-on-write.
    fn prepare_for_fork(&self) {
        static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        // SAFETY: it may be repeated, though not concurrently, which the lock sees to.
        if unsafe { (self.ibv_fork_init)() } != 0 {
            tracing::warn!("too late to make libibverbs safe against fork; set RDMAV_FORK_SAFE=1");
        }
    }
}

/// Fails if mlx5 has been told to do without its locks. Destroying a QP edits a CQ that another
/// thread polls, so the provider would abort the process, or corrupt that CQ.
pub(super) fn require_locks() -> Result<()> {
    if std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1") {
        let cause = "MLX5_SINGLE_THREADED=1 turns off locks that a node's threads need; unset it";
        return Err(DeviceError::unsupported("use RDMA", cause));
    }
    Ok(())
}

fn stand_in() -> Option<OsString> {
    std::env::var_os(OVERRIDE).filter(|file| !file.is_empty())
}

/// One of `IBV_FORK_*`, as a node would have it. `None` if libibverbs is absent or too old to say.
pub fn fork_status() -> Option<c_int> {
    Verbs::bind().ok()?;
    let file = stand_in().unwrap_or_else(|| "libibverbs.so.1".into());
    // SAFETY: this is the library that was just bound, and the function's C signature.
    unsafe {
        let library = Library::open(Some(file), RTLD_NOW | RTLD_LOCAL).ok()?;
        Some(library.get::<unsafe extern "C" fn() -> c_int>("ibv_is_fork_initialized").ok()?())
    }
}

fn load_error(file: &OsStr, error: &libloading::Error, remedy: &str) -> DeviceError {
    let file = file.to_string_lossy();
    // The loader gives no errno, and a library that is installed needs no installing.
    if let Err(shortage) = Signal::check_room_for(1) {
        return DeviceError::os(format!("load {file}"), shortage);
    }
    let cause = error.source().unwrap_or(error).to_string();
    let cause = cause.strip_prefix(&format!("{file}: ")).unwrap_or(&cause);
    DeviceError::new(libc::ELIBACC, format!("load {file}"), format!("{cause}; {remedy}"))
}
