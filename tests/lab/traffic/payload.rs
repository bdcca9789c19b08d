//! Numbered messages that show any damage.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::{Buf, BufMut, Bytes};

/// Inline, one packet, and several packets on both RC and UD.
const FILLER_LENS: [usize; 7] = [0, 16, 200, 0, 1000, 16, 9000];

/// The checksum covers `flow`, so a message that reaches another flow counts as damaged.
pub fn seal(flow: &str, number: u64) -> Bytes {
    seal_up_to(usize::MAX, flow, number)
}

pub fn seal_up_to(longest_filler: usize, flow: &str, number: u64) -> Bytes {
    let mut message = vec![0; FILLER_LENS[number as usize % FILLER_LENS.len()].min(longest_filler)];
    fastrand::Rng::with_seed(number).fill(&mut message);
    message.put_u64(number);
    message.put_u64(checksum(flow, &message));
    message.into()
}

/// The number of a message, which must be intact.
pub fn unseal(flow: &str, message: &[u8]) -> u64 {
    let (covered, mut sum) = message.split_at(message.len() - 8);
    assert_eq!(sum.get_u64(), checksum(flow, covered), "a message of {flow} is damaged");
    (&covered[covered.len() - 8..]).get_u64()
}

fn checksum(flow: &str, bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    (flow, bytes).hash(&mut hasher);
    hasher.finish()
}
