//! Finds the port that the options ask for, or says why there is none.

use std::fs;
use std::ptr::NonNull;

use super::Options;
use super::abi::{IBV_TRANSPORT_IB, ibv_device};
use super::context::{Adapter, Context};
use super::library::Verbs;
use super::owned::{non_null, text};
use super::port::Port;
use crate::Signal;
use crate::device::{DeviceError, Result};

/// The most that libibverbs has open at once while it finds devices and loads their providers.
pub(super) const DESCRIPTORS_TO_LIST: usize = 4;

pub(super) fn open(verbs: Verbs, options: &Options) -> Result<Context> {
    let list = DeviceList::get(verbs)?;
    let found = list.devices();
    let candidates = candidates(&found, options.device.as_deref())?;
    first_success(candidates.into_iter().map(|listed| {
        // SAFETY: `list` is still alive.
        let adapter = unsafe { Adapter::open(verbs, listed.device) }?;
        let attr = adapter.attributes()?;
        let port = usable_port(&adapter, attr.phys_port_cnt, options)?;
        Context::new(adapter, &attr, port)
    }))
}

fn usable_port(adapter: &Adapter, ports: u8, options: &Options) -> Result<Port> {
    let numbers = match options.port {
        None => 1..=ports,
        Some(number) if (1..=ports).contains(&number) => number..=number,
        Some(number) => {
            let action = format!("use port {number} of {}", adapter.name);
            let valid: Vec<_> = (1..=ports).map(|port| port.to_string()).collect();
            let cause = format!("there is no such port; use port {}", valid.join(" or "));
            return Err(DeviceError::invalid(action, cause));
        }
    };
    first_success(numbers.map(|number| {
        let port = Port::new(number, options.gid_index);
        port.describe(adapter, None).map(|_| port)
    }))
}

/// If all fail, the error is the first that is not about a port being down: hosts often have
/// unused ports, which are not what the user needs to hear of.
fn first_success<T>(attempts: impl Iterator<Item = Result<T>>) -> Result<T> {
    let mut errors = Vec::new();
    for attempt in attempts {
        match attempt {
            Ok(success) => return Ok(success),
            Err(error) => errors.push(error),
        }
    }
    let telling = errors.into_iter().min_by_key(|error| error.errno() == libc::ENETDOWN);
    Err(telling.unwrap_or_else(|| no_device("the device has no ports")))
}

pub(super) struct Listed {
    pub device: *mut ibv_device,
    pub name: String,
    /// InfiniBand and RoCE do. iWARP cannot connect by QP number, and EFA has no RC.
    pub has_ib_transport: bool,
}

/// The devices worth opening, at least one.
fn candidates<'a>(found: &'a [Listed], wanted: Option<&str>) -> Result<Vec<&'a Listed>> {
    if found.is_empty() {
        return Err(none_is_listed());
    }
    let names = |devices: &[&Listed]| {
        devices.iter().map(|listed| listed.name.as_str()).collect::<Vec<_>>().join(" or ")
    };
    let all: Vec<_> = found.iter().collect();
    let mut named = all.clone();
    if let Some(name) = wanted {
        named.retain(|listed| listed.name == name);
        if named.is_empty() {
            let cause = format!("there is no such RDMA device; use {}", names(&all));
            return Err(DeviceError::new(libc::ENODEV, format!("open {name:?}"), cause));
        }
    }
    let usable: Vec<_> = named.iter().copied().filter(|listed| listed.has_ib_transport).collect();
    if usable.is_empty() {
        return Err(foreign_transport(&names(&named)));
    }
    Ok(usable)
}

pub(super) fn foreign_transport(name: &str) -> DeviceError {
    let cause = "iWARP and vendor transports are not supported; use InfiniBand or RoCE";
    DeviceError::unsupported(format!("open {name}"), cause)
}

pub(super) fn none_is_listed() -> DeviceError {
    no_device(why_none_is_listed(&kernel_devices()))
}

