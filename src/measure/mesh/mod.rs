//! One thread's flows to many peers: a stream on all at once, and rounds of given amounts.

mod meter;
pub mod rounds;

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::pacer::Pacer;
use super::stop::stalled;
use crate::failure::Failure;
use crate::plan::{Batching, RowPlan};
use crate::transport::{CompletionBatch, Queues};
use meter::Meter;
pub use meter::Window;

/// Unless a depth is given, a queue pair holds what it moves in this many nanoseconds, so that no queue outlasts an ACK timeout.
const QUEUED: u64 = 50_000_000;
/// A thread that does not look at its queues for this many nanoseconds has lost its CPU.
const HELD_UP: u64 = 20_000_000;

/// Called over and over by every loop here. It fails once the run is over.
pub type Pulse<'a> = &'a mut dyn FnMut() -> Result<()>;

/// The end of a flow that posts its requests.
pub struct Sender<Q> {
    queues: Q,
    row: RowPlan,
    lanes: Vec<Lane>,
    /// A flow that has failed sends no more.
    error: Option<Failure>,
    timeout: Duration,
}

/// A queue pair.
#[derive(Clone, Copy, Default)]
struct Lane {
    in_flight: u32,
    /// The most that may be.
    window: u32,
    completed: u64,
    /// When the last did.
    heard: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rate {
    pub gbps: Option<f64>,
    pub worst_interval_gbps: Option<f64>,
    pub error: Option<Failure>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Streamed {
    /// By sender.
    pub rates: Vec<Rate>,
    pub off_cpu_share: f64,
    /// From one completion of a queue pair to its next.
    pub longest_wait: Duration,
}

/// One sender's part in a stream. Times are nanoseconds since that began.
struct Stream<'a, Q> {
    sender: &'a mut Sender<Q>,
    meter: Meter,
    pacer: Option<Pacer>,
    least_window: u32,
    /// Since when it has waited for a completion.
    waiting: u64,
    longest_wait: u64,
    /// How it ended.
    outcome: Option<Result<()>>,
}

impl<Q: Queues> Sender<Q> {
    pub fn new(queues: Q, row: RowPlan, timeout: Duration) -> Self {
        Self { lanes: vec![Lane::default(); queues.queues()], queues, row, error: None, timeout }
    }

    /// On each queue pair.
    pub fn posted(&self) -> Vec<u64> {
        (0..self.lanes.len()).map(|queue| self.queues.posted(queue)).collect()
    }

    /// For the windows that the last stream found.
    fn batching(&self) -> Batching {
        let found = self.lanes.iter().map(|lane| lane.window).min().unwrap_or(0);
        self.row.batching(self.row.tuning.depth.unwrap_or(found.max(1)))
    }

    fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| lane.in_flight == 0)
    }

    /// Makes the peer see all that has been written to it.
    pub fn flush(&mut self, pulse: Pulse) -> Result<()> {
        let reads = self.queues.post_flush()?;
        await_completions(&mut self.queues, reads, self.timeout, pulse)
    }
}

fn await_completions(queues: &mut impl Queues, mut left: u32, timeout: Duration, pulse: Pulse) -> Result<()> {
    let (began, mut batch) = (Instant::now(), CompletionBatch::default());
    while left > 0 {
        let is_late = began.elapsed() > timeout;
        let filled = queues.poll(&mut batch)?;
        left -= batch[..filled].iter().map(|done| done.count).sum::<u32>();
        if is_late && filled == 0 {
            return Err(stalled(timeout));
        }
        pulse()?;
    }
    Ok(())
}

