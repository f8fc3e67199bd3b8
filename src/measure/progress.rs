//! From a polling thread's looks at its queues to a timeline of the link's progress.
//!
//! A thread that looks late finds a backlog, which comes out of the completion queue faster than it went in. The
//! backlog is therefore recorded as a whole, spread over the time in which it built up. If the queues ran empty
//! meanwhile, that time says nothing about the link, and is marked as starved.

use std::time::Duration;

use super::intervals::Timeline;
use super::stop::LoopContext;
use crate::verbs::Poller;

/// A look that comes this long after the last one may find a backlog. It is 1% of the usual interval.
const LATE: Duration = Duration::from_micros(100);
/// A thread that is held up again and again never sees the end of its backlog, which is recorded anyway once it is this
/// many times what is in flight.
const LONGEST_BACKLOG: u64 = 4;
/// The messages that four queue pairs can have sent with none of them signalled yet, in the usual batching.
const MOST_PARTLY_SENT: u64 = 128;

/// Times are ticks since the threads started.
pub struct Progress {
    pub timeline: Timeline,
    /// Other threads post to the same link.
    pub shares_link: bool,
    late: u64,
    /// The ticks that a message is expected to take, or 0.
    expected_pace: f64,
    round_trip: u64,
    last_look: u64,
    last_completion: u64,
    total: u64,
    /// The ticks for which the thread is known to have been off its CPU since its last look.
    off_cpu: u64,
    backlog: Option<Backlog>,
}

#[derive(Clone, Copy)]
struct Backlog {
    /// The last look before it.
    since: u64,
    /// It is certainly out once the total reaches this.
    out_at: u64,
    in_flight: u64,
    /// Between two looks.
    longest_gap: u64,
    off_cpu: u64,
}

impl Progress {
    pub fn new(context: LoopContext, grid: Duration, expected_pace: f64, round_trip: u64) -> Self {
        let late = if context.sleeps { 2 * Poller::LONGEST_SLEEP } else { LATE };
        Self::in_ticks(context.clock.ticks(grid), context.clock.ticks(late), expected_pace, round_trip)
    }

    fn in_ticks(grid: u64, late: u64, expected_pace: f64, round_trip: u64) -> Self {
        Self {
            timeline: Timeline::new(grid),
            shares_link: false,
            late,
            expected_pace,
            round_trip,
            last_look: 0,
            last_completion: 0,
            total: 0,
            off_cpu: 0,
            backlog: None,
        }
    }

    /// By `now`, `total` messages have completed and `in_flight` more are posted.
    #[inline]
    pub fn look(&mut self, now: u64, total: u64, in_flight: u64) {
        let now = now.max(self.last_look);
        let polled = total - self.total;
        if polled > 0 {
            (self.last_completion, self.total) = (now, total);
        }
        if self.backlog.is_some() || now - self.last_look > self.late {
            self.catch_up(now, polled, in_flight);
        } else if polled > 0 {
            self.timeline.advance(now, total);
        }
        self.last_look = now;
    }

    /// Before a look: the thread has been off its CPU for this long.
    pub fn note_off_cpu(&mut self, ticks: u64) {
        self.off_cpu = ticks;
    }

    pub fn last_look(&self) -> u64 {
        self.last_look
    }

    pub fn last_completion(&self) -> u64 {
        self.last_completion
    }

    /// There may be completions that the timeline does not have yet.
    pub fn is_behind(&self) -> bool {
        self.backlog.is_some()
    }

    /// The timeline has every completion that was polled.
    pub fn has_recorded_all(&self) -> bool {
        self.total == self.timeline.total()
    }

    /// Brings the timeline up to the last look, although nothing completed then.
    pub fn record_silence(&mut self) {
        self.settle();
        self.timeline.advance(self.last_look, self.total);
    }

