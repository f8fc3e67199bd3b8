//! The bandwidth loop, and its counterpart at the receiving end.
//!
//! A timed row keeps its queues full until its window has closed, so the drain is not counted. On a long link the window
//! opens once the first messages have come through. Where messages are too few for that, or are counted, the window
//! runs from the first post to the last completion, so that no message is partly inside it.

use std::sync::mpsc::SyncSender;
use std::time::Duration;

use anyhow::Result;

use super::intervals::Timeline;
use super::off_cpu::OffCpuTimer;
use super::pacer::Pacer;
use super::progress::Progress;
use super::send_window::SendWindow;
use super::stop::{LoopContext, QUIET, stalled};
use super::tap::{Cell, Tap};
use crate::plan::{Batching, Length, RowPlan};
use crate::transport::{CompletionBatch, MOST_COMPLETIONS, Queues};

/// The width of the grid that intervals lie on, unless `--min-dip` is shorter.
const GRID: Duration = Duration::from_millis(10);
/// A round trip of less than this share of the window is not worth leaving out of it.
const NEGLIGIBLE_ROUND_TRIP: f64 = 0.002;
/// A peer that is interrupted stops answering a moment before it says so. A longer silence is the link's.
const SILENCE_BEFORE_AN_END: Duration = Duration::from_secs(1);
/// The clock is read about this often while polls are quick.
const CLOCK_PERIOD: Duration = Duration::from_micros(10);
/// After this long between two looks, the kernel is asked whether the thread was running. That is too rare to cost anything.
const LONG_GAP: Duration = Duration::from_millis(1);
const MOST_POLLS_UNTIMED: u32 = 64;
/// Posting stops this share of the expected drain before the end, so that a row is seldom shorter than asked.
const DRAIN_SHARE: f64 = 0.75;
/// Under a rate limit, a thread that was held up for this long still makes that good.
const LONGEST_CATCH_UP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub enum Goal {
    /// This many messages on all queues together.
    Count(u64),
    Time(Duration),
    /// What completes in this time, with the queues kept full to its end.
    Cutoff(Duration),
    /// Until the peer has something to say.
    UntilMessage,
}

impl From<Length> for Goal {
    fn from(length: Length) -> Self {
        match length {
            Length::Count(count) => Goal::Count(count),
            Length::Time(time) => Goal::Time(time),
        }
    }
}

/// What one queue may post.
struct Credit {
    /// Requests that it may post now.
    room: u32,
    /// Requests that it has yet to post in all, and what it will have posted then.
    left: u64,
    end: u64,
    /// The queue that gets the room which its completions free: itself, unless queues take turns.
    next_turn: usize,
}

/// Where a loop is in its window.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The first messages are crossing a long link.
    Filling,
    Open,
    /// Posting has stopped, and what completes still counts.
    Draining,
    /// Posting has stopped, and the window has closed.
    Cut,
}

/// One thread's part in a window, made before the window opens. No two share a cache line.
#[repr(align(128))]
pub struct BandwidthLoop {
    credits: Vec<Credit>,
    progress: Progress,
    tap: Option<Tap>,
    goal: Goal,
    phase: Phase,
    /// The ticks that one of its messages is expected to take.
    pace: f64,
    round_trip: u64,
    /// With fewer messages than this, those that are partly sent at a cut would be over 1% of them.
    least_to_cut: u64,
    /// The ticks without a completion after which the run has stalled.
    timeout: u64,
    /// Under a rate limit, with the queue that posts next.
    pacer: Option<(Pacer, usize)>,
    batching: Batching,
    /// The least that any queue had left when that was last counted, and what has been posted since without a count.
    least_left: u64,
    reposted: u64,
    /// How long its thread was not running while the window was open, and the share of that time in which it was.
    pub off_cpu: Duration,
    pub share_on_cpu: f64,
}

pub(super) fn grid(row: &RowPlan) -> Duration {
    row.min_dip.map_or(GRID, |least| least.min(GRID))
}

impl Credit {
    #[inline(always)]
    fn refill(&mut self, queues: &mut impl Queues, own: usize) -> Result<u64> {
        self.post_up_to(self.room, queues, own)
    }

    #[inline(always)]
    fn post_up_to(&mut self, room: u32, queues: &mut impl Queues, own: usize) -> Result<u64> {
        let last = self.left <= room.into();
        let room = if last { self.left as u32 } else { room };
        let posted = if room == 0 { 0 } else { queues.post(own, room, last)? };
        self.room -= posted;
        self.left -= u64::from(posted);
        Ok(posted.into())
    }
}

