//! Payloads that say what they are, so that their receiver can check every byte.

use std::sync::LazyLock;

use fastrand::Rng;
use verbline::Bytes;

const HEAD_LEN: usize = 12;
const LONGEST: usize = 1_200_000;
/// A prime, so that payloads seldom begin at the same place in the noise.
const OFFSETS: usize = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; LONGEST + OFFSETS];
    Rng::with_seed(0).fill(&mut noise);
    noise
});

/// What a payload belongs to, and its place there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub owner: usize,
    pub sequence: u64,
}

impl Label {
    pub fn payload(self, len: usize) -> Bytes {
        let head = [self.owner as u32, self.sequence as u32, len as u32].map(u32::to_le_bytes);
        [head.as_flattened(), self.body(len)].concat().into()
    }

    /// Panics unless `payload` is whole and intact.
    pub fn of(payload: &[u8]) -> Self {
        let (head, body) = payload.split_at(HEAD_LEN);
        let [owner, sequence, len] =
            [0, 1, 2].map(|at| u32::from_le_bytes(head.as_chunks().0[at]) as usize);
        let label = Self { owner, sequence: sequence as u64 };
        assert!(len == payload.len() && body == label.body(len), "{label:?} is corrupt");
        label
    }

    fn body(self, len: usize) -> &'static [u8] {
        &NOISE[(self.owner * 7919 + self.sequence as usize * 31) % OFFSETS..][..len - HEAD_LEN]
    }
}

/// Mostly inline or one packet; sometimes fragments, more than a window, or a rendezvous.
pub fn any_len(rng: &mut Rng) -> usize {
    match rng.u32(..1000) {
        0..700 => rng.usize(HEAD_LEN..200),
        700..940 => rng.usize(200..9000),
        940..994 => rng.usize(9000..40_000),
        994..996 => rng.usize(250_000..280_000),
        996..999 => rng.usize(512 << 10..600_000),
        _ => rng.usize(1 << 20..LONGEST),
    }
}

/// What fits a datagram on every host.
pub fn short_len(rng: &mut Rng) -> usize {
    rng.usize(HEAD_LEN..900)
}

/// How a payload of this length travels.
pub fn class(len: usize) -> &'static str {
    match len {
        ..9000 => "short",
        9000..0x8_0000 => "fragmented",
        _ => "long",
    }
}
