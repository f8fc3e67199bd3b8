//! The CPU thread that supervises a GPU kernel's bandwidth test: it starts it, counts completions, and tells it to
//! stop.
//!
//! The kernel's count is exact whenever it is read. The queues stay full while this thread is descheduled, unless it
//! rings the doorbell for the kernel.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use base::failure::failure;
use plan::FlowSpec;
use verbs::{GpuCommand, GpuFault, GpuJob, GpuLaunch, GpuRoute};

use super::cells::CellWriter;
use super::meter::{Count, Meter, Shape};
use super::payload::damaged_marker;
use super::send_window::{DRAIN_SHARE, Goal, SendWindow};
use super::stop::{LoopContext, stalled};
use super::task::{Report, Stopwatch, Task, Turn};

/// Times are ticks since the threads started.
pub struct GpuSender<'a> {
    launch: GpuLaunch<'a>,
    job: GpuJob,
    routes: &'a mut [GpuRoute],
    context: LoopContext<'a>,
    meter: Meter,
    goal: Goal,
    /// The time to measure, where that was given.
    measured: Option<Range<u64>>,
    /// The ticks that it takes to fill a long link, and to drain all requests in flight.
    filling: u64,
    draining: u64,
    in_flight: u64,
    /// When the kernel was told to go, and when posting is to stop.
    began: Option<u64>,
    due: u64,
}

pub(super) fn explain(fault: GpuFault, job: &GpuJob, context: LoopContext) -> anyhow::Error {
    match fault {
        GpuFault::TimedOut => stalled(context.timeout),
        GpuFault::Abandoned => {
            failure!(Timeout, "this process was stopped for longer than --timeout, so the GPU's kernel stopped posting")
        }
        GpuFault::Request(status) => failure!(Completion, "a request failed with {status}"),
        GpuFault::Damaged { expected, found } => damaged_marker(job.size.into(), expected, found),
        GpuFault::Kernel(why) => {
            failure!(Other, "the kernel of --post gpu failed: {why}; see what dmesg says of the GPU")
        }
    }
}

impl<'a> GpuSender<'a> {
    pub fn new(
        (launch, job, routes): (GpuLaunch<'a>, GpuJob, &'a mut [GpuRoute]),
        spec: &FlowSpec,
        (goal, window, measured): (Goal, SendWindow, Option<Range<Duration>>),
        cells: Option<CellWriter>,
        context: LoopContext<'a>,
    ) -> Self {
        let (clock, qps) = (context.clock, u64::from(spec.qps));
        let second = clock.ticks(Duration::from_secs(1)) as f64;
        let pace = second * window.pace.seconds_per_message.max(spec.rate.map_or(0.0, f64::recip));
        let (shape, in_flight) = (Shape::of(spec, &window, (qps, qps), pace, clock), qps * u64::from(window.depth));
        Self {
            measured: measured.map(|time| clock.ticks(time.start)..clock.ticks(time.end)),
            filling: if window.is_far(goal) { 2 * shape.round_trip } else { 0 },
            draining: if spec.rate.is_some() { 0 } else { (DRAIN_SHARE * pace * in_flight as f64) as u64 },
            meter: Meter::new(shape, cells),
            launch,
            job,
            routes,
            context,
            goal,
            in_flight,
            began: None,
            due: u64::MAX,
        }
    }

    fn begin(&mut self, watch: &mut Stopwatch) {
        let (now, clock) = (watch.read(), self.context.clock);
        self.launch.tell(GpuCommand::Go);
        self.began = Some(now);
        // A window that was given stays fixed, even if this thread started after it opened. Otherwise the window is
        // placed relative to now.
        let (measured, due) = match (self.goal, self.measured.take()) {
            (Goal::Cutoff(time), Some(measured)) => (Some(measured), clock.ticks(time)),
            (Goal::Cutoff(time), None) => {
                let own = now + self.filling..now + self.filling + clock.ticks(time);
                (Some(own.clone()), own.end)
            }
            (Goal::Time(time), _) => (None, now + clock.ticks(time).saturating_sub(self.draining)),
            _ => (None, u64::MAX),
        };
        self.due = due;
        measured.iter().for_each(|measured| self.meter.fix_window(measured.clone()));
        self.meter.begin(Count { time: now, total: 0 }, self.in_flight, watch);
        if measured.is_none() {
            self.meter.open(now);
        }
    }

    fn is_due(&self, now: u64) -> bool {
        match self.goal {
            Goal::UntilMessage => self.context.stop.has_pending(),
            // Posting goes on until a count has been taken past the window's end, which is needed to close the window.
            Goal::Cutoff(_) => self.meter.end_of_burst().is_some_and(|count| count.time >= self.due),
            _ => now >= self.due && self.meter.trusted().total > 0,
        }
    }
}

impl Task for GpuSender<'_> {
    fn turn(&mut self, watch: &mut Stopwatch) -> Result<Turn> {
        let Some(began) = self.began else {
            self.begin(watch);
            return Ok(Turn::Busy);
        };
        let (before, known) = (watch.read(), self.meter.trusted().total);
        let outcome = self.launch.poll();
        let (total, now) = (self.launch.completed().sum(), watch.read());
        if self.launch.needs_the_cpu() {
            self.meter.look(watch, total, self.in_flight, || true);
        } else if outcome.as_ref().is_ok_and(|is_done| *is_done) {
            let time = now.min(began + self.context.clock.ticks(self.launch.elapsed()));
            self.meter.count(Count { time: time.max(self.meter.trusted().time), total });
        } else if now - before <= watch.long_gap {
            self.meter.count(Count { time: now, total });
        }
        if matches!(outcome, Err(GpuFault::TimedOut)) {
            self.meter.record_stall(now);
        }
        if outcome.map_err(|fault| explain(fault, &self.job, self.context))? {
            self.routes.iter_mut().zip(self.launch.completed()).for_each(|(route, count)| route.earlier += count);
            return Ok(Turn::Done);
        }
        self.context.stop.check()?;
        if self.is_due(now) {
            self.launch.tell(GpuCommand::Finish);
        }
        // A round of `traffic` is timed by this thread, which must then not yield between its flows.
        let is_needed = self.launch.needs_the_cpu() || matches!(self.goal, Goal::Count(_));
        if total == known && (self.context.shares_cpu || !is_needed) {
            std::thread::yield_now();
        }
        Ok(if total > known { Turn::Busy } else { Turn::Idle })
    }

    fn finish(&mut self, watch: &mut Stopwatch) -> Report {
        Report { off_cpu: watch.off_cpu_so_far(), watched: watch.watched(), ..self.meter.finish(true) }
    }
}
