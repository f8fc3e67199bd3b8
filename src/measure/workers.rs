//! One end's threads for a row, each pinned and with queues of its own.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, SyncSender};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::bandwidth::{self, BandwidthLoop, Goal};
use super::intervals::{Timeline, extremes};
use super::latency::{LatencyLoop, LatencyRole, Until};
use super::lossy::LossyLoop;
use super::payload::Payload;
use super::row::{Distribution, Loss};
use super::samples::Samples;
use super::send_window::{self, Pace, SendWindow};
use super::stop::{LoopContext, stalled};
use super::tap::{self, Cell};
use super::transfer::TransferLoop;
use crate::failure::catch_panic;
use crate::machine::cpus;
use crate::plan::RowPlan;
use crate::plan::units::gbps;
use crate::spawn::no_thread;
use crate::transport::{CompletionBatch, Queues};

/// Runs once the threads are about to enter their loops.
pub type Ready<'a> = &'a (dyn Fn() -> Result<()> + Sync);

pub struct Workers<'a, Q> {
    per_thread: Vec<Q>,
    pub row: RowPlan,
    cpus: &'a [usize],
    pub context: LoopContext<'a>,
    /// What is left unmeasured at each end of a timed part.
    pub margin: Duration,
    /// The ticks in which messages have been seen to arrive, since [`Workers::take_arrival_seconds`].
    arrivals: Option<Range<u64>>,
    /// For each thread of the next stream, with the width of a cell.
    taps: Vec<(SyncSender<Cell>, Duration)>,
}

/// What one direction moved.
#[derive(Clone, Copy, Debug, Default)]
pub struct Throughput {
    pub messages: u64,
    pub seconds: f64,
    pub intervals: Option<Intervals>,
    /// The longest that any one thread was not running, and that its queues stood empty because it was held up.
    pub off_cpu_seconds: f64,
    pub starved_seconds: f64,
    /// The CPU time of the threads that posted, over the time that passed.
    pub cpus_busy: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Intervals {
    pub seconds: f64,
    pub worst_gbps: f64,
    pub best_gbps: f64,
}

impl Throughput {
    pub fn gbps(&self, size: u64) -> f64 {
        gbps(self.messages as f64 * size as f64, self.seconds)
    }

    /// Only what arrived, at the rate that it arrived. A request that may be lost completes as soon as it is sent.
    pub fn delivered(self, loss: Loss, arrival_seconds: Option<f64>) -> Self {
        let arrived = (loss.sent - loss.lost) as f64;
        let messages = (self.messages as f64 * arrived / loss.sent as f64).round();
        let seconds = arrival_seconds.map_or(0.0, |seconds| seconds * messages / arrived).max(self.seconds);
        // The intervals are those of the sender, and say nothing of a receiver that got less.
        let intervals = self.intervals.filter(|_| loss.lost == 0 && seconds < 1.02 * self.seconds);
        Self { messages: messages as u64, seconds, intervals, ..self }
    }

    pub fn mpps(&self) -> f64 {
        self.messages as f64 / self.seconds / 1e6
    }
}

/// The messages and the time that an interval must hold for its rate to tell anything.
pub(super) fn least_interval(row: &RowPlan, pace: Pace) -> (u64, Duration) {
    // Queue pairs that share a link complete in bursts, which a short interval would take for a dip.
    let messages = (10 * u64::from(row.qps)).max(20) * u64::from(row.batching(row.depth()).signal_every);
    // Queues that cannot fill a long link complete in one burst each round trip.
    (messages, Duration::from_secs_f64(2.0 * pace.round_trip).max(row.min_dip.unwrap_or_default()))
}

impl<'a, Q: Queues> Workers<'a, Q> {
    pub fn new(per_thread: Vec<Q>, row: RowPlan, cpus: &'a [usize], context: LoopContext<'a>) -> Self {
        Self { per_thread, row, cpus, context, margin: Duration::ZERO, arrivals: None, taps: Vec::new() }
    }

    /// The requests that each of the row's queues has posted.
    pub fn posted(&self) -> Vec<u64> {
        let threads = self.per_thread.len();
        (0..self.row.qps as usize).map(|queue| self.per_thread[queue % threads].posted(queue / threads)).collect()
    }

    pub fn received(&self) -> u64 {
        self.per_thread.iter().map(Q::received).sum()
    }

