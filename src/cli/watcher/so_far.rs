//! A run with `--interval` as it stands, for the files that are saved before it ends.

use std::time::{Duration, Instant};

use crate::failure::{Code, Failure};
use crate::measure::result::RunResult;
use crate::measure::row::{Bandwidth, Figures, History, NicDip, Row, RowSettings};
use crate::measure::series::{Point, Series};
use crate::plan::RowPlan;
use crate::session::client::Live;

/// Each saving writes the whole series, so the time between two grows with the row, between these.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct SoFar {
    /// The row that is running, without figures.
    pub row: Row,
    series: Series,
    dips: Vec<NicDip>,
    began: Instant,
    due: Instant,
}

impl SoFar {
    pub fn new(plan: &RowPlan) -> Self {
        let settings = RowSettings { qps: Some(plan.qps), bidir: plan.bidir, ..RowSettings::default() };
        let row = Row::new(Some(plan.op), plan.size, Figures::Bw(Bandwidth::default()), settings);
        Self { row, series: Series::default(), dips: Vec::new(), began: Instant::now(), due: Instant::now() }
    }

    pub fn add(&mut self, live: Live) {
        match live {
            Live::Point(point) => self.series.add(point),
            Live::Dip(dip) => {
                self.dips.push(dip);
                self.due = Instant::now();
            }
        }
    }

    /// `earlier` with this row as its last, if it is time to save that.
    pub fn when_due(&mut self, earlier: &RunResult) -> Option<RunResult> {
        if Instant::now() < self.due {
            return None;
        }
        let Point { time, seconds, gbps, .. } = self.series.points.iter().copied().reduce(Point::followed_by)?;
        self.due = Instant::now() + (self.began.elapsed() / 20).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let messages = gbps * 1e9 / 8.0 * seconds / self.row.size as f64;
        let bandwidth = Bandwidth {
            messages: messages as u64,
            seconds,
            gbps,
            mpps: messages / seconds / 1e6,
            history: History { series: self.series.points.clone(), dips: self.dips.clone(), further_dips: None },
            ..Bandwidth::default()
        };
        let mut result = earlier.clone();
        result.results.push(Row {
            started: Some(time),
            figures: Figures::Bw(bandwidth),
            cut_short: true,
            ..self.row.clone()
        });
        result.error = Some(Failure::new(Code::Other, "this was saved while the run went on"));
        Some(result)
    }
}