fn no_device(cause: impl Into<String>) -> DeviceError {
    DeviceError::new(libc::ENODEV, "find an RDMA device", cause)
}

/// The devices that the kernel has, whether or not libibverbs can use them.
pub fn kernel_devices() -> Vec<String> {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

fn why_none_is_listed(kernel_devices: &[String]) -> String {
    if kernel_devices.is_empty() {
        return "this host has none; load an adapter's driver, or add Soft-RoCE with \
                `rdma link add rxe0 type rxe netdev INTERFACE`"
            .into();
    }
    format!(
        "the kernel has {}, but libibverbs lists none; install its provider (on Debian, \
         ibverbs-providers), load the module ib_uverbs, and pass /dev/infiniband to a container",
        kernel_devices.join(" and ")
    )
}

pub(super) struct DeviceList {
    verbs: Verbs,
    start: NonNull<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    pub fn get(verbs: Verbs) -> Result<Self> {
        let failed = |error| DeviceError::os("list RDMA devices", error);
        // libibverbs tries to load its providers only once. If that try lacks descriptors, the
        // process sees no device for the rest of its life.
        Signal::check_room_for(DESCRIPTORS_TO_LIST).map_err(failed)?;
        let mut len = 0;
        // SAFETY: the one argument is a place for the count.
        match non_null(|| unsafe { (verbs.ibv_get_device_list)(&mut len) }) {
            Ok(start) => Ok(Self { verbs, start, len: usize::try_from(len).unwrap_or(0) }),
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Err(none_is_listed()),
            Err(error) => Err(failed(error)),
        }
    }

    pub fn devices(&self) -> Vec<Listed> {
        let read = |index| {
            // SAFETY: the list holds `len` devices and keeps them alive; these members are fixed.
            unsafe {
                let device = self.start.add(index).read();
                let has_ib_transport = (*device).transport_type == IBV_TRANSPORT_IB;
                Listed { device, name: text(&(*device).name), has_ib_transport }
            }
        };
        (0..self.len).map(read).collect()
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from this library, and is freed only here.
        unsafe { (self.verbs.ibv_free_device_list)(self.start.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(found: &[(&str, bool)], wanted: Option<&str>) -> Result<Vec<String>, String> {
        let listed = |&(name, has_ib_transport): &(&str, bool)| Listed {
            device: std::ptr::null_mut(),
            name: name.into(),
            has_ib_transport,
        };
        let found: Vec<_> = found.iter().map(listed).collect();
        let chosen = candidates(&found, wanted).map_err(|error| error.to_string())?;
        Ok(chosen.iter().map(|listed| listed.name.clone()).collect())
    }

    #[test]
    fn iwarp_is_passed_over_and_refused_by_name() {
        let found = [("siw0", false), ("mlx5_0", true), ("mlx5_1", true)];
        assert_eq!(chosen(&found, None).unwrap(), ["mlx5_0", "mlx5_1"]);
        assert_eq!(chosen(&found, Some("mlx5_1")).unwrap(), ["mlx5_1"]);
        assert!(chosen(&found, Some("siw0")).unwrap_err().starts_with("cannot open siw0: iWARP"));
        assert!(chosen(&found[..1], None).unwrap_err().ends_with("use InfiniBand or RoCE"));
    }

    #[test]
    fn a_host_without_a_device_is_told_how_to_add_one() {
        assert!(chosen(&[], None).unwrap_err().starts_with("cannot find an RDMA device: "));
        assert!(why_none_is_listed(&[]).contains("rdma link add"));
    }

    #[test]
    fn an_unused_port_does_not_hide_the_fault_of_a_live_one() {
        let fail = |errno| Err::<(), _>(DeviceError::new(errno, "open", "refused"));
        let attempts = [libc::ENETDOWN, libc::EACCES, libc::EINVAL].map(fail);
        assert_eq!(first_success(attempts.into_iter()).unwrap_err().errno(), libc::EACCES);
    }
}
