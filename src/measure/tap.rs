//! A loop's progress while it runs, in cells of equal time, for another thread to read.

use std::sync::mpsc::{self, Receiver, SyncSender};

use super::progress::Progress;

/// At 10 ms each, the reader may be away for well over a minute.
const CELLS_IN_WAITING: usize = 8192;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cell {
    pub messages: f64,
    /// The thread was held up, so the cell says nothing of the link.
    pub is_unsure: bool,
}

impl Cell {
    pub fn plus(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, is_unsure: self.is_unsure || other.is_unsure }
    }
}

/// Its reader must only poll. Sending then takes no lock, and makes no system call.
pub fn channel() -> (SyncSender<Cell>, Receiver<Cell>) {
    mpsc::sync_channel(CELLS_IN_WAITING)
}

/// Times are ticks since the threads started.
pub struct Tap {
    cells: SyncSender<Cell>,
    width: u64,
    /// So long a time without a completion is still the usual pace.
    quiet: u64,
    /// Where the open cell begins, and the messages until then.
    edge: (u64, f64),
    /// The last time for which the total is known, and that total.
    known: (u64, u64),
    last_look: u64,
    /// The reader had no room until then.
    blocked_until: u64,
}

impl Tap {
    pub fn new(cells: SyncSender<Cell>, width: u64, quiet: u64) -> Self {
        Self { cells, width, quiet, edge: (0, 0.0), known: (0, 0), last_look: 0, blocked_until: 0 }
    }

    /// After each look of `progress`. A link that has stopped gives empty cells while it stands still.
    #[inline]
    pub fn look(&mut self, progress: &Progress) {
        let before_the_poll = std::mem::replace(&mut self.last_look, progress.last_look());
        let timeline = &progress.timeline;
        let silent_until = if progress.has_recorded_all() { before_the_poll.saturating_sub(self.quiet) } else { 0 };
        let known = (timeline.end().max(silent_until).max(self.known.0), timeline.total());
        if known.0 < self.edge.0 + self.width || self.send_until(known, timeline.unsure_until()) {
            self.known = known;
        }
    }

    /// Says whether there was room for all.
    #[cold]
    fn send_until(&mut self, (time, total): (u64, u64), unsure_until: u64) -> bool {
        let per_tick = (total - self.known.1) as f64 / (time - self.known.0) as f64;
        while self.edge.0 + self.width <= time {
            let end = self.edge.0 + self.width;
            let by_then = (self.known.1 as f64 + (end - self.known.0) as f64 * per_tick).max(self.edge.1);
            let is_unsure = self.edge.0 < unsure_until.max(self.blocked_until);
            if self.cells.try_send(Cell { messages: by_then - self.edge.1, is_unsure }).is_err() {
                self.blocked_until = time;
                return false;
            }
            self.edge = (end, by_then);
        }
        true
    }
}