impl BandwidthLoop {
    /// For thread number `thread`, which has `queues` of the row's queue pairs.
    pub fn new(
        goal: Goal,
        window: &SendWindow,
        row: &RowPlan,
        thread: usize,
        queues: usize,
        context: LoopContext,
    ) -> Self {
        let threads = row.threads as usize;
        let turns = window.turns.map_or(queues, |turns| (turns as usize / threads).clamp(1, queues));
        let credit = |own: usize| {
            let number = (own * threads + thread) as u64;
            let qps = u64::from(row.qps);
            let left =
                if let Goal::Count(count) = goal { count / qps + u64::from(number < count % qps) } else { u64::MAX };
            Credit { room: if own < turns { window.depth } else { 0 }, left, end: 0, next_turn: (own + turns) % queues }
        };
        let second = context.clock.ticks(Duration::from_secs(1)) as f64;
        let of_link = second * window.pace.seconds_per_message * threads as f64;
        let of_limit = row.rate.map(|rate| second / rate * f64::from(row.qps) / queues as f64);
        let batch = window.batching.batch;
        let lead = of_link * f64::from(batch) + second * window.pace.round_trip;
        let pacer = of_limit.map(|pace| (Pacer::new(pace, lead, context.clock.ticks(LONGEST_CATCH_UP), batch), 0));
        let pace = of_link.max(of_limit.unwrap_or(0.0));
        let round_trip = (second * window.pace.round_trip) as u64;
        let is_far =
            matches!(goal, Goal::Cutoff(time) if window.pace.round_trip > NEGLIGIBLE_ROUND_TRIP * time.as_secs_f64());
        // Queues share the link, so each may be nearly through a signalled group before any completes.
        let partly_sent = queues as u64 * u64::from(window.batching.signal_every);
        let mut progress = Progress::new(context, grid(row), pace, round_trip);
        progress.shares_link = threads > 1;
        Self {
            credits: (0..queues).map(credit).collect(),
            progress,
            tap: None,
            goal,
            phase: match goal {
                Goal::Count(_) => Phase::Draining,
                _ if is_far => Phase::Filling,
                _ => Phase::Open,
            },
            pace,
            round_trip,
            least_to_cut: if is_far { 0 } else { 100 * partly_sent },
            timeout: context.clock.ticks(context.timeout).saturating_add((pace * partly_sent as f64) as u64),
            pacer,
            batching: window.batching,
            least_left: 0,
            reposted: 0,
            off_cpu: Duration::ZERO,
            share_on_cpu: 0.0,
        }
    }

    /// Sends its progress as it goes, in cells of `width` ticks.
    pub fn tap(&mut self, cells: SyncSender<Cell>, width: u64) {
        let partly_sent = self.credits.len() as f64 * f64::from(self.batching.signal_every);
        let quiet = (2.0 * partly_sent * self.pace) as u64 + self.round_trip;
        self.tap = Some(Tap::new(cells, width, quiet));
    }

    pub fn trim(&mut self, margin: u64) {
        self.progress.timeline.trim(margin);
    }

    pub fn timeline(&self) -> &Timeline {
        &self.progress.timeline
    }

    /// After an error, the timeline holds what was measured until then.
    pub fn run(&mut self, queues: &mut impl Queues, start: u64, context: LoopContext) -> Result<()> {
        let mut in_flight = 0;
        for (own, credit) in self.credits.iter_mut().enumerate() {
            credit.end = queues.posted(own).saturating_add(credit.left);
        }
        if self.pacer.is_none() {
            for (own, credit) in self.credits.iter_mut().enumerate() {
                in_flight += credit.refill(queues, own)?;
            }
        }
        self.count_what_is_left(queues);
        let timer = OffCpuTimer::start();
        let outcome = self.keep_full(queues, in_flight, start, &timer, context);
        if self.phase == Phase::Cut {
            return outcome;
        }
        self.note_cpu_time(&timer);
        self.progress.settle();
        if outcome.is_err() {
            let silence = self.progress.last_look() - self.progress.last_completion();
            if silence > context.clock.ticks(SILENCE_BEFORE_AN_END) {
                self.progress.record_silence();
            }
            if self.phase == Phase::Filling {
                self.progress.timeline.open();
            }
            self.progress.timeline.cut();
        }
        outcome
    }

    fn note_cpu_time(&mut self, timer: &OffCpuTimer) {
        (self.off_cpu, self.share_on_cpu) = (timer.elapsed(), timer.share_on_cpu());
    }

