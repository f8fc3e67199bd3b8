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

/// Unless a depth is given, a flow holds about what it moves in this many nanoseconds, so that no queue outlasts an ACK timeout.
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
    /// The most requests in flight on each queue pair, and on all.
    window: u32,
    whole_window: u32,
    /// A flow that has failed sends no more.
    error: Option<Failure>,
    timeout: Duration,
}

/// A queue pair.
#[derive(Clone, Copy, Default)]
struct Lane {
    in_flight: u32,
    /// Since when it has waited for its next completion.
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
    /// The fewest requests that give a completion.
    group: u32,
    completed: u64,
    /// The queue pair that posts first.
    next: usize,
    /// Since when it has waited for a completion.
    waiting: u64,
    longest_wait: u64,
    /// How it ended.
    outcome: Option<Result<()>>,
}

impl<Q: Queues> Sender<Q> {
    pub fn new(queues: Q, row: RowPlan, timeout: Duration) -> Self {
        Self {
            lanes: vec![Lane::default(); queues.queues()],
            window: 1,
            whole_window: 1,
            queues,
            row,
            error: None,
            timeout,
        }
    }

    /// On each queue pair.
    pub fn posted(&self) -> Vec<u64> {
        (0..self.lanes.len()).map(|queue| self.queues.posted(queue)).collect()
    }

    /// For the windows that the last stream found.
    fn batching(&self) -> Batching {
        self.row.batching(self.row.tuning.depth.unwrap_or(self.window))
    }

    /// For a flow that has `moved` so many messages in the time that may be queued, and completes them by the `group`.
    fn fit_window(&mut self, moved: f64, group: u32) {
        // Behind one queue, flows get rates in proportion to their windows. The root favours the slower, which evens them out.
        let whole = ((moved + 3.0 * moved.sqrt()).round() as u32).max(1);
        let given = self.row.tuning.depth;
        self.window = given.unwrap_or((whole.div_ceil(self.row.qps) + group - 1).min(self.row.depth()));
        // Unsignalled requests on several queue pairs could fill a window that they share.
        self.whole_window = if given.is_none() && group == 1 { whole } else { u32::MAX };
    }

    fn room(&self, queue: usize) -> u32 {
        let own = self.window.saturating_sub(self.lanes[queue].in_flight);
        let all = || self.lanes.iter().map(|lane| lane.in_flight).sum();
        if own == 0 { 0 } else { own.min(self.whole_window.saturating_sub(all())) }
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
        let group = batching.least_depth();
        sender.fit_window(0.0, group);
        sender.lanes.fill(Lane::default());
        let pacer = row.rate.map(|rate| Pacer::new(1e9 / rate, 0.0, QUEUED, batching.batch));
        let outcome = sender.error.clone().map(|error| Err(error.into()));
        Self {
            sender,
            meter: Meter::new(window),
            pacer,
            group,
            completed: 0,
            next: 0,
            waiting: 0,
            longest_wait: 0,
            outcome,
        }
    }

    fn turn(&mut self, now: u64, sends: bool, clock: &impl Fn() -> u64) -> Result<()> {
        if self.sender.is_idle() {
            self.waiting = now;
        }
        let Sender { queues, lanes, timeout, .. } = &mut *self.sender;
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
            lane.heard = self.waiting;
            self.completed += u64::from(count);
        }
        if filled > 0 {
            let moved = self.completed as f64 * QUEUED as f64 / self.waiting.max(QUEUED) as f64;
            self.sender.fit_window(moved, self.group);
        }
        self.post(now.max(self.waiting), sends)
    }

    /// Once it `sends` no more, one last request gives a completion for those that are unsignalled.
    fn post(&mut self, now: u64, sends: bool) -> Result<()> {
        let (first, count) = (self.next, self.sender.lanes.len());
        for queue in (first..count).chain(0..first) {
            let due = self.pacer.as_mut().map_or(u64::MAX, |pacer| pacer.due(now));
            let room = due.min(self.sender.room(queue).into()) as u32;
            let Sender { queues, row, lanes, .. } = &mut *self.sender;
            let lane = &mut lanes[queue];
            let posted = match sends {
                true if room > 0 => queues.post(queue, room, false)?,
                false if queues.has_unsignalled(queue) && lane.in_flight < row.depth() => {
                    queues.post(queue, 1, true)?
                }
                _ => 0,
            };
            if posted > 0 {
                lane.heard = if lane.in_flight == 0 { now } else { lane.heard };
                lane.in_flight += posted;
                self.next = (queue + 1) % count;
                self.pacer.iter_mut().for_each(|pacer| pacer.spend(posted.into()));
            }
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
