//! Turns a thread's completion counts into cells, which are short slices of time.
//!
//! A completion has no timestamp of its own, only the time of the poll that found it. After a gap in polling, a backlog
//! comes out of the completion queue faster than it went in, so a count is trusted only once the queue has been
//! drained. Messages are assumed to complete evenly between two trusted counts.

use std::ops::Range;

use std::time::Duration;

use plan::FlowSpec;

use super::cells::{Cell, CellWriter};
use super::clock::Clock;
use super::send_window::SendWindow;
use super::series::{LONG_SILENCE, cell_width};
use super::task::{Report, Stopwatch};

/// If a turn lasts over this many long gaps, it is unknown when in the turn the poll happened, even if the thread kept
/// its CPU.
const LONGEST_PROMPT_TURN: u64 = 10;
/// A late count changes the rate on either side of it by at most one part in this many.
const LATE_SPACING: u64 = 10;

/// What a meter must know of its flow. Times are ticks.
#[derive(Clone, Default)]
pub struct Shape {
    /// The width of a cell.
    pub grid: u64,
    /// Queue pairs that share a link complete in bursts of this many messages, so counts are taken that far apart.
    pub burst: u64,
    /// A longer time without a completion is a stall, and no messages are attributed to it. 0 means unknown.
    pub quiet: u64,
    /// A stall that is still going on is recorded only once it is this long, since an interrupted peer also falls
    /// silent.
    pub long_silence: u64,
    pub round_trip: u64,
    /// Of the requests in flight, this many may be on the wire or unsignalled while the send queues are empty.
    pub slack: u64,
    /// Under a rate limit, the pacer makes up for a gap in polling of up to this length.
    pub catch_up: u64,
    /// Other threads post to the same link, so this thread's share during a gap need not have been even.
    pub shares_link: bool,
}

impl Shape {
    /// The shape for a sender with `queues` queue pairs, of which `turns` post at once. Each message takes `pace`
    /// ticks.
    pub fn of(spec: &FlowSpec, window: &SendWindow, (queues, turns): (u64, u64), pace: f64, clock: Clock) -> Self {
        let round_trip = (clock.ticks(Duration::from_secs(1)) as f64 * window.pace.round_trip) as u64;
        let partly_sent = queues * u64::from(window.batching.signal_every);
        let quiet = ((2.0 * partly_sent as f64 * pace) as u64).saturating_add(round_trip);
        Self {
            grid: clock.ticks(cell_width(spec)),
            burst: turns * u64::from(window.batching.signal_every),
            quiet,
            long_silence: clock.ticks(LONG_SILENCE).saturating_add(quiet),
            round_trip,
            slack: ((round_trip as f64 / pace) as u64).saturating_add(partly_sent - queues),
            catch_up: 0,
            shares_link: false,
        }
    }
}

/// A count of messages, and the time at which it was reached.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Count {
    pub time: u64,
    pub total: u64,
}

/// The meter's state just before a gap in polling.
#[derive(Clone, Copy, Default)]
struct Backlog {
    /// When the first gap began, if the thread has not caught up between several.
    first_gap: u64,
    since: u64,
    total: u64,
    in_flight: u64,
    off_cpu: u64,
    /// Of those in flight, this many may have been posted only after the gap.
    posted_late: u64,
    /// The longest turn since then that was not prompt, or 0.
    longest_late_turn: u64,
}

/// Times are ticks since the threads started.
pub struct Meter {
    shape: Shape,
    cells: Option<CellWriter>,
    /// The last poll, and the requests in flight after it.
    polled: Count,
    in_flight: u64,
    last_completion: u64,
    /// The thread's total time off its CPU, as of the last gap.
    off_cpu: u64,
    backlog: Option<Backlog>,
    /// The last trusted count, and the last count that was recorded into cells.
    trusted: Count,
    recorded: Count,
    /// The last count from a turn that was not prompt.
    late: Count,
    /// A late count that waits to be trusted, with the time at which that wait ends.
    candidate: Option<(Count, u64)>,
    /// The measured time. Its start and its end are each `u64::MAX` until they are known.
    window: Range<u64>,
    /// The message count at the window's start, once the recorded counts have reached that time.
    opening_total: Option<f64>,
    /// The start of the current cell with the message count at that time, and the end of that cell.
    edge: (u64, f64),
    next_edge: u64,
    origin: u64,
    /// The latest period whose rate was lowered by queues that ran empty, and the ticks that earlier such periods add
    /// to the current cell.
    starving: Range<u64>,
    cell_starved: u64,
    /// The time off the CPU with empty queues, and the end of the last such gap.
    starved: u64,
    starved_until: u64,
}