    pub fn received_by_queue(&self) -> Vec<u64> {
        let threads = self.per_thread.len();
        (0..self.row.qps as usize).map(|queue| self.per_thread[queue % threads].received_on(queue / threads)).collect()
    }

    /// From the first message that [`Workers::receive`] has seen since the last call to the last.
    pub fn take_arrival_seconds(&mut self) -> Option<f64> {
        self.arrivals.take().map(|ticks| self.context.clock.seconds(ticks.end - ticks.start))
    }

    pub fn queues_mut(&mut self) -> &mut [Q] {
        &mut self.per_thread
    }

    /// Goes on over the same queues with a row that differs in its size, which fits the slots, and its batching.
    pub fn resize(&mut self, row: RowPlan) {
        self.row = row;
        self.per_thread.iter_mut().for_each(|queues| queues.tune(row.size, row.batching(row.depth())));
    }

    pub fn warm_up(&mut self) -> Result<Pace> {
        // It learns the pace of the link, which a limit would hide.
        let rate = self.row.rate.take();
        let row = self.row;
        let pace = send_window::warm_up(&row, |count, pace| {
            Ok(self.stream(Goal::Count(count), &SendWindow::full(&row, pace))?.seconds)
        });
        self.row.rate = rate;
        pace
    }

    /// Each thread's progress in the next stream, in cells of `width`. They close when that ends.
    pub fn tap(&mut self, width: Duration) -> Vec<Receiver<Cell>> {
        let channels = self.per_thread.iter().map(|_| tap::channel()).map(|(cells, read)| ((cells, width), read));
        let readers;
        (self.taps, readers) = channels.unzip();
        readers
    }

    pub fn stream(&mut self, goal: Goal, window: &SendWindow) -> Result<Throughput> {
        let (throughput, outcome) = self.stream_until_error(goal, window);
        outcome.map(|()| throughput)
    }

    /// Gives what was moved even if the stream ends early.
    pub fn stream_until_error(&mut self, goal: Goal, window: &SendWindow) -> (Throughput, Result<()>) {
        let Self { context, row, .. } = *self;
        let threads = self.per_thread.len();
        let prepare = |(thread, queues): (usize, &mut Q)| {
            queues.tune(row.size, window.batching);
            BandwidthLoop::new(goal, window, &row, thread, queues.queues(), context)
        };
        let mut streams: Vec<_> = self.per_thread.iter_mut().enumerate().map(prepare).collect();
        for (stream, (cells, width)) in streams.iter_mut().zip(self.taps.drain(..)) {
            stream.tap(cells, context.clock.ticks(width));
        }
        let running = AtomicUsize::new(threads);
        let outcome =
            self.each(streams.iter_mut().collect(), &|| Ok(()), |stream: &mut BandwidthLoop, queues, start| {
                stream.run(queues, start, context)?;
                running.fetch_sub(1, Ordering::AcqRel);
                // The peer's thread on these queues may need this one's answers while our other threads need the peer's.
                while row.bidir && running.load(Ordering::Acquire) > 0 {
                    queues.poll(&mut CompletionBatch::default())?;
                    context.stop.check()?;
                }
                Ok(())
            });
        streams.iter_mut().for_each(|stream| stream.trim(context.clock.ticks(self.margin)));
        let throughput = self.throughput(&Vec::from_iter(streams.iter().map(BandwidthLoop::timeline)), window.pace);
        let off_cpu = streams.iter().map(|stream| stream.off_cpu).max().unwrap_or_default();
        let off_cpu_seconds = off_cpu.as_secs_f64().min(throughput.seconds);
        let cpus_busy = streams.iter().map(|stream| stream.share_on_cpu).sum();
        (Throughput { off_cpu_seconds, cpus_busy, ..throughput }, outcome.map(drop))
    }