    #[cold]
    fn catch_up(&mut self, now: u64, polled: u64, in_flight: u64) {
        let gap = now - self.last_look;
        let out_at = self.total + in_flight;
        // Posting to a socket or a software NIC takes time too, in proportion to what is posted.
        let was_away = gap as f64 > self.late as f64 + 2.0 * polled as f64 * self.pace();
        let off_cpu = std::mem::take(&mut self.off_cpu).min(gap);
        if let Some(backlog) = self.backlog.as_mut().filter(|_| polled > 0) {
            backlog.longest_gap = backlog.longest_gap.max(gap);
            backlog.off_cpu += off_cpu;
        }
        match &mut self.backlog {
            Some(_) if polled == 0 => self.settle(),
            Some(backlog) if self.total - self.timeline.total() >= LONGEST_BACKLOG * backlog.in_flight => {
                // What is left of it comes out at once, and would make a peak.
                let unsure = backlog.since..now + self.timeline.width();
                self.settle();
                self.timeline.starve(unsure, 0);
            }
            Some(backlog) if was_away => backlog.out_at = out_at,
            Some(backlog) if self.total >= backlog.out_at => self.settle(),
            _ => {}
        }
        // The thread may have been held up after it polled, so even a late look that found nothing starts a backlog.
        if gap > self.late && self.backlog.is_none() {
            let since = self.last_look.max(self.timeline.end());
            self.backlog = Some(Backlog { since, out_at, in_flight, longest_gap: gap, off_cpu });
        }
    }

    /// Records the backlog, if there is one.
    pub fn settle(&mut self) {
        let Some(Backlog { since, in_flight, longest_gap, off_cpu, .. }) = self.backlog.take() else { return };
        let messages = self.total - self.timeline.total();
        if messages == 0 {
            return;
        }
        let span = self.last_completion - since;
        let idle = span.saturating_sub((messages as f64 * self.pace()) as u64);
        // A silence that the thread saw before it was held up is the link's, so the backlog is not spread over it.
        let partly_sent = (messages.min(MOST_PARTLY_SENT) as f64 * self.pace()) as u64;
        let since = since.saturating_sub(partly_sent).max(self.timeline.end());
        self.timeline.advance(since, self.timeline.total());
        self.timeline.advance(self.last_completion, self.total);
        // On a long link up to half of what is in flight is on the wire, and the gap in it arrives a round trip later.
        let least = self.late.max(span / 10);
        // A thread that is held up often takes the link for slower than it is, and so finds too little idle time.
        if (2 * messages >= in_flight && idle > least) || (messages >= in_flight && off_cpu > least) {
            self.timeline.starve(since..self.last_completion + self.round_trip, idle);
        } else if self.shares_link && longest_gap > self.timeline.width() / 10 {
            // Its share of the link need not have been even, so the threads' sum over a part of the span is not known.
            self.timeline.starve(since..self.last_completion, 0);
        }
    }

