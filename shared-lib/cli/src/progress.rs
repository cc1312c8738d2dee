//! A progress bar for long work. It shows only on a terminal, and is cleared when it is dropped.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub struct Progress(ProgressBar);

impl Progress {
    pub fn of(things: &'static str) -> Self {
        let style = ProgressStyle::with_template(
            "{wide_bar} {human_pos} of about {human_len} {msg}, {eta}",
        );
        let bar = ProgressBar::new(0).with_style(style.expect("the template is sound"));
        Self(bar.with_message(things).with_finish(ProgressFinish::AndClear))
    }

    pub fn show(&self, done: u64, expected: u64) {
        self.0.set_length(expected.max(done));
        self.0.set_position(done);
    }
}
