//! The latency loops. One stamp ends a sample and begins the next, so no time goes uncounted.

use std::time::Duration;

use anyhow::Result;

use super::payload::Markers;
use super::queues::{Guard, Harvest, Queues};
use super::samples::{Samples, Tally};
use super::watch::stalled;
use crate::plan::Length;

/// Looks at what is awaited, between two looks at the clock and the watch.
const SPINS: u32 = 64;
/// While memory is watched, the completion queue is polled once in this many looks.
const SPINS_PER_POLL: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// Reads, which the peer takes no part in.
    Alone,
    Lead,
    Follow,
}

/// Whichever comes first. A follower with no count answers until the peer has something to say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Until {
    pub count: Option<u64>,
    pub time: Option<Duration>,
    /// Nothing has told the leader that its peer is listening, so the first exchange is the handshake, and is not timed.
    pub first_is_handshake: bool,
}

pub const WARM_UP: Until =
    Until { count: Some(1000), time: Some(Duration::from_millis(10)), first_is_handshake: false };

impl From<Length> for Until {
    fn from(length: Length) -> Self {
        match length {
            Length::Count(count) => Self { count: Some(count), ..Self::default() },
            Length::Time(time) => Self { time: Some(time), ..Self::default() },
        }
    }
}

pub struct Volley<'a, Q> {
    queues: &'a mut Q,
    markers: Option<Markers<'a>>,
    guard: Guard<'a>,
    patience: u64,
    harvest: Harvest,
    depth: u32,
    in_flight: u32,
    /// The exchanges so far, and the queue and the number on it of the next.
    exchanges: u64,
    queue: usize,
    message: u64,
}

impl<'a, Q: Queues> Volley<'a, Q> {
    pub fn new(queues: &'a mut Q, markers: Option<Markers<'a>>, depth: u32, guard: Guard<'a>) -> Self {
        let (exchanges, count) = ((0..queues.queues()).map(|queue| queues.posted(queue)).sum(), queues.queues() as u64);
        let (queue, message) = ((exchanges % count) as usize, exchanges / count);
        let (patience, harvest) = (guard.clock.ticks(guard.timeout), Harvest::default());
        Self { queues, markers, guard, patience, harvest, depth, in_flight: 0, exchanges, queue, message }
    }

    /// Records whole round trips, and returns with nothing in flight.
    #[inline(never)]
    pub fn run(mut self, part: Part, until: Until, samples: &mut Samples) -> Result<()> {
        let tally = &mut Tally::new(samples);
        match part {
            Part::Alone => self.lead::<true>(until, tally)?,
            Part::Lead => self.lead::<false>(until, tally)?,
            Part::Follow => self.follow(until, tally)?,
        }
        self.drain(0, self.guard.clock.now())
    }

    #[inline(never)]
    fn lead<const ALONE: bool>(&mut self, until: Until, samples: &mut Tally) -> Result<()> {
        let (clock, mut left) = (self.guard.clock, until.count.unwrap_or(u64::MAX));
        if until.first_is_handshake && left > 1 {
            self.post(clock.now())?;
            self.await_end::<ALONE>(clock.now())?;
            self.turn();
            left -= 1;
        }
        let mut stamp = clock.now();
        let deadline = until.time.map_or(u64::MAX, |time| stamp + clock.ticks(time));
        self.post(stamp)?;
        loop {
            self.await_end::<ALONE>(stamp)?;
            let now = clock.now();
            let sample = now.saturating_sub(std::mem::replace(&mut stamp, now));
            self.turn();
            left -= 1;
            if left == 0 || now >= deadline {
                samples.record(sample);
                return Ok(());
            }
            self.post(now)?;
            // The message is on its way meanwhile.
            samples.record(sample);
            if left.is_multiple_of(SPINS.into()) {
                self.guard.watch.check()?;
            }
        }
    }

    /// Waits for what ends a sample: the request's own completion, or the peer's answer.
    #[inline(always)]
    fn await_end<const ALONE: bool>(&mut self, since: u64) -> Result<()> {
        if !ALONE {
            return self.await_answer(Some(since)).map(drop);
        }
        while !self.queues.await_one(SPINS)? {
            self.look_up(Some(since))?;
        }
        self.in_flight = 0;
        Ok(())
    }

    fn follow(&mut self, until: Until, samples: &mut Tally) -> Result<()> {
        let (clock, mut previous) = (self.guard.clock, None);
        let mut stamp = clock.now();
        let deadline = until.time.map_or(u64::MAX, |time| stamp + clock.ticks(time));
        let bounded = until.count.is_some() || until.time.is_some();
        for _ in 0..until.count.unwrap_or(u64::MAX) {
            if stamp >= deadline || !self.await_answer(bounded.then_some(stamp))? {
                break;
            }
            self.post(stamp)?;
            stamp = clock.now();
            self.turn();
            if let Some(previous) = previous.replace(stamp) {
                samples.record(stamp.saturating_sub(previous));
            }
            self.guard.watch.check()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, since: u64) -> Result<()> {
        if self.in_flight == self.depth {
            self.make_room(since)?;
        }
        if let Some(markers) = &self.markers {
            markers.set(self.queue, self.message);
        }
        self.in_flight += 1;
        self.queues.post_one(self.queue)
    }

    #[inline(always)]
    fn turn(&mut self) {
        self.exchanges += 1;
        self.queue += 1;
        if self.queue == self.queues.queues() {
            (self.queue, self.message) = (0, self.message + 1);
        }
    }

    #[inline(always)]
    fn reap(&mut self) -> Result<()> {
        let filled = self.queues.poll(&mut self.harvest)?;
        for done in &self.harvest[..filled] {
            self.in_flight -= done.count;
        }
        Ok(())
    }

    #[cold]
    fn make_room(&mut self, since: u64) -> Result<()> {
        self.drain(self.depth - 1, since.max(self.guard.clock.now()))
    }

    #[inline(always)]
    fn drain(&mut self, most: u32, since: u64) -> Result<()> {
        let mut spins = 0_u32;
        while self.in_flight > most {
            self.reap()?;
            spins = spins.wrapping_add(1);
            if spins.is_multiple_of(SPINS) {
                self.look_up(Some(since))?;
            }
        }
        Ok(())
    }

    /// Waits for the peer's message of this exchange. Without `since` it has no deadline, and gives up on mail.
    #[inline(always)]
    fn await_answer(&mut self, since: Option<u64>) -> Result<bool> {
        let awaited = self.markers.as_ref().map(|markers| markers.awaited(self.queue, self.message));
        loop {
            for spin in 1..=SPINS {
                let arrived = match &awaited {
                    Some(marker) => marker.has_arrived()?,
                    None => self.queues.received() > self.exchanges,
                };
                if arrived {
                    return Ok(true);
                }
                if awaited.is_none() || (self.in_flight > 0 && spin.is_multiple_of(SPINS_PER_POLL)) {
                    self.reap()?;
                }
            }
            if since.is_none() && self.guard.watch.has_mail() {
                return Ok(false);
            }
            self.look_up(since)?;
        }
    }

    #[inline(never)]
    fn look_up(&self, since: Option<u64>) -> Result<()> {
        if self.guard.shares_cpu {
            std::thread::yield_now();
        }
        match since {
            Some(since) if self.guard.clock.now().saturating_sub(since) > self.patience => {
                Err(stalled(self.guard.timeout))
            }
            _ => self.guard.watch.check(),
        }
    }
}
