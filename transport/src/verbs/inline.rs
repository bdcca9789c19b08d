//! How much a QP can send inline. No attribute says, so it is found by trying.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::device::QpType;

/// More than any adapter takes, and little enough not to overflow a provider's sums.
const CEILING: u32 = 4096;

/// The most that is worth asking for, by QP type: their request headers differ in size.
#[derive(Debug)]
pub(super) struct InlineLimits([AtomicU32; 4]);

impl Default for InlineLimits {
    fn default() -> Self {
        Self([CEILING; 4].map(AtomicU32::new))
    }
}

impl InlineLimits {
    /// Calls `create` with a send depth and an inline size, as much of `wanted` as it accepts.
    pub fn create<Qp>(
        &self,
        qp_type: QpType,
        depth: u32,
        wanted: u32,
        mut create: impl FnMut(u32, u32) -> io::Result<Qp>,
    ) -> io::Result<Qp> {
        let limit = &self.0[qp_type as usize];
        let asked = wanted.min(limit.load(Ordering::Relaxed));
        let refusal = match create(depth, asked) {
            Err(error) if asked > 0 => error,
            settled => return settled,
        };
        // The shallowest QP is refused only for its inline size, and not for the size of its ring.
        let most = match largest_accepted(asked, |size| create(1, size).is_ok()) {
            Some(most) if most < asked => most,
            _ => return Err(refusal),
        };
        // A shortage of memory may pass, so it teaches nothing.
        if refusal.raw_os_error() == Some(libc::EINVAL) {
            limit.fetch_min(most, Ordering::Relaxed);
        }
        create(depth, most)
    }
}

/// The largest size up to `most` that is accepted, given that all below it are.
fn largest_accepted(most: u32, mut accepts: impl FnMut(u32) -> bool) -> Option<u32> {
    let (mut accepted, mut refused) = (accepts(0).then_some(0)?, most + 1);
    while refused - accepted > 1 {
        let size = accepted.midpoint(refused);
        if accepts(size) { accepted = size } else { refused = size }
    }
    Some(accepted)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the inline size granted, and how many QPs were tried.
    fn ask(limits: &InlineLimits, qp_type: QpType, most: u32, errno: i32) -> (u32, u32) {
        let mut tries = 0;
        let granted = limits.create(qp_type, 32, u32::MAX, |depth, size| {
            tries += 1;
            if size <= most { Ok((depth, size)) } else { Err(io::Error::from_raw_os_error(errno)) }
        });
        let (depth, size) = granted.unwrap();
        assert_eq!(depth, 32);
        (size, tries)
    }

    #[test]
    fn the_exact_limit_is_found_once_for_each_type() {
        for most in [0, 1, 96, 512, 828] {
            let limits = InlineLimits::default();
            assert_eq!(ask(&limits, QpType::Ud, most, libc::EINVAL).0, most);
            assert_eq!(ask(&limits, QpType::Ud, most, libc::EINVAL), (most, 1));
            assert_eq!(ask(&limits, QpType::Rc, most + 48, libc::EINVAL).0, most + 48);
        }
    }

    #[test]
    fn failures_with_other_causes_are_not_remembered_as_a_limit() {
        let limits = InlineLimits::default();
        assert_eq!(ask(&limits, QpType::Rc, 64, libc::ENOMEM).0, 64);
        let too_deep = limits.create(QpType::Rc, 1 << 20, 256, |depth, _| match depth {
            1 => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        });
        assert_eq!(too_deep.unwrap_err().raw_os_error(), Some(libc::EINVAL));
        assert_eq!(ask(&limits, QpType::Rc, 512, libc::EINVAL).0, 512);
    }
}
