//! Blocks and their leases, with no device.

use std::ops::Range;

use proptest::prelude::*;
use verbline_transport::block::{Blocks, LeaseError, ReadLease, WriteLease};

const LEN: usize = 24;

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

proptest! {
    #[test]
    fn a_lease_is_given_exactly_when_no_other_excludes_it(
        steps in prop::collection::vec((0..6u8, 0..=LEN, 0..=LEN), 1..60),
    ) {
        let block = Blocks::default().private(LEN).unwrap();
        let (mut readers, mut writers) = (Vec::<ReadLease>::new(), Vec::<WriteLease>::new());
        for (action, a, b) in steps {
            let range = a.min(b)..a.max(b);
            let read = readers.iter().any(|lease| overlap(&lease.range(), &range));
            let written = writers.iter().any(|lease| overlap(&lease.range(), &range));
            match action {
                0 => prop_assert_eq!(block.read(range).map(|new| readers.push(new)).is_err(), written),
                1 => {
                    let refused = block.write(range).map(|new| writers.push(new)).is_err();
                    prop_assert_eq!(refused, read || written);
                }
                2 => drop(readers.pop()),
                3 => drop(writers.pop()),
                4 => readers.extend(writers.pop().map(WriteLease::freeze)),
                _ => {
                    let front = writers.last_mut().map(|last| last.split_to(a % (last.len() + 1)));
                    writers.extend(front);
                }
            }
        }
        drop((readers, writers));
        prop_assert!(block.write(0..LEN).is_ok());
    }
}

#[test]
fn a_block_starts_zeroed_and_aligned_and_lives_as_long_as_its_bytes() {
    let blocks = Blocks::default();
    for (block, shareable) in [(blocks.private(5000), false), (blocks.shareable(5000), true)] {
        let block = block.unwrap();
        assert_eq!(block.is_shareable(), shareable);
        assert!(matches!(block.read(1..5001), Err(LeaseError::OutOfRange { .. })));
        let mut lease = block.write(0..5000).unwrap();
        assert!(lease.iter().all(|&byte| byte == 0) && lease.as_ptr().addr().is_multiple_of(4096));
        lease[4999] = 7;
        let tail = lease.freeze().into_bytes().slice(4000..);
        assert_eq!(block.write(0..1).unwrap_err(), LeaseError::InUse(0..1));
        drop(block);
        assert_eq!(tail[999], 7);
        assert_eq!(blocks.containing(&tail).map(|block| block.len()), Some(5000));
        assert!(blocks.containing(&[7; 1000]).is_none());
        assert!(Blocks::default().containing(&tail).is_none());
    }
}

#[test]
fn a_forgotten_lease_keeps_its_range() {
    let block = Blocks::default().private(10).unwrap();
    std::mem::forget(block.write(2..4).unwrap());
    assert!(block.read(3..5).is_err() && block.write(4..10).is_ok());
}

#[test]
fn a_block_that_cannot_exist_is_an_error() {
    for len in [usize::MAX, 1 << 60] {
        assert!(
            Blocks::default().private(len).is_err() && Blocks::default().shareable(len).is_err()
        );
    }
}
