//! Which failures to open a transport leave it out, and which fail the start.

use rustix::io::Errno;

use super::*;

fn start_with(failing: &'static [Transport], errno: Errno) -> Result<Parts, Error> {
    let open = move |transport, settings: &_| match failing.contains(&transport) {
        true => Err(DeviceError::os("open it", errno)),
        false => open_device(transport, settings),
    };
    Parts::open(Worker::builder().settings, 1, Arc::new(System), open)
}

#[test]
fn a_lack_of_descriptors_fails_the_start_although_other_transports_open() {
    for failing in [&[Shm], &[Rdma], &[Tcp]] {
        for errno in [Errno::MFILE, Errno::NFILE] {
            let error = start_with(failing, errno).err().expect("it started without one");
            assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        }
    }
}

#[test]
fn a_lack_of_memory_fails_the_start_only_if_no_transport_is_left() {
    assert_eq!(start_with(&[Rdma], Errno::NOMEM).err().map(|error| error.to_string()), None);
    let kind = |errno| start_with(&Transport::ALL, errno).err().map(|error| error.kind());
    assert_eq!(kind(Errno::NOMEM), Some(ErrorKind::Exhausted));
    assert_eq!(kind(Errno::NODEV), Some(ErrorKind::Unavailable));
}
