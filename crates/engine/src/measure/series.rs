//! Folds a flow's cells into its worst and best interval, its dips and the points of `--interval`.
//!
//! It keeps no cell, so an interval is as short in a day's soak as in a row of a second.

use std::collections::VecDeque;
use std::time::Duration;

use base::time::Timestamp;
use machine::dip::Dip;
use plan::FlowSpec;
use plan::units::gbps;

use super::cells::Cell;
use super::clock::Clock;
use super::dips::DipFinder;
use super::history::Point;
use super::throughput::Intervals;

/// The width of a cell, unless `--min-dip` is shorter.
const GRID: Duration = Duration::from_millis(10);
/// An interval is too disturbed to judge the link by if the queues were starved for over 1/N of it.
const STARVED_ONE_IN: u64 = 50;
/// With fewer intervals than this, no worst interval is reported.
const FEWEST_INTERVALS: u64 = 3;
/// An interrupted peer stops answering shortly before it reports the interruption. A silence longer than this is blamed
/// on the link.
pub(super) const LONG_SILENCE: Duration = Duration::from_secs(1);

/// Something to report while the flow is still running.
#[derive(Debug, PartialEq)]
pub enum Event {
    Point(Point),
    Dip(Dip),
}

pub struct Series {
    clock: Clock,
    size: u64,
    /// The time of day at tick 0.
    began: Timestamp,
    /// The least time and the fewest messages that an interval needs for its rate to be meaningful.
    least_ticks: u64,
    least_messages: f64,
    /// The sums of all cells so far, and of the open interval's cells.
    whole: Option<Cell>,
    open: Option<Cell>,
    /// The intervals that are not judged yet, since the flow's end may change them: the last one that reached the mean
    /// rate and the slower ones after it, within the last [`LONG_SILENCE`].
    latest: VecDeque<Cell>,
    count: u64,
    extremes: Option<Intervals>,
    /// Only with `--interval`.
    timeline: Option<Timeline>,
}

struct Timeline {
    point_ticks: u64,
    open: Option<Cell>,
    dips: DipFinder,
}

/// The width of a flow's cells. It divides `--interval` evenly.
pub fn cell_width(spec: &FlowSpec) -> Duration {
    let grid = spec.min_dip.map_or(GRID, |least| least.min(GRID));
    spec.interval.map_or(grid, |interval| interval / (interval.div_duration_f64(grid) as u32).max(1))
}

fn extend(sum: &mut Option<Cell>, cell: Cell) -> Cell {
    *sum.insert(sum.map_or(cell, |sum| sum.join(cell)))
}

fn is_slower(part: &Cell, whole: &Cell) -> bool {
    part.messages * (whole.ticks() as f64) < whole.messages * part.ticks() as f64
}

/// Lowers a threshold by 0.01%, since rounding can leave a whole number of cells a few ticks short of it.
fn less_rounding(ticks: u64) -> u64 {
    ticks - ticks / 10_000
}

impl Series {
    /// `round_trip` is in seconds.
    pub fn new(spec: &FlowSpec, round_trip: f64, clock: Clock, began: Timestamp) -> Self {
        // Queues that cannot fill a long link complete in one burst each round trip.
        let least = Duration::try_from_secs_f64(2.0 * round_trip).unwrap_or_default();
        let timeline = |interval| Timeline {
            point_ticks: less_rounding(clock.ticks(interval)),
            open: None,
            dips: DipFinder::default(),
        };
        Self {
            clock,
            size: spec.size,
            began,
            least_ticks: less_rounding(clock.ticks(least.max(spec.min_dip.unwrap_or(GRID)))),
            // Queue pairs that share a link complete in bursts, which a short interval would take for a dip.
            least_messages: f64::from((10 * spec.qps).max(20) * spec.batching(spec.depth()).signal_every),
            whole: None,
            open: None,
            latest: VecDeque::new(),
            count: 0,
            extremes: None,
            timeline: spec.interval.map(timeline),
        }
    }

    pub fn add(&mut self, cell: Cell, events: &mut Vec<Event>) {
        let (whole, open) = (extend(&mut self.whole, cell), extend(&mut self.open, cell));
        // The flow's mean rate decides whether the interval is long enough. Using the interval's own rate would let a
        // stall widen the interval that should show it.
        let holds_enough = open.ticks() as f64 * whole.messages >= self.least_messages * whole.ticks() as f64;
        if open.ticks() >= self.least_ticks && holds_enough {
            self.open = None;
            let held_for = if is_slower(&open, &whole) { self.clock.ticks(LONG_SILENCE) } else { 0 };
            while let Some(interval) = self.latest.front().filter(|it| open.end - it.end > held_for).copied() {
                self.latest.pop_front();
                self.judge(interval, events);
            }
            self.latest.push_back(open);
        }
        if let Some(timeline) = &mut self.timeline
            && extend(&mut timeline.open, cell).ticks() >= timeline.point_ticks
            && let Some(cells) = timeline.open.take()
        {
            events.push(Event::Point(self.point(cells)));
        }
    }

    /// Returns the worst and best intervals, and how many dips were counted but not listed. The intervals cover the
    /// whole window, so the worst is never above the mean.
    ///
    /// A flow that `was_stopped` is the exception. Its peer may have stopped before its last poll, so a brief fall at
    /// its end says nothing of the link and is left out.
    pub fn finish(mut self, was_stopped: bool, events: &mut Vec<Event>) -> (Option<Intervals>, u64) {
        if was_stopped {
            // The first either reached the mean rate, or lies too far back to be part of the stop.
            self.latest.truncate(1);
        } else if let Some((last, rest)) = self.latest.back_mut().zip(self.open) {
            *last = last.join(rest);
        }
        std::mem::take(&mut self.latest).into_iter().for_each(|interval| self.judge(interval, events));
        let mean = self.whole.map_or(0.0, |whole| self.point(whole).gbps);
        let extremes = self.extremes.filter(|_| self.count >= FEWEST_INTERVALS);
        let extremes = extremes.map(|it| Intervals { best_gbps: it.best_gbps.max(mean), ..it });
        let Some(mut timeline) = self.timeline.take() else { return (extremes, 0) };
        let rest = timeline.open.filter(|rest| 2 * rest.ticks() >= timeline.point_ticks);
        events.extend(rest.map(|rest| Event::Point(self.point(rest))));
        events.extend(timeline.dips.finish().into_iter().map(Event::Dip));
        (extremes, timeline.dips.left_out)
    }

    fn point(&self, cells: Cell) -> Point {
        let seconds = self.clock.seconds(cells.ticks());
        Point {
            time: self.began.after(self.clock.duration(cells.start)),
            seconds,
            gbps: gbps(cells.messages * self.size as f64, seconds),
            held_up: cells.starved * STARVED_ONE_IN > cells.ticks(),
        }
    }

    fn judge(&mut self, interval: Cell, events: &mut Vec<Event>) {
        let point @ Point { seconds, gbps, held_up, .. } = self.point(interval);
        let own = Intervals {
            seconds,
            worst_gbps: gbps,
            // A starved thread's messages are spread over its gap, while other threads may have had the whole link.
            best_gbps: if held_up { 0.0 } else { gbps },
            worst_undisturbed_gbps: (!held_up).then_some(gbps),
        };
        self.extremes = Some(self.extremes.map_or(own, |known| known.with(own)));
        self.count += 1;
        if let Some(timeline) = &mut self.timeline {
            timeline.dips.add(point, &mut |dip| events.push(Event::Dip(dip)));
        }
    }
}