    fn keep_full(
        &mut self,
        queues: &mut impl Queues,
        mut in_flight: u64,
        start: u64,
        timer: &OffCpuTimer,
        context: LoopContext,
    ) -> Result<()> {
        let duration =
            if let Goal::Time(time) | Goal::Cutoff(time) = self.goal { context.clock.ticks(time) } else { 0 };
        let period = context.clock.ticks(CLOCK_PERIOD);
        let long_gap = context.clock.ticks(LONG_GAP);
        let takes_turns = self.credits.iter().enumerate().any(|(own, credit)| credit.next_turn != own);
        let mut completed = 0;
        let mut polls = 1;
        let mut last_look = 0;
        let mut last_completion = 0;
        let mut off_cpu = Duration::ZERO;
        let is_paced = self.pacer.is_some();
        let most_polls = if context.sleeps || is_paced { 1 } else { MOST_POLLS_UNTIMED };
        while in_flight > 0 || (is_paced && self.credits.iter().any(|credit| credit.left > 0)) {
            let stays_full = !takes_turns && !is_paced && self.has_plenty_left(polls, queues);
            let reposted = if stays_full { queues.poll_and_repost(polls)? } else { None };
            self.reposted += reposted.unwrap_or(0);
            let polled = match reposted {
                Some(count) => count,
                None => self.poll_and_refill(queues, polls, &mut in_flight).inspect(|_| self.least_left = 0)?,
            };
            completed += polled;
            let now = context.clock.now().saturating_sub(start);
            polls = match now.saturating_sub(last_look) {
                quick if quick < period / 2 => (polls * 2).min(most_polls),
                slow if slow > period * 2 => 1,
                _ => polls,
            };
            // The silence is measured to a time before this poll, since the thread may have been held up after it.
            if polled > 0 || in_flight == 0 {
                last_completion = now;
            } else if last_look.saturating_sub(last_completion) > self.timeout {
                return Err(stalled(context.timeout));
            }
            if now.saturating_sub(last_look) > long_gap && !context.sleeps {
                let before = std::mem::replace(&mut off_cpu, timer.elapsed());
                self.progress.note_off_cpu(context.clock.ticks(off_cpu.saturating_sub(before)));
            }
            last_look = now;
            if is_paced {
                in_flight += self.post_what_is_due(queues, now)?;
            }
            if self.phase != Phase::Cut {
                self.progress.look(now, completed, in_flight);
                if let Some(tap) = self.tap.as_mut().filter(|_| self.phase != Phase::Filling) {
                    tap.look(&self.progress);
                }
            }
            context.stop.check()?;
            match self.phase {
                Phase::Filling => self.open_once_filled(now),
                Phase::Open if self.is_due(now, duration, completed, in_flight, context) => {
                    in_flight += self.close(queues, timer)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether no queue can reach the end of its count within this many polls.
    #[inline]
    fn has_plenty_left(&mut self, polls: u32, queues: &impl Queues) -> bool {
        let most = u64::from(polls) * MOST_COMPLETIONS as u64 * u64::from(self.batching.signal_every);
        if self.least_left <= self.reposted + most && self.reposted > 0 {
            self.count_what_is_left(queues);
        }
        self.least_left > self.reposted + most
    }

    fn count_what_is_left(&mut self, queues: &impl Queues) {
        for (own, credit) in self.credits.iter_mut().enumerate() {
            credit.left = credit.end - queues.posted(own);
        }
        (self.least_left, self.reposted) = (self.credits.iter().map(|credit| credit.left).min().unwrap_or(0), 0);
    }

    /// Deals what the rate allows to the queues in turn, a batch at a time.
    #[inline(never)]
    fn post_what_is_due(&mut self, queues: &mut impl Queues, now: u64) -> Result<u64> {
        let Some((pacer, next)) = &mut self.pacer else { return Ok(0) };
        let due = pacer.due(now);
        let mut posted = 0;
        let mut passed_over = 0;
        while passed_over < self.credits.len() {
            let credit = &mut self.credits[*next];
            if credit.left.min(self.batching.batch.into()) > due - posted {
                break;
            }
            let count = credit.post_up_to(credit.room.min(self.batching.batch), queues, *next)?;
            passed_over = if count == 0 { passed_over + 1 } else { 0 };
            posted += count;
            *next = (*next + 1) % self.credits.len();
        }
        pacer.spend(posted);
        Ok(posted)
    }

    /// The window opens at a completion, as it closes at one. One that is seen late would shorten it, so a prompt one is
    /// waited for a little. A link that stalls before the first is not waited for.
    fn open_once_filled(&mut self, now: u64) {
        let recorded = self.timeline().end();
        let is_behind = self.progress.is_behind();
        if recorded < self.round_trip {
            if now < 3 * self.round_trip || is_behind {
                return;
            }
            self.progress.record_silence();
        } else if (recorded < now || is_behind) && now < self.round_trip + 2 * self.timeline().width() {
            return;
        }
        self.progress.timeline.open();
        self.phase = Phase::Open;
    }

    /// Polls this often, hands the room that frees up to the queue that is due, and says how many requests completed.
    #[inline(never)]
    fn poll_and_refill(&mut self, queues: &mut impl Queues, polls: u32, in_flight: &mut u64) -> Result<u64> {
        let mut batch = CompletionBatch::default();
        let mut completed = 0;
        for _ in 0..polls {
            let filled = queues.poll(&mut batch)?;
            for done in &batch[..filled] {
                let next_turn = self.next_turn(done.queue as usize);
                let credit = &mut self.credits[next_turn];
                credit.room += done.count;
                completed += u64::from(done.count);
                *in_flight -= u64::from(done.count);
                if self.pacer.is_none() {
                    *in_flight += credit.refill(queues, next_turn)?;
                }
            }
            if *in_flight == 0 {
                break;
            }
        }
        Ok(completed)
    }

    /// A turn passes over queues that have posted their share.
    #[inline]
    fn next_turn(&self, own: usize) -> usize {
        match self.credits[own].next_turn {
            next_turn if next_turn == own => own,
            next_turn => (next_turn..self.credits.len())
                .chain(0..next_turn)
                .find(|next| self.credits[*next].left > 0)
                .unwrap_or(next_turn),
        }
    }

    #[inline]
    fn is_due(&self, now: u64, duration: u64, completed: u64, in_flight: u64, context: LoopContext) -> bool {
        let drains_late = |pace: f64| DRAIN_SHARE * pace * in_flight as f64 >= duration as f64 - now as f64;
        match self.goal {
            Goal::UntilMessage => context.stop.has_pending(),
            Goal::Cutoff(_) => self.timeline().end() - self.timeline().opened() >= duration,
            // Both the warm-up's pace and this window's must say so: a cold start or a stall makes either one too slow.
            _ => drains_late(self.pace) && drains_late(now as f64 / completed as f64),
        }
    }

    /// Stops posting. The last request of each queue is a signalled one.
    #[cold]
    fn close(&mut self, queues: &mut impl Queues, timer: &OffCpuTimer) -> Result<u64> {
        (self.phase, self.least_left, self.reposted) = (Phase::Draining, 0, 0);
        if matches!(self.goal, Goal::Cutoff(_)) && self.timeline().messages() >= self.least_to_cut {
            self.phase = Phase::Cut;
            self.progress.timeline.cut();
            self.note_cpu_time(timer);
        }
        let finish = |(own, credit): (usize, &mut Credit)| {
            credit.left = queues.has_unsignalled(own).into();
            credit.refill(queues, own)
        };
        self.credits.iter_mut().enumerate().map(finish).sum()
    }
}

/// Takes what the peer sends until `total` messages have come in all, or with `None` until it has something to say.
/// Where messages may be lost, a short silence ends the wait for them. Gives the tick at which the window opened too.
///
/// The window opens at the first message, which is therefore not part of it. If this thread was not looking then, it
/// opens at the last look before, since a backlog comes out of the queue faster than it went in.
pub fn receive(
    queues: &mut impl Queues,
    row: &RowPlan,
    total: Option<u64>,
    start: u64,
    context: LoopContext,
) -> Result<(Timeline, Option<u64>)> {
    let mut progress = Progress::new(context, grid(row), 0.0, 0);
    let receives = queues.queues() as u64 * u64::from(row.receive_depth());
    let mut batch = CompletionBatch::default();
    let mut seen = queues.received();
    let mut last_look = start;
    let mut last_arrival = start;
    let mut opened = None;
    let timeout = context.clock.ticks(if row.counts_loss() { QUIET } else { context.timeout });
    while total.map_or_else(|| !context.stop.has_pending(), |total| seen < total) {
        queues.poll(&mut batch)?;
        let now = context.clock.now();
        let received = queues.received();
        if received > seen {
            let saw_it_land = received == seen + 1 && total != Some(received);
            opened.get_or_insert(if saw_it_land { (now, received) } else { (last_look, seen) });
            (seen, last_arrival) = (received, now);
        } else if total.is_some() && last_look.saturating_sub(last_arrival) > timeout {
            if row.counts_loss() {
                break;
            }
            return Err(stalled(context.timeout));
        }
        if let Some((opening, before)) = opened {
            progress.look(now.saturating_sub(opening), received - before, receives);
        }
        last_look = now;
        context.stop.check()?;
    }
    progress.settle();
    Ok((progress.timeline, opened.map(|(opening, _)| opening)))
}
