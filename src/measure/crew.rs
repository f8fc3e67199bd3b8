//! One end's threads for a row, each pinned and with queues of its own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::flight::{self, Flight};
use super::intervals::{Progress, extremes};
use super::payload::Payload;
use super::queues::{Guard, Harvest, Queues};
use super::row::Distribution;
use super::samples::Samples;
use super::stream::{self, Goal, Stream};
use super::volley::{Part, Until, Volley};
use super::watch::stalled;
use crate::machine::cpus;
use crate::plan::RowPlan;
use crate::plan::units::gbps;

/// Runs once the threads are about to enter their loops.
pub type Ready<'a> = &'a (dyn Fn() -> Result<()> + Sync);

pub struct Crew<'a, Q> {
    lanes: Vec<Q>,
    pub row: RowPlan,
    cpus: &'a [usize],
    pub guard: Guard<'a>,
}

/// What one direction moved.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Window {
    pub messages: u64,
    pub seconds: f64,
    pub intervals: Option<Intervals>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Intervals {
    pub seconds: f64,
    pub worst_gbps: f64,
    pub best_gbps: f64,
}

impl Window {
    pub fn gbps(&self, size: u64) -> f64 {
        gbps(self.messages as f64 * size as f64, self.seconds)
    }

    pub fn mpps(&self) -> f64 {
        self.messages as f64 / self.seconds / 1e6
    }
}

impl<'a, Q: Queues> Crew<'a, Q> {
    pub fn new(lanes: Vec<Q>, row: RowPlan, cpus: &'a [usize], guard: Guard<'a>) -> Self {
        Self { lanes, row, cpus, guard }
    }

    /// The requests that each of the row's queues has posted.
    pub fn posted(&self) -> Vec<u64> {
        let threads = self.lanes.len();
        (0..self.row.qps as usize).map(|queue| self.lanes[queue % threads].posted(queue / threads)).collect()
    }

    pub fn received(&self) -> u64 {
        self.lanes.iter().map(Q::received).sum()
    }

    /// Goes on over the same queues with a row that differs in its size, which fits the slots, and its cadence.
    pub fn resize(&mut self, row: RowPlan) {
        self.row = row;
        self.lanes.iter_mut().for_each(|lane| lane.tune(row.size, row.cadence(row.depth())));
    }

    /// The seconds that a message takes.
    pub fn warm_up(&mut self) -> Result<f64> {
        let row = self.row;
        flight::warm_up(&row, |count, pace| Ok(self.stream(Goal::Count(count), &Flight::full(&row, pace))?.seconds))
    }

    pub fn stream(&mut self, goal: Goal, flight: &Flight) -> Result<Window> {
        let (guard, threads, row) = (self.guard, self.lanes.len(), self.row);
        let prepare = |(thread, lane): (usize, &mut Q)| {
            lane.tune(row.size, flight.cadence);
            Stream::new(goal, flight, (thread, threads), (lane.queues(), row.qps as usize), guard)
        };
        let streams = self.lanes.iter_mut().enumerate().map(prepare).collect();
        let running = AtomicUsize::new(threads);
        let progress = self.each(streams, &|| Ok(()), |stream: Stream, lane, start| {
            let progress = stream.run(lane, start, guard)?;
            running.fetch_sub(1, Ordering::AcqRel);
            // The peer's thread on these queues may need this one's answers while our other threads need the peer's.
            while row.bidir && running.load(Ordering::Acquire) > 0 {
                lane.poll(&mut Harvest::default())?;
                guard.watch.check()?;
            }
            Ok(progress)
        })?;
        Ok(self.window(&progress))
    }

    /// Takes what the peer sends until each queue has had its total, or with `None` until the peer has something to say.
    pub fn absorb(&mut self, totals: Option<&[u64]>, ready: Ready) -> Result<Window> {
        let (guard, threads) = (self.guard, self.lanes.len());
        let of_thread = |thread| {
            totals.map(|totals| totals.iter().skip(thread).step_by(threads).fold(0, |sum, n| n.saturating_add(sum)))
        };
        let totals = (0..threads).map(of_thread).collect();
        let progress =
            self.each(totals, ready, |total: Option<u64>, lane, start| stream::absorb(lane, total, start, guard))?;
        Ok(self.window(&progress))
    }