fn overlap(a: &Range<u64>, b: Range<u64>) -> u64 {
    a.end.min(b.end).saturating_sub(a.start.max(b.start))
}

impl Meter {
    /// Creates a meter whose window is not yet open.
    pub fn new(mut shape: Shape, cells: Option<CellWriter>) -> Self {
        shape.quiet = if shape.quiet == 0 { u64::MAX / 2 } else { shape.quiet };
        Self {
            shape,
            cells,
            polled: Count::default(),
            in_flight: 0,
            last_completion: 0,
            off_cpu: 0,
            backlog: None,
            trusted: Count::default(),
            recorded: Count::default(),
            late: Count::default(),
            candidate: None,
            window: u64::MAX..u64::MAX,
            opening_total: None,
            edge: (0, 0.0),
            next_edge: u64::MAX,
            origin: 0,
            starving: 0..0,
            cell_starved: 0,
            starved: 0,
            starved_until: 0,
        }
    }

    /// Starts counting from `first`. If the window opened long before that, the delay is recorded as starved time.
    pub fn begin(&mut self, first: Count, in_flight: u64, watch: &Stopwatch) {
        (self.trusted, self.recorded, self.polled) = (first, first, first);
        (self.in_flight, self.off_cpu) = (in_flight, watch.off_cpu);
        if first.time.saturating_sub(self.window.start) > watch.long_gap {
            (self.starving, self.starved) = (0..first.time, overlap(&self.window, 0..first.time));
        }
    }

    /// Notes that the thread was descheduled while it first filled the queues, so all requests in flight may have been
    /// posted only now.
    pub fn note_late_fill(&mut self, watch: &Stopwatch) {
        let in_flight = std::mem::take(&mut self.in_flight);
        self.look(watch, self.polled.total, in_flight, || true);
    }

    /// Measures exactly this time.
    pub fn fix_window(&mut self, window: Range<u64>) {
        (self.origin, self.next_edge, self.window) = (window.start, window.start, window);
    }

    /// Opens the window at the last trusted count, or at `time` if nothing has completed since.
    pub fn open(&mut self, time: u64) {
        self.record(Count { time: time.max(self.trusted.time), ..self.trusted });
        self.window.start = self.recorded.time;
        self.begin_cell(self.recorded.time, self.recorded.total as f64);
    }

    /// Ends the window at the last trusted or late count, unless it has ended. Nothing follows that count in the
    /// window, so a late one makes no peak.
    pub fn close(&mut self) {
        if let Some(late) = self.newer_late_count() {
            self.trust(0, late);
        }
        self.record(self.trusted);
        let Count { time, total } = self.recorded;
        if self.opening_total.is_some() && time < self.window.end {
            self.window.end = time;
            if time > self.edge.0 || total as f64 > self.edge.1 {
                self.cut_cell(time, total as f64);
            }
        }
        (self.next_edge, self.cells) = (u64::MAX, None);
    }

    /// Closes the window after the last poll. A backlog is counted only if the polls have `found_all` of it, since a
    /// part would lower the last rate.
    pub fn finish(&mut self, found_all: bool) -> Report {
        if found_all && self.polled.total > self.trusted.total {
            self.trust(self.trusted.time, Count { time: self.last_completion, ..self.polled });
        }
        self.close();
        Report {
            window: self.opening_total.map(|_| self.window.clone()),
            messages: self.opening_total.map_or(0.0, |opening| self.edge.1 - opening),
            starved: self.starved,
            ..Report::default()
        }
    }

    pub fn opened(&self) -> u64 {
        self.window.start
    }

    pub fn trusted(&self) -> Count {
        self.trusted
    }

    /// The count at which the window would close, if it cuts no burst in two.
    pub fn end_of_burst(&self) -> Option<Count> {
        match self.newer_late_count() {
            Some(late) => (late.total - self.recorded.total >= self.shape.burst).then_some(late),
            None => (self.trusted == self.recorded).then_some(self.trusted),
        }
    }

