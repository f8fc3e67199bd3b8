//! Records a row's series and its dips while the load runs, on a thread that posts nothing.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use crate::machine::counters::Snapshot;
use crate::measure::dips::{Dip, DipFinder};
use crate::measure::row::{History, NicDip};
use crate::measure::send_window::Pace;
use crate::measure::series::{Grouper, Point, Series};
use crate::measure::tap::Cell;
use crate::plan::RowPlan;
use crate::session::endpoint::Endpoint;
use crate::session::monitor;
use crate::time::Timestamp;

const POLL_PERIOD: Duration = Duration::from_millis(10);
/// Counters are read this often, and a dip waits as long for them, since drivers refresh some once a second.
const COUNTER_PERIOD: Duration = Duration::from_secs(1);

/// What is known of a row before it ends.
#[derive(Clone)]
pub enum Live {
    Point(Point),
    Dip(NicDip),
}

pub struct Recorder<'a> {
    endpoint: &'a Endpoint,
    intervals: Grouper,
    steps: Grouper,
    series: Series,
    finder: DipFinder,
    /// From the last one before any dip that is yet to be told.
    readings: VecDeque<(Timestamp, Snapshot)>,
    waiting: VecDeque<Dip>,
    dips: Vec<NicDip>,
}

impl<'a> Recorder<'a> {
    /// Just before the load starts.
    pub fn new(endpoint: &'a Endpoint, row: &RowPlan, interval: Duration, pace: Pace, counters: Snapshot) -> Self {
        let began = Timestamp::now();
        let intervals = Grouper::by_interval(row, interval, began);
        Self {
            endpoint,
            steps: intervals.for_dips(row, pace),
            intervals,
            series: Series::default(),
            finder: DipFinder::default(),
            readings: VecDeque::from([(began, counters)]),
            waiting: VecDeque::new(),
            dips: Vec::new(),
        }
    }

    /// Reads each thread's cells until the load has ended.
    pub fn run(mut self, threads: Vec<Receiver<Cell>>, tell: &mut dyn FnMut(Live)) -> History {
        while let Some(cell) = self.next_cell(&threads, tell) {
            let point = self.intervals.add(cell);
            self.keep(point, tell);
            self.waiting.extend(self.steps.add(cell).into_iter().flat_map(|step| self.finder.add(step)));
        }
        let rest = self.intervals.rest();
        self.keep(rest, tell);
        self.waiting.extend(self.finder.finish());
        self.read_counters(true, tell);
        let further_dips = Some(self.finder.left_out).filter(|dips| *dips > 0);
        History { series: self.series.points, dips: self.dips, further_dips }
    }

    /// The sum over the threads.
    fn next_cell(&mut self, threads: &[Receiver<Cell>], tell: &mut dyn FnMut(Live)) -> Option<Cell> {
        let mut sum = Cell::default();
        for thread in threads {
            loop {
                match thread.try_recv() {
                    Ok(cell) => break sum = sum.plus(cell),
                    Err(TryRecvError::Disconnected) => return None,
                    Err(TryRecvError::Empty) => std::thread::sleep(POLL_PERIOD),
                }
                if self.readings.back().is_some_and(|(time, _)| Timestamp::now().since(*time) >= COUNTER_PERIOD) {
                    self.read_counters(false, tell);
                }
            }
        }
        Some(sum)
    }

    fn keep(&mut self, point: Option<Point>, tell: &mut dyn FnMut(Live)) {
        if let Some(point) = point {
            self.series.add(point);
            tell(Live::Point(point));
        }
    }

    /// Tells the dips that have waited long enough, or at the end all.
    fn read_counters(&mut self, is_the_end: bool, tell: &mut dyn FnMut(Live)) {
        let (now, counters) = (Timestamp::now(), monitor::snapshot(self.endpoint));
        let is_due = |dip: &Dip| is_the_end || now.since(dip.end()) >= COUNTER_PERIOD;
        let due = self.waiting.iter().take_while(|dip| is_due(dip)).count();
        for dip in self.waiting.drain(..due) {
            let before = self.readings.iter().rfind(|(time, _)| *time <= dip.started).unwrap_or(&self.readings[0]);
            let counters = counters.since(&before.1).unwrap_or_default().rose;
            let dip = NicDip { nic: self.endpoint.end.nic.clone(), dip: Dip { counters, ..dip } };
            self.dips.push(dip.clone());
            tell(Live::Dip(dip));
        }
        // A dip that has just begun is not known yet, so the last two readings stay as well.
        let starts: Vec<Timestamp> =
            self.waiting.iter().map(|dip| dip.started).chain(self.finder.undecided_since()).collect();
        let mut next = now;
        for at in (0..self.readings.len()).rev() {
            let time = self.readings[at].0;
            let precedes_a_dip = starts.iter().any(|start| (time..next).contains(start));
            if !precedes_a_dip && at + 2 < self.readings.len() {
                self.readings.remove(at);
            }
            next = time;
        }
        self.readings.push_back((now, counters));
    }
}
