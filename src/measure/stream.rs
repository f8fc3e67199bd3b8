//! The bandwidth loop, and its counterpart at the receiving end.
//!
//! A window opens at the first post and closes at the last completion. Posting stops early enough for the queues to
//! drain at about the row's end, so no message is partly inside the window. Two directions share one window instead,
//! which closes on time with the queues full.

use std::time::Duration;

use anyhow::Result;

use super::flight::Flight;
use super::intervals::Progress;
use super::queues::{Guard, Harvest, Queues};
use super::watch::stalled;
use crate::plan::Length;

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
    Mail,
}

impl From<Length> for Goal {
    fn from(length: Length) -> Self {
        match length {
            Length::Count(count) => Goal::Count(count),
            Length::Time(time) => Goal::Time(time),
        }
    }
}

struct Flow {
    /// Requests that it may post now, and in all.
    room: u32,
    left: u64,
    /// The queue that gets the room which its completions free: itself, unless queues take turns.
    heir: usize,
}

/// One thread's part in a window, made before the window opens.
pub struct Stream {
    flows: Vec<Flow>,
    progress: Progress,
    goal: Goal,
    /// The ticks that one of its messages is expected to take.
    pace: f64,
    patience: u64,
}

impl Flow {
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

impl Stream {
    /// For thread number `thread` of `threads`, which has `queues` of the row's `qps`.
    pub fn new(
        goal: Goal,
        flight: &Flight,
        (thread, threads): (usize, usize),
        (queues, qps): (usize, usize),
        guard: Guard,
    ) -> Self {
        let turns = flight.turns.map_or(queues, |turns| (turns as usize / threads).clamp(1, queues));
        let flow = |own: usize| {
            let (number, qps) = ((own * threads + thread) as u64, qps as u64);
            let left =
                if let Goal::Count(count) = goal { count / qps + u64::from(number < count % qps) } else { u64::MAX };
            Flow { room: if own < turns { flight.depth } else { 0 }, left, heir: (own + turns) % queues }
        };
        let pace = guard.clock.ticks(Duration::from_secs(1)) as f64 * flight.seconds_per_message * threads as f64;
        // Queues share the link, so each may be nearly through a signalled group before any completes.
        let between_completions = pace * (queues as f64 * f64::from(flight.cadence.signal_every));
        Self {
            flows: (0..queues).map(flow).collect(),
            progress: Progress::new(guard.clock.ticks(INTERVAL)),
            goal,
            pace,
            patience: guard.clock.ticks(guard.timeout).saturating_add(between_completions as u64),
        }
    }

    pub fn run(mut self, queues: &mut impl Queues, start: u64, guard: Guard) -> Result<Progress> {
        let duration = if let Goal::Time(time) | Goal::Cutoff(time) = self.goal {
            guard.clock.ticks(time) as f64
        } else {
            f64::INFINITY
        };
        let period = guard.clock.ticks(CLOCK_PERIOD);
        let (mut in_flight, mut completed) = (0, 0);
        let (mut polls, mut last_look, mut closing) = (1, 0, matches!(self.goal, Goal::Count(_)));
        for (own, flow) in self.flows.iter_mut().enumerate() {
            in_flight += flow.refill(queues, own)?;
        }
        let (takes_turns, mut cut) = (self.flows.iter().enumerate().any(|(own, flow)| flow.heir != own), None);
        while in_flight > 0 {
            let cruised = if closing || takes_turns { None } else { queues.cruise(polls)? };
            let harvested = match cruised {
                Some(count) => count,
                None => self.turn_over(queues, polls, &mut in_flight)?,
            };
            completed += harvested;
            let now = guard.clock.now().saturating_sub(start);
            polls = match now.saturating_sub(last_look) {
                quick if quick < period / 2 => (polls * 2).min(MOST_POLLS_UNTIMED),
                slow if slow > period * 2 => 1,
                _ => polls,
            };
            last_look = now;
            if completed > self.progress.total() {
                self.progress.advance(now, completed);
            } else if now.saturating_sub(self.progress.end()) > self.patience {
                return Err(stalled(guard.timeout));
            }
            guard.watch.check()?;
            if !closing && self.is_due(now, duration, in_flight, harvested == 0, guard) {
                closing = true;
                cut = matches!(self.goal, Goal::Cutoff(_)).then_some((now, completed));
                in_flight += self.close(queues)?;
            }
        }
        cut.into_iter().for_each(|(time, total)| self.progress.cut(time, total));
        Ok(self.progress)
    }

