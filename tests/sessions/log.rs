//! All that the library logs in this process, at every level.

use std::fmt::{Debug, Write};
use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

static TEXT: Mutex<String> = Mutex::new(String::new());
static GREW: Condvar = Condvar::new();

struct Capture;

fn write(field: &Field, value: &dyn Debug) {
    writeln!(TEXT.lock(), "{field}={value:?}").unwrap();
    GREW.notify_all();
}

impl Subscriber for Capture {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        span.record(&mut write);
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, values: &Record<'_>) {
        values.record(&mut write);
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap()
        });
        writeln!(TEXT.lock(), "{line}").unwrap();
        GREW.notify_all();
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

pub fn capture() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| tracing::subscriber::set_global_default(Capture).unwrap());
}

/// The whole log, once it has these words.
pub fn with(words: &str) -> String {
    let (mut text, deadline) = (TEXT.lock(), Instant::now() + Duration::from_secs(60));
    while !text.contains(words) {
        assert!(!GREW.wait_until(&mut text, deadline).timed_out(), "no {words:?} in {text}");
    }
    text.clone()
}
