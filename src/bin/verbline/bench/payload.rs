//! The measured messages: writing them, reading them and, with `--verify`, checking them.
//!
//! A verified message's bytes follow from its number and their offset, so it needs no header, and
//! one that is damaged, missing, repeated or overtaken does not match what is expected next.

use std::hint::black_box;

use verbline::{SendError, Worker};

use super::control::Plan;
use super::layer::Layer;
use crate::failure::{Failure, Result};

/// How far either way a wrong message is looked for, to say whether it is merely out of place.
const NEIGHBOURS: u64 = 1024;

pub struct Source<L> {
    pub layer: L,
    buffer: Vec<u8>,
    verify: bool,
    pub sent: u64,
}

impl<L: Layer> Source<L> {
    pub fn new(layer: L, plan: Plan) -> Self {
        // Written now, since untouched pages would all be the kernel's one page of zeros.
        let mut buffer = vec![0; plan.size];
        fill(0, &mut buffer);
        Self { layer, buffer, verify: plan.verify, sent: 0 }
    }

    /// Sends until `total` have been sent in all. False if the connection took fewer; an event
    /// follows, whether it is full or closed.
    #[inline(always)]
    pub fn send_until(&mut self, worker: &mut Worker, total: u64) -> Result<bool> {
        while self.sent < total {
            if !self.send_one(worker)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// False if the connection did not take it.
    #[inline(always)]
    pub fn send_one(&mut self, worker: &mut Worker) -> Result<bool> {
        let outcome = match self.verify {
            false => self.layer.send(worker, self.sent, &self.buffer),
            true => self.send_numbered(worker),
        };
        match outcome {
            Ok(()) => self.sent += 1,
            Err(SendError::Full | SendError::Closed) => return Ok(false),
            Err(error) => return Err(Failure::new(error)),
        }
        Ok(true)
    }

    #[inline(never)]
    fn send_numbered(&mut self, worker: &mut Worker) -> Result<(), SendError> {
        self.layer.send_numbered(worker, self.sent, &mut self.buffer)
    }
}

pub struct Sink {
    verify: bool,
    pub received: u64,
}

impl Sink {
    pub fn new(plan: Plan) -> Self {
        Self { verify: plan.verify, received: 0 }
    }

    /// Takes the next in order.
    #[inline(always)]
    pub fn take(&mut self, payload: &[u8]) -> Result<()> {
        self.take_numbered(self.received, payload)
    }

    /// Reads every byte, as an application would.
    #[inline(always)]
    pub fn take_numbered(&mut self, number: u64, payload: &[u8]) -> Result<()> {
        if self.verify {
            verify(number, payload)?;
        } else {
            black_box(checksum(payload));
        }
        self.received += 1;
        Ok(())
    }

    /// Catches what the bytes cannot show: a loss at the end, or among empty messages.
    pub fn confirm(&self, sent: u64) -> Result<()> {
        if self.received != sent {
            return Err(Failure::new(format!("{} of {sent} messages arrived", self.received)));
        }
        Ok(())
    }
}

/// In lanes, so that it is little more than loads and xors.
#[inline(always)]
fn checksum(payload: &[u8]) -> [u64; 4] {
    let mut lanes = [0; 4];
    let mut fold = |block: &[u8]| {
        for (index, &word) in block.as_chunks().0.iter().enumerate() {
            lanes[index % 4] ^= u64::from_ne_bytes(word);
        }
    };
    // One block needs none of the loops, whose set-up would cost more than reading it.
    if let ([block], []) = payload.as_chunks::<32>() {
        fold(block);
        return lanes;
    }
    let (long, rest) = payload.as_chunks::<256>();
    let (short, tail) = rest.as_chunks::<32>();
    long.iter().for_each(|block| fold(block));
    short.iter().for_each(|block| fold(block));
    if !tail.is_empty() {
        fold(tail);
        lanes[0] ^= u64::from(tail.as_chunks::<8>().1.iter().fold(0, |sum, byte| sum ^ byte));
    }
    lanes
}

/// Both factors are odd, so even the first byte repeats only after 256 messages or words.
fn word(number: u64, index: usize) -> [u8; 8] {
    let start = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    start.wrapping_add((index as u64).wrapping_mul(0xd1b5_4a32_d192_ed03)).to_le_bytes()
}

pub fn fill(number: u64, payload: &mut [u8]) {
    let (words, tail) = payload.as_chunks_mut();
    for (index, bytes) in words.iter_mut().enumerate() {
        *bytes = word(number, index);
    }
    tail.copy_from_slice(&word(number, words.len())[..tail.len()]);
}

fn matches(number: u64, payload: &[u8]) -> bool {
    let (words, tail) = payload.as_chunks();
    words.iter().enumerate().all(|(index, bytes)| *bytes == word(number, index))
        && word(number, words.len()).starts_with(tail)
}

#[inline(never)]
fn verify(number: u64, payload: &[u8]) -> Result<()> {
    if matches(number, payload) {
        return Ok(());
    }
    // Any few bytes resemble some neighbour.
    let mut neighbours = number.saturating_sub(NEIGHBOURS)..number.saturating_add(NEIGHBOURS);
    let cause = match neighbours.find(|&other| payload.len() >= 4 && matches(other, payload)) {
        Some(other) => format!("message {other} arrived when {number} was next"),
        None => {
            let right = |&(at, &byte): &(usize, &u8)| byte == word(number, at / 8)[at % 8];
            let offset = payload.iter().enumerate().take_while(right).count();
            format!("message {number} is wrong at byte {offset} of {}", payload.len())
        }
    };
    Err(Failure::new(format!("verification failed: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::super::control::Answer;
    use super::*;

    fn message(number: u64, size: usize) -> Vec<u8> {
        let mut payload = vec![0; size];
        fill(number, &mut payload);
        payload
    }

    /// What the receiver makes of these messages, when four were sent.
    fn verdict(messages: &[Vec<u8>]) -> Result<(), String> {
        let mut sink = Sink::new(Plan { size: 0, verify: true, answer: Answer::Nothing });
        let taken = messages.iter().try_for_each(|payload| sink.take(payload));
        taken.and_then(|()| sink.confirm(4)).map_err(|failure| failure.to_string())
    }

    fn verdict_on(order: &[u64], size: usize) -> Result<(), String> {
        verdict(&order.iter().map(|&number| message(number, size)).collect::<Vec<_>>())
    }

    #[test]
    fn intact_messages_in_order_pass() {
        for size in 0..40 {
            assert_eq!(verdict_on(&[0, 1, 2, 3], size), Ok(()));
        }
    }

    #[test]
    fn a_flipped_bit_is_found_at_any_offset() {
        for size in [1, 7, 8, 45] {
            for offset in 0..size {
                let mut messages = [0, 1, 2, 3].map(|number| message(number, size));
                messages[2][offset] ^= 0x10;
                let expected = format!("message 2 is wrong at byte {offset} of {size}");
                assert_eq!(verdict(&messages), Err(format!("verification failed: {expected}")));
            }
        }
    }

    #[test]
    fn swapped_fragments_are_found() {
        let mut messages = [0, 1, 2, 3].map(|number| message(number, 8192));
        messages[1].rotate_left(4096);
        assert!(verdict(&messages).unwrap_err().contains("message 1 is wrong"));
    }

    #[test]
    fn a_missing_repeated_or_overtaken_message_is_found() {
        for order in [&[0, 2, 3][..], &[0, 0, 2, 3], &[0, 2, 1, 3]] {
            let expected = format!("message {} arrived when 1 was next", order[1]);
            assert!(verdict_on(order, 32).unwrap_err().ends_with(&expected));
            assert!(verdict_on(order, 1).is_err());
        }
    }

    #[test]
    fn a_loss_at_the_end_or_among_empty_messages_is_found() {
        assert_eq!(verdict_on(&[0, 1, 2], 32).unwrap_err(), "3 of 4 messages arrived");
        assert_eq!(verdict_on(&[0, 2, 3], 0).unwrap_err(), "3 of 4 messages arrived");
    }

    #[test]
    fn an_unverified_message_is_still_read_in_full() {
        for (size, offset) in
            [32, 301].into_iter().flat_map(|size| (0..size).map(move |at| (size, at)))
        {
            let mut payload = vec![0; size];
            payload[offset] = 1;
            assert_ne!(checksum(&payload), [0; 4]);
        }
    }
}
