//! A bandwidth row over time: a point for each interval, in bounded memory.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::bandwidth::grid;
use super::send_window::Pace;
use super::tap::Cell;
use super::workers::least_interval;
use crate::plan::RowPlan;
use crate::plan::units::gbps;
use crate::time::Timestamp;

/// A day of seconds fits. Past that, each two points become one.
const MOST_POINTS: usize = 100_000;

/// One interval of what the client initiates.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    /// When it began, in RFC 3339.
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub seconds: f64,
    pub gbps: f64,
    /// A thread that posts was held up in it, so a low rate need not be the link's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held_up: bool,
}

/// Makes points of a fixed number of cells each.
pub struct Grouper {
    cell: Duration,
    cells: u32,
    size: u64,
    began: Timestamp,
    /// The cells before the open point, and those in it.
    before: u64,
    taken: u32,
    sum: Cell,
}

#[derive(Clone, Default)]
pub struct Series {
    pub points: Vec<Point>,
    /// How often they have been halved.
    halvings: u32,
    /// How many points the last one stands for.
    in_the_last: u64,
}

impl Point {
    pub fn end(&self) -> Timestamp {
        self.time.after(Duration::try_from_secs_f64(self.seconds).unwrap_or_default())
    }

    /// This one and the `next` as one.
    pub fn followed_by(self, next: Self) -> Self {
        let seconds = self.seconds + next.seconds;
        let gbps = (self.gbps * self.seconds + next.gbps * next.seconds) / seconds;
        Self { time: self.time, seconds, gbps, held_up: self.held_up || next.held_up }
    }

    /// This one and that of another NIC at the same time, as one.
    pub fn beside(self, other: Self) -> Self {
        Self { gbps: self.gbps + other.gbps, held_up: self.held_up || other.held_up, ..self }
    }
}

/// The width of a row's cells, of which `interval` is a whole number.
pub fn cell_width(row: &RowPlan, interval: Duration) -> Duration {
    interval / (interval.div_duration_f64(grid(row)) as u32).max(1)
}

impl Grouper {
    /// A point for each `interval`.
    pub fn by_interval(row: &RowPlan, interval: Duration, began: Timestamp) -> Self {
        let cell = cell_width(row, interval);
        let cells = interval.div_duration_f64(cell).round() as u32;
        Self { cell, cells, size: row.size, began, before: 0, taken: 0, sum: Cell::default() }
    }

    /// Points of the same cells that are as short as can show a dip.
    pub fn for_dips(&self, row: &RowPlan, pace: Pace) -> Self {
        let (messages, time) = least_interval(row, pace);
        let per_message = pace.seconds_per_message.max(row.rate.map_or(0.0, f64::recip));
        let least = time.as_secs_f64().max(messages as f64 * per_message);
        Self { cells: ((least / self.cell.as_secs_f64() - 1e-6).ceil() as u32).max(1), ..*self }
    }

    /// The point that this cell completes.
    pub fn add(&mut self, cell: Cell) -> Option<Point> {
        self.sum = self.sum.plus(cell);
        self.taken += 1;
        (self.taken == self.cells).then(|| self.take())
    }

    /// What is left at the end, if that is half a point or more.
    pub fn rest(&mut self) -> Option<Point> {
        (2 * self.taken >= self.cells).then(|| self.take())
    }

    fn take(&mut self) -> Point {
        let Cell { messages, is_unsure } = std::mem::take(&mut self.sum);
        let (time, seconds) =
            (self.began.after(self.cell.mul_f64(self.before as f64)), (self.cell * self.taken).as_secs_f64());
        self.before += u64::from(std::mem::take(&mut self.taken));
        Point { time, seconds, gbps: gbps(messages * self.size as f64, seconds), held_up: is_unsure }
    }
}

impl Series {
    pub fn add(&mut self, point: Point) {
        if let Some(last) = self.points.last_mut().filter(|_| self.in_the_last < 1 << self.halvings) {
            *last = last.followed_by(point);
            self.in_the_last += 1;
            return;
        }
        if self.points.len() == MOST_POINTS {
            self.points = self.points.as_chunks().0.iter().map(|[first, second]| first.followed_by(*second)).collect();
            self.halvings += 1;
        }
        self.points.push(point);
        self.in_the_last = 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Op, Test};

    #[test]
    fn cells_make_points_of_the_interval_and_a_short_rest_makes_none() {
        let row = RowPlan::example(Op::Write, Test::Bw, 125_000);
        let began = Timestamp::from_unix(Duration::from_secs(5));
        let mut grouper = Grouper::by_interval(&row, Duration::from_millis(45), began);
        let cell = |number| Cell { messages: 450.0, is_unsure: number == 5 };
        let points: Vec<Point> = (0..9).filter_map(|number| grouper.add(cell(number))).collect();
        let point = |time, held_up| Point { time, seconds: 0.045, gbps: 40.0, held_up };
        assert_eq!(points, [point(began, false), point(began.after(Duration::from_millis(45)), true)]);
        assert_eq!(grouper.rest(), None);
    }

    #[test]
    fn a_long_series_is_halved_and_keeps_its_time_and_its_bytes() {
        let mut series = Series::default();
        let count = 4 * MOST_POINTS as u64 + 3;
        for second in 0..count {
            let time = Timestamp::from_unix(Duration::from_secs(second));
            series.add(Point { time, seconds: 1.0, gbps: (second % 4) as f64, held_up: false });
        }
        let (last, whole) = series.points.split_last().unwrap();
        assert!(whole.len() == MOST_POINTS / 2 && whole.iter().all(|point| (point.seconds, point.gbps) == (8.0, 1.5)));
        assert_eq!((last.end(), last.gbps), (Timestamp::from_unix(Duration::from_secs(count)), 1.0));
    }
}
