//! A device that fails, or changes, under a running process.

use std::ffi::c_int;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use super::library::Verbs;
use super::*;
use crate::device::{CqSpec, EventContext, EventKind};
use crate::queue::{Budget, Queue};

const CQ: CqSpec = CqSpec { entries: 16, send_memory: 0, context: EventContext(0) };

/// What libibverbs answers once a device has been removed.
extern "C" fn fail<T>(_: *mut T) -> c_int {
    libc::EIO
}

fn open_with(verbs: Verbs) -> Arc<dyn Device> {
    let context = discovery::open(verbs, &Options::default()).unwrap();
    Arc::new(device::VerbsDevice::new(Arc::new(context)))
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_memory_that_cannot_be_deregistered_is_never_given_back() {
    let device = open_with(Verbs { ibv_dereg_mr: fail, ..Verbs::bind().unwrap() });
    let budget = Budget::fit(device.info(), 1).unwrap();
    let queue = Queue::open(&*device, &budget, EventContext(0)).unwrap();
    let (supplier, block) = (queue.supplier(), budget.blocks().private(4).unwrap());
    let writable = |at| supplier.expose_for_writing(block.write(at..at + 1).unwrap()).unwrap();

    let error = writable(0).revoke().unwrap_err();
    assert!(error.to_string().starts_with("cannot deregister memory on "), "{error}");
    drop(writable(1));
    drop(supplier.expose_for_reading(block.read(2..3).unwrap().into_bytes()).unwrap());
    assert_eq!([0, 1, 2, 3].map(|at| block.write(at..at + 1).is_ok()), [false, false, false, true]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_device_whose_objects_cannot_be_destroyed_leaves_no_descriptor_open() {
    let verbs = Verbs { ibv_destroy_cq: fail, ibv_dealloc_pd: fail, ..Verbs::bind().unwrap() };
    let descriptors_after_use = || {
        drop(open_with(verbs).create_cq(&CQ).unwrap());
        fs::read_dir("/proc/self/fd").unwrap().count()
    };
    assert_eq!(descriptors_after_use(), descriptors_after_use());
}

fn change_guest(command: &str) {
    assert!(env::var_os("LAB_HOST").is_some(), "run this test through tests/lab/suite");
    assert!(Command::new("sh").args(["-ec", command]).status().unwrap().success(), "{command}");
}

/// A second Soft-RoCE device, on an interface of its own.
struct Spare;

impl Spare {
    fn add() -> Self {
        change_guest(
            "ip link add spare0 up type dummy; ip addr add 198.51.100.1/24 dev spare0
             rdma link add spare type rxe netdev spare0",
        );
        Self
    }

    fn open() -> Result<Arc<dyn Device>> {
        open(&Options { device: Some("spare".into()), ..Options::default() })
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        change_guest("rdma link del spare; ip link del spare0");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_device_that_was_deleted_and_added_is_opened_again_in_the_lab() {
    // Held throughout, so that libibverbs keeps what it knows of the host's devices.
    let _other = open(&Options::default()).unwrap();
    for _ in 0..2 {
        assert_eq!(Spare::open().unwrap_err().errno(), libc::ENODEV);
        let _spare = Spare::add();
        let device = Spare::open().unwrap();
        assert_eq!(device.local_port(None).unwrap().address.gid.to_string(), "::ffff:198.51.100.1");
        device.create_cq(&CQ).unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_gid_that_moves_is_found_at_its_new_index_in_the_lab() {
    let _spare = Spare::add();
    let device = Spare::open().unwrap();
    let near = Some([198, 51, 100, 1].into());
    let before = device.local_port(near).unwrap();
    change_guest(
        "ip addr del 198.51.100.1/24 dev spare0; ip addr add 203.0.113.1/24 dev spare0
         ip addr add 198.51.100.1/24 dev spare0",
    );
    let (mut changes, deadline) = (0, Instant::now() + Duration::from_secs(60));
    loop {
        while let Some(event) = device.next_event().unwrap() {
            changes += usize::from(event.kind == EventKind::GidChange);
        }
        let now = device.local_port(near).unwrap();
        if changes > 0 && now.address == before.address && now.gid_index != before.gid_index {
            return;
        }
        assert!(Instant::now() < deadline, "after {changes} changes, {before:?} is {now:?}");
        thread::sleep(Duration::from_millis(10));
    }
}
