//! One thread's part at the receiving end of a stream.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use plan::FlowSpec;
use verbs::Poller;

use super::cells::CellWriter;
use super::meter::{Count, Meter, Shape};
use super::poster::Arrivals;
use super::queues::{CompletionBatch, Queues};
use super::series::cell_width;
use super::stop::{LoopContext, QUIET, stalled};
use super::task::{Report, Stopwatch, Task, Turn};

#[repr(align(128))]
pub struct Receiver<'a, Q> {
    queues: &'a mut Q,
    context: LoopContext<'a>,
    meter: Meter,
    measured: Option<Range<Duration>>,
    total: Option<u64>,
    /// After this many ticks without an arrival, the remaining messages count as lost, or the flow as stalled.
    patience: u64,
    counts_loss: bool,
    /// How many messages can arrive while the thread is not polling.
    receives: u64,
    seen: u64,
    has_begun: bool,
    last_poll: u64,
    last_arrival: u64,
}

impl<'a, Q: Queues> Receiver<'a, Q> {
    pub fn new(
        queues: &'a mut Q,
        spec: &FlowSpec,
        until: Arrivals,
        measured: Option<Range<Duration>>,
        cells: Option<CellWriter>,
        context: LoopContext<'a>,
    ) -> Self {
        let silence = if spec.counts_loss() { QUIET } else { context.timeout };
        let (total, patience) = match until {
            Arrivals::UntilMessage => (None, u64::MAX),
            Arrivals::Sent(totals) => {
                (Some(totals.into_iter().fold(0, u64::saturating_add)), context.clock.ticks(silence))
            }
            Arrivals::Awaited(total) => (Some(total), u64::MAX),
        };
        // A socket's buffer holds little, so over TCP any gap holds the sender back.
        let has_receives = queues.work_requests().is_some();
        let receives = if has_receives { queues.queues() as u64 * u64::from(spec.receive_depth()) } else { 1 };
        let grid = context.clock.ticks(cell_width(spec));
        // Receives are replaced in batches, so not all are posted at any time.
        let shape = Shape { grid, burst: 1, long_silence: u64::MAX, slack: receives / 4, ..Shape::default() };
        Self {
            seen: queues.received(),
            queues,
            context,
            meter: Meter::new(shape, cells),
            measured,
            total,
            patience,
            counts_loss: spec.counts_loss(),
            receives,
            has_begun: false,
            last_poll: 0,
            last_arrival: 0,
        }
    }

    /// The window opens at the first message, which is therefore not counted. If the thread did not see that message
    /// arrive on its own, the window opens at the previous poll, since a backlog comes out of the queue faster than it
    /// went in.
    #[cold]
    fn begin(&mut self, received: u64, watch: &Stopwatch) {
        let saw_it_land = received == self.seen + 1 && self.total != Some(received);
        let (time, total) = if saw_it_land { (watch.now, received) } else { (self.last_poll, self.seen) };
        self.meter.begin(Count { time, total }, self.receives, watch);
        let ticks = |offset: Duration| time + self.context.clock.ticks(offset);
        match &self.measured {
            Some(measured) => self.meter.fix_window(ticks(measured.start)..ticks(measured.end)),
            None => self.meter.open(time),
        }
        self.has_begun = true;
    }
}

impl<Q: Queues> Task for Receiver<'_, Q> {
    fn turn(&mut self, watch: &mut Stopwatch) -> Result<Turn> {
        if self.total.map_or_else(|| self.context.stop.has_pending(), |total| self.seen >= total) {
            return Ok(Turn::Done);
        }
        self.queues.poll(&mut CompletionBatch::default())?;
        let (now, received) = (watch.read(), self.queues.received());
        let turn = if received > self.seen { Turn::Busy } else { Turn::Idle };
        if turn == Turn::Busy {
            if !self.has_begun {
                self.begin(received, watch);
            }
            (self.seen, self.last_arrival) = (received, now);
        } else if self.last_poll - self.last_arrival > self.patience {
            return if self.counts_loss { Ok(Turn::Done) } else { Err(stalled(self.context.timeout)) };
        }
        if self.has_begun {
            self.meter.look(watch, received, self.receives, || self.queues.is_drained());
        }
        self.last_poll = now;
        self.context.stop.check().map(|()| turn)
    }

    fn poller(&mut self) -> Option<&mut Poller> {
        self.queues.poller()
    }

    fn finish(&mut self, _: &mut Stopwatch) -> Report {
        self.meter.finish(self.queues.is_drained() || self.total.is_some_and(|total| self.seen >= total))
    }
}