    /// Takes what the peer sends until each queue has had its total, or with `None` until the peer has something to say.
    pub fn receive(&mut self, totals: Option<&[u64]>, ready: Ready) -> Result<Throughput> {
        let Self { context, row, .. } = *self;
        let threads = self.per_thread.len();
        let of_thread = |thread| {
            totals.map(|totals| totals.iter().skip(thread).step_by(threads).fold(0, |sum, n| n.saturating_add(sum)))
        };
        let totals = (0..threads).map(of_thread).collect();
        let mut windows = self.each(totals, ready, |total: Option<u64>, queues, start| {
            bandwidth::receive(queues, &row, total, start, context)
        })?;
        let spans = windows.iter().filter_map(|(timeline, opening)| opening.map(|tick| tick..tick + timeline.end()));
        self.arrivals = spans.chain(self.arrivals.take()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        windows.iter_mut().for_each(|(timeline, _)| timeline.trim(context.clock.ticks(self.margin)));
        Ok(self.throughput(&Vec::from_iter(windows.iter().map(|(timeline, _)| timeline)), Pace::default()))
    }

    pub fn time_latency(
        &mut self,
        role: LatencyRole,
        until: Until,
        payload: &Payload,
        samples: &mut Samples,
        ready: Ready,
    ) -> Result<()> {
        let context = self.context;
        let depth = self.row.depth();
        let run = |samples, queues: &mut Q, _| {
            LatencyLoop::new(queues, payload.markers(), depth, context).run(role, until, samples)
        };
        self.each(vec![samples], ready, run).map(drop)
    }

    /// A ping-pong that outlives a loss, and so needs a peer that numbers its answers. Without `until`, it follows.
    pub fn time_lossy_latency(&mut self, until: Option<Until>, samples: &mut Samples, ready: Ready) -> Result<()> {
        let (context, depth) = (self.context, self.row.depth());
        let run = |samples, queues: &mut Q, _| {
            let ping_pong = LossyLoop::new(queues, depth, context);
            match until {
                Some(until) => ping_pong.lead(until, samples),
                None => ping_pong.follow(),
            }
        };
        self.each(vec![samples], ready, run).map(drop)
    }

    pub fn time_transfers(&mut self, until: Until, is_ordered: bool, samples: &mut Samples) -> Result<()> {
        let (context, row) = (self.context, self.row);
        let run = |samples, queues: &mut Q, _| TransferLoop::new(queues, &row, is_ordered, context).run(until, samples);
        self.each(vec![samples], &|| Ok(()), run).map(drop)
    }

    /// A ping-pong's latency is half its round trip.
    pub fn latency(&self, samples: &Samples) -> Option<Distribution> {
        samples.distribution(self.context.clock.seconds(1) * if self.row.is_ping_pong() { 0.5e6 } else { 1e6 })
    }

    /// Returns once the peer sees all that has been written to it.
    pub fn flush(&mut self) -> Result<()> {
        let LoopContext { clock, stop, timeout, .. } = self.context;
        let mut batch = CompletionBatch::default();
        for queues in &mut self.per_thread {
            let mut in_flight = queues.post_flush()?;
            let deadline = clock.now() + clock.ticks(timeout);
            while in_flight > 0 {
                let filled = queues.poll(&mut batch)?;
                in_flight -= batch[..filled].iter().map(|done| done.count).sum::<u32>();
                stop.check()?;
                if in_flight > 0 && clock.now() > deadline {
                    return Err(stalled(timeout));
                }
            }
        }
        Ok(())
    }

    fn throughput(&self, threads: &[&Timeline], pace: Pace) -> Throughput {
        let clock = self.context.clock;
        let (least, least_time) = least_interval(&self.row, pace);
        let rate = |per_tick: f64| gbps(per_tick * self.row.size as f64, clock.seconds(1));
        let opened = threads.iter().map(|thread| thread.opened()).min().unwrap_or(0);
        let closed = threads.iter().map(|thread| thread.end()).max().unwrap_or(0);
        Throughput {
            messages: threads.iter().map(|thread| thread.messages()).sum(),
            seconds: clock.seconds((closed - opened).max(1)),
            off_cpu_seconds: 0.0,
            cpus_busy: 0.0,
            starved_seconds: clock.seconds(threads.iter().map(|thread| thread.starved()).max().unwrap_or(0)),
            intervals: extremes(threads, least, clock.ticks(least_time)).map(|found| Intervals {
                seconds: clock.seconds(found.width),
                worst_gbps: rate(found.worst),
                best_gbps: rate(found.best),
            }),
        }
    }

    /// Runs `job` on each thread from one starting tick. The first error or panic stops the others, and is the one returned.
    fn each<I: Send, T: Send>(
        &mut self,
        inputs: Vec<I>,
        ready: Ready,
        job: impl Fn(I, &mut Q, u64) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let Self { context: LoopContext { clock, stop, .. }, cpus, .. } = *self;
        let missing = AtomicUsize::new(inputs.len());
        let start = OnceLock::new();
        let first_error = Mutex::new(None);
        let work = |thread: usize, input, queues: &mut Q| {
            cpus::pin(cpus[thread % cpus.len()])?;
            if missing.fetch_sub(1, Ordering::AcqRel) == 1 {
                let now = clock.now();
                ready()?;
                start.get_or_init(|| now);
            }
            loop {
                match start.get() {
                    Some(start) => return job(input, queues, *start),
                    None => stop.check().map(|()| thread::yield_now())?,
                }
            }
        };
        let note = |error: anyhow::Error| {
            first_error.lock().expect("no holder panics").get_or_insert(error);
            stop.raise_alarm();
        };
        let outputs = thread::scope(|scope| {
            let spawn = |(thread, (input, queues))| {
                let work = &work;
                let note = &note;
                let spawned = thread::Builder::new()
                    .spawn_scoped(scope, move || catch_panic(|| work(thread, input, queues)).map_err(note).ok());
                spawned.map_err(|error| note(no_thread(error))).ok()
            };
            let threads: Vec<_> = inputs.into_iter().zip(&mut self.per_thread).enumerate().filter_map(spawn).collect();
            threads.into_iter().filter_map(|thread| thread.join().expect("a panic has become an error")).collect()
        });
        first_error.into_inner().expect("no holder panics").map_or(Ok(outputs), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::clock::Clock;
    use crate::measure::stop::StopSignal;
    use crate::plan::{Batching, Op, Test};
    use crate::transport::Completion;

    /// One queue whose requests complete at the next poll.
    #[derive(Default)]
    struct FakeQueue {
        posted: u64,
        in_flight: u32,
        panics: bool,
        is_dead: bool,
    }

    impl Queues for FakeQueue {
        fn queues(&self) -> usize {
            1
        }

        fn tune(&mut self, _: u64, _: Batching) {}

        fn post(&mut self, _: usize, room: u32, _: bool) -> Result<u32> {
            assert!(!self.panics, "a planted bug");
            self.posted += u64::from(room);
            self.in_flight += room;
            Ok(room)
        }

        fn poll(&mut self, batch: &mut CompletionBatch) -> Result<usize> {
            if self.is_dead || self.in_flight == 0 {
                return Ok(0);
            }
            batch[0] = Completion { queue: 0, count: std::mem::take(&mut self.in_flight) };
            Ok(1)
        }

        fn has_unsignalled(&self, _: usize) -> bool {
            false
        }

        fn posted(&self, _: usize) -> u64 {
            self.posted
        }

        fn received(&self) -> u64 {
            0
        }

        fn post_flush(&mut self) -> Result<u32> {
            Ok(0)
        }
    }

    /// 1,001 messages in both directions at once, on two threads.
    fn stream(second: FakeQueue) -> Result<(u64, Vec<u64>)> {
        let row = RowPlan { qps: 2, threads: 2, bidir: true, ..RowPlan::example(Op::Write, Test::Bw, 8) };
        let stop = &StopSignal::default();
        let context = LoopContext {
            clock: Clock::get(),
            stop,
            timeout: Duration::from_millis(50),
            shares_cpu: true,
            sleeps: false,
        };
        let cpu = [nix::sched::sched_getcpu().unwrap()];
        let mut workers = Workers::new(vec![FakeQueue::default(), second], row, &cpu, context);
        Ok((workers.stream(Goal::Count(1001), &SendWindow::full(&row, Pace::default()))?.messages, workers.posted()))
    }

    #[test]
    fn a_count_is_shared_out_exactly() {
        assert_eq!(stream(FakeQueue::default()).unwrap(), (1001, vec![501, 500]));
    }

    #[test]
    fn a_thread_that_panics_or_stalls_ends_the_others_with_its_error() {
        let error = |second| stream(second).unwrap_err().to_string();
        assert!(error(FakeQueue { panics: true, ..FakeQueue::default() }).starts_with("internal error: a planted bug"));
        assert!(error(FakeQueue { is_dead: true, ..FakeQueue::default() }).starts_with("nothing completed for 50ms"));
    }
}