    pub fn volley(
        &mut self,
        part: Part,
        until: Until,
        payload: &Payload,
        samples: &mut Samples,
        ready: Ready,
    ) -> Result<()> {
        let (guard, depth) = (self.guard, self.row.depth());
        let run =
            |samples, lane: &mut Q, _| Volley::new(lane, payload.markers(), depth, guard).run(part, until, samples);
        self.each(vec![samples], ready, run).map(drop)
    }

    /// A ping-pong's latency is half its round trip.
    pub fn latency(&self, samples: &Samples) -> Option<Distribution> {
        samples.distribution(self.guard.clock.seconds(1) * if self.row.is_ping_pong() { 0.5e6 } else { 1e6 })
    }

    /// Returns once the peer sees all that has been written to it.
    pub fn flush(&mut self) -> Result<()> {
        let (Guard { clock, watch, timeout, .. }, mut harvest) = (self.guard, Harvest::default());
        for lane in &mut self.lanes {
            let (mut in_flight, deadline) = (lane.post_flush()?, clock.now() + clock.ticks(timeout));
            while in_flight > 0 {
                let filled = lane.poll(&mut harvest)?;
                in_flight -= harvest[..filled].iter().map(|done| done.count).sum::<u32>();
                watch.check()?;
                if in_flight > 0 && clock.now() > deadline {
                    return Err(stalled(timeout));
                }
            }
        }
        Ok(())
    }

    fn window(&self, threads: &[Progress]) -> Window {
        let clock = self.guard.clock;
        // Queue pairs that share a link complete in bursts, which a short interval would take for a dip.
        let least = (10 * u64::from(self.row.qps)).max(20) * u64::from(self.row.cadence(self.row.depth()).signal_every);
        let rate = |per_tick: f64| gbps(per_tick * self.row.size as f64, clock.seconds(1));
        Window {
            messages: threads.iter().map(Progress::total).sum(),
            seconds: clock.seconds(threads.iter().map(Progress::end).max().unwrap_or(0).max(1)),
            intervals: extremes(threads, least).map(|found| Intervals {
                seconds: clock.seconds(found.width),
                worst_gbps: rate(found.worst),
                best_gbps: rate(found.best),
            }),
        }
    }

    /// Runs `job` on each thread from one starting tick. The first error stops the others, and is the one returned.
    fn each<I: Send, T: Send>(
        &mut self,
        inputs: Vec<I>,
        ready: Ready,
        job: impl Fn(I, &mut Q, u64) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (Guard { clock, watch, .. }, cpus) = (self.guard, self.cpus);
        let (missing, start, first_error) = (AtomicUsize::new(inputs.len()), OnceLock::new(), Mutex::new(None));
        let work = |thread: usize, input, lane: &mut Q| {
            cpus::pin(cpus[thread % cpus.len()])?;
            if missing.fetch_sub(1, Ordering::AcqRel) == 1 {
                let now = clock.now();
                ready()?;
                start.get_or_init(|| now);
            }
            loop {
                match start.get() {
                    Some(start) => return job(input, lane, *start),
                    None => watch.check().map(|()| thread::yield_now())?,
                }
            }
        };
        let note = |error: anyhow::Error| {
            first_error.lock().expect("no holder panics").get_or_insert(error);
            watch.raise_alarm();
        };
        let outputs = thread::scope(|scope| {
            let spawn = |(thread, (input, lane))| {
                let (work, note) = (&work, &note);
                let spawned =
                    thread::Builder::new().spawn_scoped(scope, move || work(thread, input, lane).map_err(note).ok());
                spawned.map_err(|error| note(anyhow::Error::new(error).context("cannot start a thread"))).ok()
            };
            let threads: Vec<_> = inputs.into_iter().zip(&mut self.lanes).enumerate().filter_map(spawn).collect();
            threads.into_iter().filter_map(|thread| thread.join().expect("a timed loop panicked")).collect()
        });
        first_error.into_inner().expect("no holder panics").map_or(Ok(outputs), Err)
    }
}