/// Keeps every sender busy through `window` and its margins. A flow that fails leaves the others running.
/// The window counts from `began`, also if this thread is late.
/// If `pulse` fails, the rates are those until then, and requests are left in flight.
pub fn stream<Q: Queues>(
    senders: &mut [Sender<Q>],
    began: Instant,
    window: Window,
    pulse: Pulse,
) -> (Streamed, Result<()>) {
    let mut streams: Vec<_> = senders.iter_mut().map(|sender| Stream::new(sender, window)).collect();
    let clock = || began.elapsed().as_nanos() as u64;
    let (mut outcome, mut looked, mut held_up) = (Ok(()), 0, 0);
    while outcome.is_ok() && streams.iter().any(|stream| stream.outcome.is_none()) {
        for stream in streams.iter_mut().filter(|stream| stream.outcome.is_none()) {
            let now = clock();
            held_up += Some(now - looked).filter(|gap| *gap > HELD_UP).unwrap_or(0);
            looked = now;
            let sends = now < window.last_post();
            stream.outcome = match stream.turn(now, sends, &clock) {
                Ok(()) if sends || !stream.sender.is_idle() => None,
                ended => Some(ended),
            };
        }
        outcome = pulse();
    }
    let longest_wait = Duration::from_nanos(streams.iter().map(|stream| stream.longest_wait).max().unwrap_or(0));
    let rates = streams.into_iter().map(Stream::rate).collect();
    (Streamed { rates, longest_wait, off_cpu_share: held_up as f64 / looked.max(1) as f64 }, outcome)
}

impl<'a, Q: Queues> Stream<'a, Q> {
    fn new(sender: &'a mut Sender<Q>, window: Window) -> Self {
        let (row, batching) = (sender.row, sender.batching());
        sender.queues.tune(row.size, batching);
        // A flow has two groups in flight, so that one is sent while the other is replaced.
        let least_window =
            row.tuning.depth.unwrap_or(batching.least_depth() * 2_u32.div_ceil(row.qps)).min(row.depth());
        sender.lanes.fill(Lane { window: least_window, ..Lane::default() });
        let pacer = row.rate.map(|rate| Pacer::new(1e9 / rate, 0.0, QUEUED, batching.batch));
        let outcome = sender.error.clone().map(|error| Err(error.into()));
        Self { sender, meter: Meter::new(window), pacer, least_window, waiting: 0, longest_wait: 0, outcome }
    }

    fn turn(&mut self, now: u64, sends: bool, clock: &impl Fn() -> u64) -> Result<()> {
        if self.sender.is_idle() {
            self.waiting = now;
        }
        let Sender { queues, row, lanes, timeout, .. } = &mut *self.sender;
        let mut batch = CompletionBatch::default();
        let filled = queues.poll(&mut batch)?;
        if filled == 0 && u128::from(now.saturating_sub(self.waiting)) > timeout.as_nanos() {
            return Err(stalled(*timeout));
        }
        // What one poll finds of a queue pair shares the time since its last completion.
        let done = &mut batch[..filled];
        done.sort_unstable_by_key(|done| done.queue);
        if filled > 0 {
            self.waiting = clock();
        }
        for done in done.chunk_by(|a, b| a.queue == b.queue) {
            let (lane, count) = (&mut lanes[done[0].queue as usize], done.iter().map(|done| done.count).sum());
            self.meter.credit(lane.heard, self.waiting, count);
            self.longest_wait = self.longest_wait.max(self.waiting - lane.heard);
            lane.in_flight -= count;
            lane.completed += u64::from(count);
            lane.heard = self.waiting;
            let moved = lane.completed as f64 * QUEUED as f64 / lane.heard.max(QUEUED) as f64;
            lane.window = (moved as u32).clamp(self.least_window, row.depth());
        }
        for (queue, lane) in lanes.iter_mut().enumerate() {
            let due = self.pacer.as_mut().map_or(u64::MAX, |pacer| pacer.due(now));
            let room = due.min(lane.window.saturating_sub(lane.in_flight).into()) as u32;
            let posted = match sends {
                true if room > 0 => queues.post(queue, room, false)?,
                false if queues.has_unsignalled(queue) && lane.in_flight < row.depth() => {
                    queues.post(queue, 1, true)?
                }
                _ => 0,
            };
            if lane.in_flight == 0 && lane.completed == 0 {
                lane.heard = now;
            }
            lane.in_flight += posted;
            self.pacer.iter_mut().for_each(|pacer| pacer.spend(posted.into()));
        }
        Ok(())
    }

    fn rate(self) -> Rate {
        let heard = self.sender.lanes.iter().map(|lane| lane.heard).max().unwrap_or(0);
        let until = if matches!(self.outcome, Some(Ok(()))) { u64::MAX } else { heard };
        let [gbps, worst_interval_gbps] = self.meter.gbps(self.sender.row.size, until);
        self.sender.error = self.outcome.and_then(Result::err).map(|error| Failure::of(&error));
        Rate { gbps, worst_interval_gbps, error: self.sender.error.clone() }
    }
}
