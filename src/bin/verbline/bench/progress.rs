//! A progress bar on stderr, if that is a terminal. It has no thread, and draws only when told.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::units;

const STEPS: u64 = 1000;

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(size: usize) -> Self {
        let style = ProgressStyle::with_template("{msg:>10} [{bar:40}] {percent:>3}%")
            .expect("the template is valid")
            .progress_chars("=> ");
        let bar = ProgressBar::new(STEPS).with_style(style).with_finish(ProgressFinish::AndClear);
        bar.set_message(units::bytes(size));
        Self(bar)
    }

    pub fn is_visible(&self) -> bool {
        !self.0.is_hidden()
    }

    pub fn show(&self, fraction: f64) {
        self.0.set_position((fraction.min(1.0) * STEPS as f64) as u64);
    }
}
