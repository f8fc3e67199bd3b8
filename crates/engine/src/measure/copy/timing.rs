//! The timed loops over one copier, and the check of what they moved.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use backends::Copier;
use base::failure::catch_panic;
use base::interrupt;
use plan::Length;
use plan::units::gbps;

use super::Rate;
use crate::measure::pattern::{Mismatch, Pattern};
use crate::measure::row::Distribution;
use crate::measure::samples::Samples;

/// The queue drains between batches, for some microseconds: batches this long lose under a thousandth to that.
const BATCH: Duration = Duration::from_millis(20);
/// Buffers are filled and checked in steps of this size, so that a large one shows progress and can be interrupted.
const STEP: u64 = 16 << 20;
const LATENCY_WARM_UP: u64 = 32;

/// The most copies that may still be made. There is always a first one.
fn left(length: Length, copies: u64, elapsed: Duration) -> u64 {
    match length {
        Length::Time(time) if copies > 0 && elapsed >= time => 0,
        Length::Time(_) => u64::MAX,
        Length::Count(count) => count - copies,
    }
}

/// Counts steps of work, for another thread to tell a slow run from a stuck one.
#[derive(Default)]
pub struct StepCount(AtomicU64);

impl StepCount {
    pub fn step(&self) -> Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        interrupt::check()
    }

    pub fn steps(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A copier whose source holds a pattern.
pub struct Loaded<'a> {
    pub copier: Box<dyn Copier>,
    pattern: Pattern,
    progress: &'a StepCount,
    /// Copies between two waits.
    batch: u64,
}

impl<'a> Loaded<'a> {
    pub fn new(copier: Box<dyn Copier>, progress: &'a StepCount) -> Result<Self> {
        let loaded = Self { copier, pattern: Pattern::new(getrandom::u64()?), progress, batch: 1 };
        for range in loaded.steps() {
            loaded.pattern.fill(loaded.copier.source(), 0, range?)?;
        }
        Ok(loaded)
    }

    pub fn size(&self) -> u64 {
        self.copier.source().bytes()
    }

    fn steps(&self) -> impl Iterator<Item = Result<Range<u64>>> {
        let step = |start: u64| self.progress.step().map(|()| start..self.size().min(start + STEP));
        (0..self.size()).step_by(STEP as usize).map(step)
    }

    /// Afterwards no byte of the target is right, whatever was copied before.
    pub fn poison(&self) -> Result<()> {
        self.steps().try_for_each(|range| self.pattern.poison().fill(self.copier.target(), 0, range?))
    }

    pub fn check(&self) -> Result<Option<Mismatch>> {
        self.steps()
            .find_map(|range| range.and_then(|range| self.pattern.check(self.copier.target(), 0, range)).transpose())
            .transpose()
    }

    /// Wakes the link and the clocks, and learns how many copies make a batch.
    pub fn warm_up(&mut self, length: Length) -> Result<()> {
        let (longest, most) = match length {
            Length::Time(time) => (BATCH.min(time), u64::MAX),
            Length::Count(count) => (BATCH, count),
        };
        // The first copy also sets up queues and page tables, so its time says nothing of the pace.
        self.copier.copy(1)?;
        loop {
            self.progress.step()?;
            let began = Instant::now();
            self.copier.copy(self.batch)?;
            if began.elapsed() >= longest || self.batch >= most {
                return Ok(());
            }
            self.batch *= 2;
        }
    }

    pub fn bandwidth(&mut self, length: Length) -> Result<Rate> {
        let began = Instant::now();
        let mut copies = 0;
        let mut elapsed = Duration::ZERO;
        while let batch @ 1.. = self.batch.min(left(length, copies, elapsed)) {
            self.copier.copy(batch)?;
            (copies, elapsed) = (copies + batch, began.elapsed());
            self.progress.step()?;
        }
        let seconds = elapsed.as_secs_f64();
        Ok(Rate { copies, seconds, gbps: gbps(copies as f64 * self.size() as f64, seconds) })
    }

    /// The number of samples, and their distribution. It warms up and poisons by itself.
    pub fn latency(&mut self, length: Length) -> Result<(u64, Distribution)> {
        for _ in 0..LATENCY_WARM_UP {
            self.copier.copy(1)?;
            self.progress.step()?;
        }
        self.poison()?;
        let mut samples = Samples::default();
        let began = Instant::now();
        while left(length, samples.count(), began.elapsed()) > 0 {
            let called = Instant::now();
            self.copier.copy(1)?;
            samples.record(called.elapsed().as_nanos() as u64);
            self.progress.step()?;
        }
        Ok((samples.count(), samples.distribution(1e-3).expect("there is always a first copy")))
    }

    /// A window that opens once the other direction runs, and then more copies until the other's window has closed.
    /// Those show no progress: they would hide that the other direction is stuck.
    fn bandwidth_beside(&mut self, length: Length, running: &AtomicUsize, closed: &AtomicUsize) -> Result<Rate> {
        let measure = || {
            self.copier.copy(1)?;
            self.copy_until_both(running)?;
            let rate = self.bandwidth(length)?;
            self.copy_until_both(closed)?;
            Ok(rate)
        };
        // The other direction must not wait for one that has failed.
        catch_panic(measure)
            .inspect_err(|_| [running, closed].iter().for_each(|stage| stage.store(2, Ordering::Relaxed)))
    }

    fn copy_until_both(&mut self, arrived: &AtomicUsize) -> Result<()> {
        arrived.fetch_add(1, Ordering::Relaxed);
        while arrived.load(Ordering::Relaxed) < 2 {
            self.copier.copy(self.batch)?;
            interrupt::check()?;
        }
        Ok(())
    }
}

/// Each direction's rate while the other runs.
pub fn both_ways(there: &mut Loaded, back: &mut Loaded, length: Length) -> Result<[Rate; 2]> {
    let running = AtomicUsize::new(0);
    let closed = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let other =
            std::thread::Builder::new().spawn_scoped(scope, || back.bandwidth_beside(length, &running, &closed));
        let other = other.map_err(base::spawn::no_thread)?;
        let own = there.bandwidth_beside(length, &running, &closed);
        Ok([own?, other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?])
    })
}