    /// The last late count, unless a trusted one has overtaken it.
    fn newer_late_count(&self) -> Option<Count> {
        (self.late.total > self.trusted.total).then_some(self.late)
    }

    pub fn is_behind(&self) -> bool {
        self.backlog.is_some()
    }

    /// Records a poll: `total` messages have completed, and `in_flight` more are posted. `watch` must just have been
    /// read.
    #[inline]
    pub fn look(&mut self, watch: &Stopwatch, total: u64, in_flight: u64, is_drained: impl FnOnce() -> bool) {
        let (now, before) = (Count { time: watch.now, total }, self.polled);
        if now.time - before.time > watch.long_gap || self.backlog.is_some() {
            self.catch_up(watch, now, in_flight, is_drained());
        } else {
            self.count(now);
        }
        (self.polled, self.in_flight) = (now, in_flight);
    }

    /// Records a count that is known to include no backlog.
    #[inline]
    pub fn count(&mut self, now: Count) {
        let before = std::mem::replace(&mut self.polled, now);
        if now.total > before.total {
            self.trust(before.time, now);
        } else if before.time - self.trusted.time > self.shape.long_silence {
            self.record_stall(before.time);
        }
    }

    #[cold]
    fn catch_up(&mut self, watch: &Stopwatch, now: Count, in_flight: u64, is_drained: bool) {
        let turn = watch.now - watch.previous;
        let lost_in_turn = if turn > watch.long_gap { watch.off_cpu_in_gap } else { 0 };
        let is_late = lost_in_turn > watch.long_gap || turn > LONGEST_PROMPT_TURN * watch.long_gap;
        let late_turn = if is_late { turn } else { 0 };

        let Self { polled: Count { time: since, total }, off_cpu, .. } = *self;
        let fresh =
            Backlog { first_gap: since, since, total, in_flight: self.in_flight, off_cpu, ..Backlog::default() };
        let backlog = self.backlog.get_or_insert(fresh);
        backlog.longest_late_turn = backlog.longest_late_turn.max(late_turn);
        let backlog = *backlog;
        self.off_cpu = watch.off_cpu;
        self.last_completion = if now.total > total { now.time } else { self.last_completion };
        let found = now.total - backlog.total;
        if !is_drained && found < backlog.in_flight {
            return;
        }

        let ran_empty = self.note_gap(backlog, now.time, found, watch);
        // If nothing was completing even before the gap, the link had stalled, so the backlog is not spread over that
        // time.
        let silence =
            if backlog.total == self.trusted.total { backlog.since.saturating_sub(self.trusted.time) } else { 0 };
        if silence > if found > 0 { self.shape.quiet } else { self.shape.long_silence } {
            self.record_stall(backlog.since);
        }
        // The thread may have lost its CPU after this poll, and then the backlog is still to come. If the queue is not
        // drained, an earlier turn may have added to it too.
        let uncertainty = if is_drained { late_turn } else { backlog.longest_late_turn };
        let (count, untrusted) = (Count { time: self.last_completion, ..now }, now.total - self.trusted.total);
        if untrusted > 0 && (uncertainty == 0 || found == 0) {
            self.trust(0, count);
        } else if untrusted > 0 && untrusted >= backlog.in_flight {
            self.take_late(count, uncertainty);
        }
        self.backlog = (uncertainty > 0).then_some(Backlog {
            first_gap: if found > 0 { backlog.first_gap } else { watch.previous },
            since: watch.previous,
            total: now.total,
            in_flight,
            off_cpu: watch.off_cpu - lost_in_turn,
            posted_late: if ran_empty { 0 } else { now.total - total },
            longest_late_turn: 0,
        });
    }

    /// Takes a count that may have been reached up to `uncertainty` ticks before its time. Where every turn is slow, as
    /// over TCP, there is no other kind. It is trusted only if no other trusted count is within [`LATE_SPACING`] times
    /// that, so that its error makes no peak.
    fn take_late(&mut self, count: Count, uncertainty: u64) {
        self.late = count;
        self.candidate = self.candidate.filter(|(candidate, _)| candidate.total > self.trusted.total);
        if let Some((candidate, _)) = self.candidate.take_if(|(_, due)| count.time >= *due) {
            self.trust(0, candidate);
        }
        let spacing = LATE_SPACING * uncertainty;
        if count.time.saturating_sub(self.trusted.time) >= spacing {
            self.candidate.get_or_insert((count, count.time + spacing));
        }
    }

