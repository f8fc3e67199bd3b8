//! The bandwidth loop, and its counterpart at the receiving end.
//!
//! A window opens at the first post and closes at the last completion. Posting stops early enough for the queues to
//! drain at about the row's end, so no message is partly inside the window. Two directions share one window instead,
//! which closes on time with the queues full.

use std::time::Duration;

use anyhow::Result;

use super::intervals::Timeline;
use super::send_window::SendWindow;
use super::stop::{LoopContext, stalled};
use crate::plan::Length;
use crate::transport::{CompletionBatch, Queues};

const INTERVAL: Duration = Duration::from_millis(10);
/// The clock is read about this often while polls are quick.
const CLOCK_PERIOD: Duration = Duration::from_micros(10);
const MOST_POLLS_UNTIMED: u32 = 64;
/// Posting stops this share of the expected drain before the end, so that a row is seldom shorter than asked.
const DRAIN_SHARE: f64 = 0.75;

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
    /// Requests that it has yet to post in all.
    left: u64,
    /// The queue that gets the room which its completions free: itself, unless queues take turns.
    next_turn: usize,
}

/// One thread's part in a window, made before the window opens.
pub struct BandwidthLoop {
    credits: Vec<Credit>,
    timeline: Timeline,
    goal: Goal,
    /// The ticks that one of its messages is expected to take.
    pace: f64,
    /// The ticks without a completion after which the run has stalled.
    timeout: u64,
}

impl Credit {
    #[inline(always)]
    fn refill(&mut self, queues: &mut impl Queues, own: usize) -> Result<u64> {
        let last = self.left <= self.room.into();
        let room = if last { self.left as u32 } else { self.room };
        let posted = if room == 0 { 0 } else { queues.post(own, room, last)? };
        self.room -= posted;
        self.left -= u64::from(posted);
        Ok(posted.into())
    }
}

impl BandwidthLoop {
    /// For thread number `thread` of `threads`, which has `queues` of the row's `qps`.
    pub fn new(
        goal: Goal,
        window: &SendWindow,
        (thread, threads): (usize, usize),
        (queues, qps): (usize, usize),
        context: LoopContext,
    ) -> Self {
        let turns = window.turns.map_or(queues, |turns| (turns as usize / threads).clamp(1, queues));
        let credit = |own: usize| {
            let number = (own * threads + thread) as u64;
            let qps = qps as u64;
            let left =
                if let Goal::Count(count) = goal { count / qps + u64::from(number < count % qps) } else { u64::MAX };
            Credit { room: if own < turns { window.depth } else { 0 }, left, next_turn: (own + turns) % queues }
        };
        let pace = context.clock.ticks(Duration::from_secs(1)) as f64 * window.seconds_per_message * threads as f64;
        // Queues share the link, so each may be nearly through a signalled group before any completes.
        let between_completions = pace * (queues as f64 * f64::from(window.batching.signal_every));
        Self {
            credits: (0..queues).map(credit).collect(),
            timeline: Timeline::new(context.clock.ticks(INTERVAL)),
            goal,
            pace,
            timeout: context.clock.ticks(context.timeout).saturating_add(between_completions as u64),
        }
    }

    pub fn run(mut self, queues: &mut impl Queues, start: u64, context: LoopContext) -> Result<Timeline> {
        let duration = if let Goal::Time(time) | Goal::Cutoff(time) = self.goal {
            context.clock.ticks(time) as f64
        } else {
            f64::INFINITY
        };
        let period = context.clock.ticks(CLOCK_PERIOD);
        let mut in_flight = 0;
        let mut completed = 0;
        let mut polls = 1;
        let mut last_look = 0;
        let mut closing = matches!(self.goal, Goal::Count(_));
        for (own, credit) in self.credits.iter_mut().enumerate() {
            in_flight += credit.refill(queues, own)?;
        }
        let takes_turns = self.credits.iter().enumerate().any(|(own, credit)| credit.next_turn != own);
        let mut cut = None;
        while in_flight > 0 {
            let reposted = if closing || takes_turns { None } else { queues.poll_and_repost(polls)? };
            let polled = match reposted {
                Some(count) => count,
                None => self.poll_and_refill(queues, polls, &mut in_flight)?,
            };
            completed += polled;
            let now = context.clock.now().saturating_sub(start);
            polls = match now.saturating_sub(last_look) {
                quick if quick < period / 2 => (polls * 2).min(MOST_POLLS_UNTIMED),
                slow if slow > period * 2 => 1,
                _ => polls,
            };
            last_look = now;
            if completed > self.timeline.total() {
                self.timeline.advance(now, completed);
            } else if now.saturating_sub(self.timeline.end()) > self.timeout {
                return Err(stalled(context.timeout));
            }
            context.stop.check()?;
            if !closing && self.is_due(now, duration, in_flight, polled == 0, context) {
                closing = true;
                cut = matches!(self.goal, Goal::Cutoff(_)).then_some((now, completed));
                in_flight += self.close(queues)?;
            }
        }
        if let Some((time, total)) = cut {
            self.timeline.cut(time, total);
        }
        Ok(self.timeline)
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
                *in_flight = *in_flight - u64::from(done.count) + credit.refill(queues, next_turn)?;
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
    fn is_due(&self, now: u64, duration: f64, in_flight: u64, caught_up: bool, context: LoopContext) -> bool {
        let left = duration - now as f64;
        let drains_late = |pace: f64| DRAIN_SHARE * pace * in_flight as f64 >= left;
        match self.goal {
            Goal::UntilMessage => context.stop.has_pending(),
            // A thread that was kept from polling first takes in what has completed meanwhile.
            Goal::Cutoff(_) => left <= 0.0 && (caught_up || left < -0.1 * duration),
            // Both the warm-up's pace and this window's must say so: a cold start or a stall makes either one too slow.
            _ => drains_late(self.pace) && drains_late(now as f64 / self.timeline.total() as f64),
        }
    }

    /// The last request of each queue is a signalled one.
    #[cold]
    fn close(&mut self, queues: &mut impl Queues) -> Result<u64> {
        let finish = |(own, credit): (usize, &mut Credit)| {
            credit.left = queues.has_unsignalled(own).into();
            credit.refill(queues, own)
        };
        self.credits.iter_mut().enumerate().map(finish).sum()
    }
}

/// Takes what the peer sends until `total` messages have come in all, or with `None` until it has something to say.
///
/// The window opens at the first message, which is therefore not part of it. If this thread was not looking then, it
/// opens at the last look before, since a backlog comes out of the queue faster than it went in.
pub fn receive(queues: &mut impl Queues, total: Option<u64>, start: u64, context: LoopContext) -> Result<Timeline> {
    let mut timeline = Timeline::new(context.clock.ticks(INTERVAL));
    let mut batch = CompletionBatch::default();
    let mut seen = queues.received();
    let mut last_look = start;
    let mut last_arrival = start;
    let mut opened = None;
    let timeout = context.clock.ticks(context.timeout);
    while total.map_or_else(|| !context.stop.has_pending(), |total| seen < total) {
        queues.poll(&mut batch)?;
        let now = context.clock.now();
        let received = queues.received();
        if received > seen {
            let saw_it_land = received == seen + 1 && total != Some(received);
            let (opening, before) =
                *opened.get_or_insert(if saw_it_land { (now, received) } else { (last_look, seen) });
            timeline.advance(now.saturating_sub(opening), received - before);
            (seen, last_arrival) = (received, now);
        } else if total.is_some() && now.saturating_sub(last_arrival) > timeout {
            return Err(stalled(context.timeout));
        }
        last_look = now;
        context.stop.check()?;
    }
    Ok(timeline)
}
