//! Every interleaving of the ring and its wake-up, under the C++ memory model.

use loom::sync::Arc;
use loom::thread;

use super::atomic::{AtomicU64, Ordering, fence};
use super::bell::{Bell, Class, Sleep, SleepNumber};
use super::ring::{Reader, Ring, Writer};

#[derive(Default)]
struct Shared {
    ring: Ring,
    bell: Bell,
    sleep: Sleep,
    lent: AtomicU64,
}

fn spawn<T: 'static>(
    shared: &Arc<Shared>,
    work: impl FnOnce(&Shared) -> T + 'static,
) -> thread::JoinHandle<T> {
    let shared = Arc::clone(shared);
    thread::spawn(move || work(&shared))
}

fn wakes(shared: &Shared, dormant: Option<Class>) -> bool {
    dormant.into_iter().for_each(|class| shared.bell.ring(class));
    shared.sleep.interrupt(&mut SleepNumber::default(), || true)
}

fn fall_asleep(shared: &Shared) -> bool {
    shared.sleep.begin(SleepNumber(1));
    shared.bell.is_quiet()
}

/// Returns whether the writer would wake the reader.
fn write_and_ring(shared: &Shared) -> bool {
    Writer::default().write(&shared.ring, 1, &[1]);
    wakes(shared, Writer::dormant_reader(&shared.ring))
}

#[test]
fn records_and_refusals_cross_a_wrap_whole_and_in_order() {
    loom::model(|| {
        let shared = Arc::new(Shared::default());
        let reading = spawn(&shared, |Shared { ring, .. }| {
            let mut reader = Reader::default();
            for expected in 1..=3 {
                let record = loop {
                    match reader.peek(ring) {
                        Some(record) => break record,
                        None => thread::yield_now(),
                    }
                };
                assert_eq!((record.label, record.body), (expected, [expected]));
                if expected == 1 {
                    reader.refuse(ring, 9);
                }
                reader.advance();
                reader.acknowledge(ring);
            }
        });
        let mut writer = Writer::default();
        let first = writer.write(&shared.ring, 1, &[1]);
        writer.write(&shared.ring, 2, &[2]);
        let mut refusals = Vec::new();
        while writer.room() == 0 {
            thread::yield_now();
            writer.refresh(&shared.ring, |at, reason| refusals.push((at, reason))).unwrap();
        }
        assert_eq!(refusals, [(first, 9)]);
        writer.write(&shared.ring, 3, &[3]);
        reading.join().unwrap();
    });
}

#[test]
fn a_reader_that_sleeps_through_a_record_is_woken() {
    loom::model(|| {
        let shared = Arc::new(Shared::default());
        let writing = spawn(&shared, write_and_ring);
        let slept = fall_asleep(&shared) && !Reader::default().has_record(&shared.ring);
        assert!(writing.join().unwrap() || !slept);
    });
}

#[test]
fn a_record_on_a_dormant_ring_rings_its_class_and_wakes_the_sleeper() {
    loom::model(|| {
        let (shared, class, reader) =
            (Arc::new(Shared::default()), Class::of(5), Reader::default());
        let writing = spawn(&shared, write_and_ring);
        let dormant = reader.go_dormant(&shared.ring, class);
        let slept = dormant && fall_asleep(&shared);
        assert!(writing.join().unwrap() || !slept);
        assert!(!dormant || class.rang_in(shared.bell.answer()));
    });
}

#[test]
fn a_writer_that_sleeps_through_a_receipt_is_woken() {
    loom::model(|| {
        let (shared, mut writer) = (Arc::new(Shared::default()), Writer::default());
        writer.write(&shared.ring, 1, &[1]);
        let reading = spawn(&shared, |shared| {
            let mut reader = Reader::default();
            reader.advance();
            reader.acknowledge(&shared.ring);
            fence(Ordering::SeqCst);
            wakes(shared, None)
        });
        let slept = fall_asleep(&shared) && !writer.has_news(&shared.ring);
        assert!(reading.join().unwrap() || !slept);
    });
}

#[test]
fn a_writer_that_has_ended_one_sleep_does_not_miss_the_next() {
    loom::model(|| {
        let shared = Arc::new(Shared::default());
        assert!(fall_asleep(&shared));
        let writing = spawn(&shared, |shared| {
            Writer::default().write(&shared.ring, 1, &[1]);
            assert_eq!(Writer::dormant_reader(&shared.ring), None);
            shared.sleep.interrupt(&mut SleepNumber(1), || true)
        });
        shared.sleep.end();
        shared.sleep.begin(SleepNumber(2));
        let slept = !Reader::default().has_record(&shared.ring);
        assert!(writing.join().unwrap() || !slept);
    });
}

#[test]
fn a_buffer_reused_after_withdrawal_is_never_taken_for_the_message() {
    loom::model(|| {
        let (shared, mut writer) = (Arc::new(Shared::default()), Writer::default());
        shared.lent.store(7, Ordering::Relaxed);
        let position = writer.write(&shared.ring, 1, &[0]);
        let reading = spawn(&shared, |shared| {
            let reader = Reader::default();
            reader.peek(&shared.ring).expect("it was written before this thread began");
            let copy = shared.lent.load(Ordering::Relaxed);
            assert!(!reader.still_stands(&shared.ring) || copy == 7);
        });
        writer.withdraw(&shared.ring, position);
        shared.lent.store(8, Ordering::Relaxed);
        reading.join().unwrap();
    });
}