    /// Records a gap in polling, and returns whether the send queues ran empty in it. They did if nearly all that was
    /// in flight before the gap was `found` complete after it. A stalled link completes nothing, so it is never
    /// mistaken for this.
    fn note_gap(&mut self, backlog: Backlog, now: u64, found: u64, watch: &Stopwatch) -> bool {
        let Shape { grid, round_trip, slack, catch_up, shares_link, .. } = self.shape;
        let gap = now - backlog.since;
        let ran_empty = found + backlog.posted_late >= backlog.in_flight - slack.min(backlog.in_flight / 2);
        if ran_empty && gap > catch_up {
            let fresh = backlog.since.max(self.starved_until)..now;
            self.starved += overlap(&self.window, fresh).min(watch.off_cpu - backlog.off_cpu);
        }
        let is_starved = ran_empty || shares_link && gap > grid / 10;
        // Messages are spread evenly up to the next trusted count, so one such gap lowers all the cells until then.
        if is_starved || found > 0 && self.starved_until > self.trusted.time {
            let start = backlog.first_gap.max(self.trusted.time).min(backlog.since);
            self.cell_starved += overlap(&self.starving, self.edge.0..start);
            self.starving = start..now + round_trip;
        }
        self.starved_until = if is_starved { now } else { self.starved_until };
        ran_empty
    }

    /// Accepts `count` as trusted. Nothing completed between the last trusted count and `silent_until`.
    #[inline]
    fn trust(&mut self, silent_until: u64, count: Count) {
        if silent_until.saturating_sub(self.trusted.time) > self.shape.quiet {
            self.record_stall(silent_until);
        }
        self.trusted = count;
        if count.total - self.recorded.total >= self.shape.burst {
            self.record(count);
        }
    }

    /// Records a stall. It is taken to end a little before `silent_until`, since the next burst may already have been
    /// on its way.
    #[cold]
    pub fn record_stall(&mut self, silent_until: u64) {
        self.record(self.trusted);
        self.record(Count { time: silent_until.saturating_sub(self.shape.quiet / 2), ..self.trusted });
    }

    #[inline]
    fn record(&mut self, count: Count) {
        let count = Count { time: count.time.max(self.recorded.time), ..count };
        if count.time >= self.next_edge {
            self.cut_cells_until(count);
        }
        self.recorded = count;
    }

    #[cold]
    fn cut_cells_until(&mut self, count: Count) {
        let from = self.recorded;
        let per_tick = (count.total - from.total) as f64 / (count.time - from.time).max(1) as f64;
        while self.next_edge <= count.time {
            let total = match self.next_edge {
                edge if edge == count.time => count.total as f64,
                edge => from.total as f64 + edge.saturating_sub(from.time) as f64 * per_tick,
            };
            self.cut_cell(self.next_edge, total);
        }
        self.cells.iter_mut().for_each(CellWriter::hand_over);
    }

    fn cut_cell(&mut self, end: u64, total: f64) {
        if let Some(cells) = self.cells.as_mut().filter(|_| self.opening_total.is_some()) {
            let (start, before) = self.edge;
            let starved = self.cell_starved + overlap(&self.starving, start..end);
            let number = (start - self.origin) / self.shape.grid;
            cells.push(Cell { number, start, end, messages: total - before, starved });
        }
        self.begin_cell(end, total);
    }

    fn begin_cell(&mut self, start: u64, total: f64) {
        self.opening_total.get_or_insert(total);
        (self.edge, self.cell_starved) = ((start, total), 0);
        // If nobody reads the cells, the whole window is a single cell.
        let on_grid = self.cells.as_ref().map(|_| start + self.shape.grid - (start - self.origin) % self.shape.grid);
        self.next_edge =
            if start < self.window.end { on_grid.unwrap_or(u64::MAX).min(self.window.end) } else { u64::MAX };
    }
}
