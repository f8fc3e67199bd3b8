//! What a process printed last, which says why it ended or did not come up.

use std::collections::VecDeque;

/// Enough for a usage error with the hints that follow it.
const LINES: usize = 4;
const CHARACTERS_IN_A_LINE: usize = 300;

#[derive(Default)]
pub struct LastWords(VecDeque<String>);

impl LastWords {
    pub fn hear(&mut self, line: &str) {
        if !line.trim().is_empty() {
            self.0.push_back(line.trim().chars().take(CHARACTERS_IN_A_LINE).collect());
        }
        if self.0.len() > LINES {
            self.0.pop_front();
        }
    }

    /// `reason`, followed by the words if there are any.
    pub fn after(&self, reason: &str) -> String {
        let words = Vec::from(self.0.clone()).join(" | ");
        if words.is_empty() { reason.into() } else { format!("{reason}: {words}") }
    }
}