    /// Polls this often, hands the room that frees up to the queue that is due, and says how many requests completed.
    #[inline(never)]
    fn turn_over(&mut self, queues: &mut impl Queues, polls: u32, in_flight: &mut u64) -> Result<u64> {
        let (mut harvest, mut completed) = (Harvest::default(), 0);
        for _ in 0..polls {
            let filled = queues.poll(&mut harvest)?;
            for done in &harvest[..filled] {
                let heir = self.heir(done.queue as usize);
                let flow = &mut self.flows[heir];
                flow.room += done.count;
                completed += u64::from(done.count);
                *in_flight = *in_flight - u64::from(done.count) + flow.refill(queues, heir)?;
            }
            if *in_flight == 0 {
                break;
            }
        }
        Ok(completed)
    }

    /// A turn passes over queues that have posted their share.
    #[inline]
    fn heir(&self, own: usize) -> usize {
        match self.flows[own].heir {
            heir if heir == own => own,
            heir => (heir..self.flows.len()).chain(0..heir).find(|next| self.flows[*next].left > 0).unwrap_or(heir),
        }
    }

    #[inline]
    fn is_due(&self, now: u64, duration: f64, in_flight: u64, caught_up: bool, guard: Guard) -> bool {
        let left = duration - now as f64;
        let drains_late = |pace: f64| DRAIN_SHARE * pace * in_flight as f64 >= left;
        match self.goal {
            Goal::Mail => guard.watch.has_mail(),
            // A thread that was kept from polling first takes in what has completed meanwhile.
            Goal::Cutoff(_) => left <= 0.0 && (caught_up || left < -0.1 * duration),
            // A cold warm-up or a stall makes one pace or the other too slow.
            _ => drains_late(self.pace) && drains_late(now as f64 / self.progress.total() as f64),
        }
    }

    /// The last request of each queue is a signalled one.
    #[cold]
    fn close(&mut self, queues: &mut impl Queues) -> Result<u64> {
        let finish = |(own, flow): (usize, &mut Flow)| {
            flow.left = queues.has_unsignalled(own).into();
            flow.refill(queues, own)
        };
        self.flows.iter_mut().enumerate().map(finish).sum()
    }
}

/// Takes what the peer sends until `total` messages have come in all, or with `None` until it has something to say.
///
/// The window opens at the first message, which is therefore not part of it. If this thread was not looking then, it
/// opens at the last look before, since a backlog comes out of the queue faster than it went in.
pub fn absorb(queues: &mut impl Queues, total: Option<u64>, start: u64, guard: Guard) -> Result<Progress> {
    let (mut progress, mut harvest) = (Progress::new(guard.clock.ticks(INTERVAL)), Harvest::default());
    let (mut seen, mut last_look, mut last_arrival, mut opened) = (queues.received(), start, start, None);
    let patience = guard.clock.ticks(guard.timeout);
    while total.map_or_else(|| !guard.watch.has_mail(), |total| seen < total) {
        queues.poll(&mut harvest)?;
        let (now, received) = (guard.clock.now(), queues.received());
        if received > seen {
            let saw_it_land = received == seen + 1 && total != Some(received);
            let (opening, before) =
                *opened.get_or_insert(if saw_it_land { (now, received) } else { (last_look, seen) });
            progress.advance(now.saturating_sub(opening), received - before);
            (seen, last_arrival) = (received, now);
        } else if total.is_some() && now.saturating_sub(last_arrival) > patience {
            return Err(stalled(guard.timeout));
        }
        last_look = now;
        guard.watch.check()?;
    }
    Ok(progress)
}
