//! On stderr: a bar on a terminal, and a line for each round in a log.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressStyle};

use crate::text::{say, warn};

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{elapsed_precise} [{bar:24}] {wide_msg}").expect("the template is sound");
        Self(
            ProgressBar::new(0)
                .with_style(style.progress_chars("=> "))
                .with_finish(indicatif::ProgressFinish::AndClear),
        )
    }

    pub fn begin(&self, title: impl Display) {
        match self.0.is_hidden() {
            true => say(format_args!("[{:4} s] {title}", self.0.elapsed().as_secs())),
            false => self.0.set_message(title.to_string()),
        }
    }

    pub fn expect(&self, replies: usize) {
        self.0.set_length(replies as u64);
        self.0.set_position(0);
    }

    pub fn advance(&self) {
        self.0.inc(1);
    }

    pub fn warn(&self, line: impl Display) {
        self.0.suspend(|| warn(line));
    }
}
