//! This module shows a move's progress: as a bar on a terminal, and otherwise as an occasional line.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish};

use super::{printable, progress_style, remark};

const LINE_INTERVAL: Duration = Duration::from_secs(10);

pub struct MoveBar {
    bar: ProgressBar,
    last_line: Option<Instant>,
}

impl Default for MoveBar {
    fn default() -> Self {
        let bar = ProgressBar::new(1).with_style(progress_style("{bar:20} {msg}"));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), last_line: None }
    }
}

impl MoveBar {
    pub fn show(&mut self, left_bytes: u64, total_bytes: u64, text: &str) {
        self.bar.set_length(total_bytes.max(1));
        self.bar.set_position(total_bytes.saturating_sub(left_bytes));
        self.bar.set_message(printable(text));
        if self.bar.is_hidden() && self.last_line.is_none_or(|at| at.elapsed() > LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            remark(text);
        }
    }
}
