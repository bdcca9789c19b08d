//! Runs a fuzz target as a unit test, where it can reach private parsers: on seeded bytes under
//! `cargo test`, and under libFuzzer when `transport/fuzz/run` has built it.

use std::ffi::{CString, c_char, c_int};
use std::panic::{catch_unwind, resume_unwind};
use std::sync::OnceLock;

use arbitrary::unstructured::Int;
use arbitrary::{Arbitrary, Unstructured};

const LONGEST_SEEDED_INPUT: usize = 2048;

/// The choices that a target makes. Once they are used up, each is the least or first on offer.
pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    /// Whether any choice is left.
    pub fn has_more(&self) -> bool {
        !self.0.is_empty()
    }

    /// Any value of its type.
    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    /// A number in the range.
    pub fn within<T: Int>(&mut self, range: std::ops::RangeInclusive<T>) -> T {
        self.0.int_in_range(range).expect("it cannot fail")
    }

    /// True once in so many times.
    pub fn one_in(&mut self, times: u8) -> bool {
        self.within(1..=times) == times
    }

    /// One of the choices.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..=choices.len() - 1)].clone()
    }

    /// Mostly a number at or beside one of the limits, which random bits would never hit.
    pub fn near(&mut self, limits: &[u64]) -> u64 {
        match self.one_in(8) {
            true => self.any(),
            false => self.pick(limits).wrapping_add_signed(self.pick(&[0, 0, 1, -1])),
        }
    }

    /// Up to so many bytes.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.within(0..=most).min(self.0.len());
        self.0.bytes(len).expect("that many are left")
    }

    /// Changes one of the bytes, cuts them short or adds some.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        let place = self.within(0..=bytes.len());
        match (self.within(0..=3), bytes.get_mut(place)) {
            (0, Some(_)) => bytes.truncate(place),
            (1 | 2, Some(byte)) => *byte ^= self.within(1..=u8::MAX),
            _ => drop(bytes.splice(place..place, [&[self.any()], self.bytes(8)].concat())),
        }
    }
}

/// The most bytes that `work` holds on the heap at once, on this thread.
pub fn heap_held_by(work: impl FnOnce()) -> u64 {
    allocation_counter::measure(work).bytes_max
}

/// A function that panics if it finds a fault, and what it may use.
#[derive(Clone, Copy)]
pub struct Target {
    /// Takes one input.
    pub run: fn(&mut Input<'_>),
    /// How many seeded inputs `cargo test` gives it.
    pub seeds: u64,
    /// The most bytes that one run may hold on the heap.
    pub heap: u64,
}

impl Target {
    fn check(self, bytes: &[u8]) {
        let held = heap_held_by(|| (self.run)(&mut Input(Unstructured::new(bytes))));
        assert!(held <= self.heap, "{held} bytes were held, and {} are allowed", self.heap);
    }

    /// Runs its seeds, or only the one that `VERBLINE_SEED` names.
    pub fn seeded(self) {
        let chosen = std::env::var("VERBLINE_SEED").ok();
        let chosen = chosen.map(|seed| seed.parse().expect("VERBLINE_SEED is a whole number"));
        for seed in chosen.map_or(0..=self.seeds - 1, |seed| seed..=seed) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bytes = vec![0; random.usize(..=LONGEST_SEEDED_INPUT)];
            random.fill(&mut bytes);
            if let Err(panic) = catch_unwind(|| self.check(&bytes)) {
                eprintln!("replay this input with VERBLINE_SEED={seed}");
                resume_unwind(panic);
            }
        }
    }

    /// Hands the process to libFuzzer, with one argument from each line of `VERBLINE_FUZZ`.
    // Inlined, so that only a test that calls it needs libFuzzer to link.
    #[inline(always)]
    pub fn guided(self) {
        type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;
        unsafe extern "C" {
            fn LLVMFuzzerRunDriver(_: &mut c_int, _: &mut *mut *mut c_char, _: Callback) -> c_int;
        }
        let mut arguments = self.prepare();
        let (mut count, mut start) = (arguments.len() as c_int - 1, arguments.as_mut_ptr());
        // SAFETY: these are that many C strings and a null, which outlive the call.
        assert_eq!(unsafe { LLVMFuzzerRunDriver(&mut count, &mut start, take_input) }, 0);
    }

    fn prepare(self) -> Vec<*mut c_char> {
        assert!(GUIDED.set(self).is_ok(), "libFuzzer takes one target in each process");
        // libFuzzer notices a hang only if its alarm reaches this thread, so the script starts the
        // process with that signal blocked.
        // SAFETY: zeroes are an empty set, which outlives the calls.
        unsafe {
            let mut alarm = std::mem::zeroed();
            libc::sigaddset(&mut alarm, libc::SIGALRM);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &alarm, std::ptr::null_mut());
        }
        let arguments = std::env::var("VERBLINE_FUZZ").unwrap_or_default();
        let arguments = ["fuzz"].into_iter().chain(arguments.lines());
        let arguments = arguments.map(|each| CString::new(each).expect("no NUL").into_raw());
        arguments.chain([std::ptr::null_mut()]).collect()
    }
}

static GUIDED: OnceLock<Target> = OnceLock::new();

/// A panic cannot leave it and so aborts, at which libFuzzer saves the input.
unsafe extern "C" fn take_input(start: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer lends that many bytes, at an address that is never null.
    let bytes = unsafe { std::slice::from_raw_parts(start, len) };
    GUIDED.get().expect("it is set before libFuzzer starts").check(bytes);
    0
}

/// Defines a test from its name and the fields of a [`Target`].
#[macro_export]
macro_rules! target {
    ($name:ident, $($fields:tt)*) => {
        #[test]
        fn $name() {
            let target = $crate::Target { $($fields)* };
            #[cfg(fuzzing)]
            target.guided();
            #[cfg(not(fuzzing))]
            target.seeded();
        }
    };
}