    /// The ticks that a message has taken so far, once there have been enough of them to tell.
    fn pace(&self) -> f64 {
        let timeline = &self.timeline;
        let busy = timeline.end().saturating_sub(timeline.starved() + self.round_trip);
        match timeline.total() {
            total if total >= 16 && busy > self.round_trip => busy as f64 / total as f64,
            _ => self.expected_pace,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::ops::Range;

    use super::*;
    use crate::measure::intervals::extremes;

    const PACE: u64 = 20;
    const DEPTH: usize = 512;

    /// A thread that keeps a link's queue full for 500,000 ticks and takes 16 completions a poll. The queue lasts for
    /// 10,240 ticks. Gives the worst and the best interval over the link's rate, and the starved ticks.
    fn run(is_away: impl Fn(u64) -> bool, stall: Range<u64>) -> (f64, f64, u64) {
        let mut progress = Progress::in_ticks(10_000, 100, PACE as f64, 0);
        let mut due = VecDeque::new();
        let mut free_at = 0;
        let mut total = 0;
        for now in (0..500_000).step_by(5).filter(|now| !is_away(*now)) {
            let polled = due.iter().take(16).take_while(|at| **at <= now).count();
            due.drain(..polled);
            total += polled as u64;
            while due.len() < DEPTH {
                free_at = now.max(free_at) + PACE;
                free_at = if stall.contains(&free_at) { stall.end } else { free_at };
                due.push_back(free_at);
            }
            progress.look(now, total, DEPTH as u64);
        }
        progress.settle();
        let found = extremes(&[&progress.timeline], 20, 0).unwrap();
        (found.worst * PACE as f64, found.best * PACE as f64, progress.timeline.starved())
    }

    #[test]
    fn a_backlog_is_neither_a_dip_nor_a_peak() {
        let (worst, best, starved) = run(|now| now % 37_000 > 29_000, 0..0);
        assert!(worst > 0.99 && best < 1.01 && starved == 0, "{worst} {best} {starved}");
    }

    #[test]
    fn queues_that_ran_empty_are_left_out_and_counted() {
        let (worst, best, starved) = run(|now| (103_000..163_000).contains(&now), 0..0);
        assert!(worst > 0.99 && best < 1.01, "{worst} {best}");
        assert!((49_000..51_000).contains(&starved), "{starved}");
    }

    #[test]
    fn a_second_pause_inside_a_backlog_makes_no_peak() {
        for back in (103_010..103_200).step_by(10) {
            let (worst, best, _) = run(|now| (60_000..103_000).contains(&now) || (back..139_990).contains(&now), 0..0);
            assert!(worst > 0.98 && best < 1.02, "{back}: {worst} {best}");
        }
    }

    #[test]
    fn queues_that_ran_empty_off_the_cpu_are_left_out_even_if_the_pace_is_wrong() {
        let mut progress = Progress::in_ticks(10_000, 100, 100.0 * PACE as f64, 0);
        progress.note_off_cpu(30_000);
        for now in (30_000..100_000).step_by(PACE as usize) {
            progress.look(now, 24 + (now - 30_000) / PACE, 24);
        }
        let found = extremes(&[&progress.timeline], 20, 0).unwrap();
        assert!(found.worst * PACE as f64 > 0.99, "{found:?}");
    }

    #[test]
    fn a_thread_that_never_catches_up_still_records_its_progress() {
        let mut progress = Progress::in_ticks(10_000, 100, PACE as f64, 0);
        (1..=1000).for_each(|look| progress.look(look * 5000, look * 16, DEPTH as u64));
        assert!(progress.timeline.total() >= 16_000 - LONGEST_BACKLOG * DEPTH as u64);
    }

    #[test]
    fn a_thread_that_took_its_turn_at_the_link_unseen_makes_no_dip() {
        // Each has the whole link for 20,000 ticks in turn, and the first is away during one of its turns and the next.
        let threads = [0, 1].map(|own| {
            let mut progress = Progress { shares_link: true, ..Progress::in_ticks(10_000, 100, 40.0, 0) };
            let mut total = 0;
            for now in (0..400_000).step_by(20) {
                total += u64::from(now / 20_000 % 2 == own);
                if own == 1 || !(120_000..160_000).contains(&now) {
                    progress.look(now, total, 4096);
                }
            }
            progress.settle();
            progress
        });
        let found = extremes(&[&threads[0].timeline, &threads[1].timeline], 20, 0).unwrap();
        assert!(found.worst * 20.0 > 0.99 && found.best * 20.0 < 1.01, "{found:?}");
    }

    #[test]
    fn a_stall_of_the_link_shows_however_busy_the_cpu_is() {
        for away in [0, 4_000, 15_000] {
            let (worst, best, _) = run(|now| now % 40_000 >= 40_000 - away, 200_000..260_000);
            assert!(worst < 0.05 && best < 1.02, "{away}: {worst} {best}");
        }
    }
}
