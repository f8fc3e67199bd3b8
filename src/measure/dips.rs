//! Finds the times at which a row ran under its own usual rate.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::series::Point;
use crate::machine::counters::{Rise, show_rises};
use crate::plan::units::show_round_number;
use crate::statistics::{median, quantile};
use crate::time::Timestamp;

/// The same as the usual limit of a soak.
const DIP_SHARE: f64 = 0.9;
/// The usual rate is the median of so many points outside dips.
const USUAL_OF: usize = 50;
/// The first usual rate is this quantile of the first points, so that a dip among them shows too.
const FIRST_USUAL: f64 = 0.75;
/// A dip is over after so many points at the usual rate.
const POINTS_TO_RECOVER: u32 = 3;
/// After so many, a row keeps only a dip that costs twice what any before it did.
const MOST_DIPS: u64 = 100;

/// A time in which the rate was under 90% of the row's usual one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Dip {
    /// In RFC 3339.
    #[schemars(with = "String")]
    pub started: Timestamp,
    pub seconds: f64,
    /// The mean while it was low.
    pub gbps: f64,
    pub usual_gbps: f64,
    /// It was not over when the measurement ended.
    pub lasted_to_the_end: bool,
    /// The sending NIC's counters that rose within about a second of it.
    pub counters: Vec<Rise>,
}

#[derive(Default)]
pub struct DipFinder {
    /// They wait until there are enough to tell the usual rate.
    first: Vec<Point>,
    usual: VecDeque<f64>,
    open: Option<OpenDip>,
    /// All that were found, and the most gigabits that one has cost.
    found: u64,
    costliest: f64,
    pub left_out: u64,
}

struct OpenDip {
    low: Point,
    end: Timestamp,
    usual_gbps: f64,
    recovered: u32,
}

impl Dip {
    /// The gigabits that it kept from being sent.
    pub fn cost(&self) -> f64 {
        (self.usual_gbps - self.gbps) * self.seconds
    }

    pub fn end(&self) -> Timestamp {
        self.started.after(Duration::try_from_secs_f64(self.seconds).unwrap_or_default())
    }
}

impl fmt::Display for Dip {
    /// As in "2027-01-04T09:15:00.120Z for 0.35 s at 0 of 392 Gb/s, with symbol_error +3".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [seconds, gbps, usual] = [self.seconds, self.gbps, self.usual_gbps].map(show_round_number);
        let rest = if self.lasted_to_the_end { " or more" } else { "" };
        write!(f, "{} for {seconds} s{rest} at {gbps} of {usual} Gb/s", self.started.to_the_millisecond())?;
        if self.counters.is_empty() { Ok(()) } else { write!(f, ", with {}", show_rises(&self.counters)) }
    }
}

impl DipFinder {
    /// The dips that this point shows to be over. One in which the thread was held up counts neither way.
    pub fn add(&mut self, point: Point) -> Vec<Dip> {
        match point.held_up {
            true => Vec::new(),
            false if !self.usual.is_empty() => Vec::from_iter(self.compare(point)),
            false => {
                self.first.push(point);
                if self.first.len() == USUAL_OF { self.compare_the_first() } else { Vec::new() }
            }
        }
    }

    /// The earliest time at which a dip that is yet to be given may have begun.
    pub fn undecided_since(&self) -> Option<Timestamp> {
        self.first.first().or(self.open.as_ref().map(|open| &open.low)).map(|point| point.time)
    }

    pub fn finish(&mut self) -> Vec<Dip> {
        let mut dips = self.compare_the_first();
        dips.extend(self.close());
        dips
    }

    fn compare_the_first(&mut self) -> Vec<Dip> {
        let usual = quantile(self.first.iter().map(|point| point.gbps), FIRST_USUAL);
        self.usual.extend(usual.into_iter().flat_map(|gbps| [gbps; USUAL_OF]));
        std::mem::take(&mut self.first).into_iter().filter_map(|point| self.compare(point)).collect()
    }

    fn compare(&mut self, point: Point) -> Option<Dip> {
        let usual_gbps = median(self.usual.iter().copied())?;
        if point.gbps < DIP_SHARE * usual_gbps {
            let low = self.open.take().map_or(point, |open| open.low.followed_by(point));
            self.open = Some(OpenDip { low, end: point.end(), usual_gbps, recovered: 0 });
            return None;
        }
        if self.usual.len() == USUAL_OF {
            self.usual.pop_front();
        }
        self.usual.push_back(point.gbps);
        let open = self.open.as_mut()?;
        open.recovered += 1;
        (open.recovered == POINTS_TO_RECOVER).then(|| self.close())?
    }

    fn close(&mut self) -> Option<Dip> {
        let OpenDip { low, end, usual_gbps, recovered } = self.open.take()?;
        let seconds = end.since(low.time).as_secs_f64();
        let lasted_to_the_end = recovered == 0;
        let dip =
            Dip { started: low.time, seconds, gbps: low.gbps, usual_gbps, lasted_to_the_end, counters: Vec::new() };
        self.found += 1;
        if self.found > MOST_DIPS && dip.cost() < 2.0 * self.costliest {
            self.left_out += 1;
            return None;
        }
        self.costliest = self.costliest.max(dip.cost());
        Some(dip)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs of so many points of a second at a rate, which is negative where the thread was held up. Gives each dip's
    /// start, length and rate and whether it lasted to the end, and how many were left out.
    fn dips(runs: &[(usize, f64)]) -> (Vec<(u64, f64, f64, bool)>, u64) {
        let at = |second| Timestamp::from_unix(Duration::from_secs(second));
        let rates = runs.iter().flat_map(|(count, gbps)| std::iter::repeat_n(*gbps, *count));
        let mut finder = DipFinder::default();
        let point =
            |(gbps, second): (f64, _)| Point { time: at(second), seconds: 1.0, gbps: gbps.abs(), held_up: gbps < 0.0 };
        let mut dips: Vec<Dip> = rates.zip(0..).map(point).flat_map(|point| finder.add(point)).collect();
        dips.extend(finder.finish());
        let short = |dip: &Dip| (dip.started.since(at(0)).as_secs(), dip.seconds, dip.gbps, dip.lasted_to_the_end);
        (dips.iter().map(short).collect(), finder.left_out)
    }

    #[test]
    fn a_dip_has_its_start_and_its_length_wherever_it_lies() {
        let runs = [(4, 0.0), (200, 400.0), (500, 100.0), (10, 400.0), (2, 300.0)];
        assert_eq!(dips(&runs).0, [(0, 4.0, 0.0, false), (204, 500.0, 100.0, false), (714, 2.0, 300.0, true)]);
        assert_eq!(dips(&[(9, 400.0), (1, 0.0), (2, 400.0), (1, 200.0), (9, 400.0)]).0, [(9, 4.0, 100.0, false)]);
    }

    #[test]
    fn noise_a_first_burst_a_steadily_slow_link_and_a_thread_that_was_held_up_make_no_dip() {
        for runs in [
            &[(1, 400.0), (1, 370.0)].repeat(80)[..],
            &[(1, 600.0), (90, 400.0)],
            &[(90, 40.0)],
            &[(60, 400.0), (5, -1.0), (9, 400.0)],
        ] {
            assert_eq!(dips(runs), (vec![], 0));
        }
    }

    #[test]
    fn many_small_dips_are_counted_and_do_not_crowd_out_a_long_one() {
        let (found, left_out) = dips(&[[(9, 400.0), (1, 300.0)].repeat(150), vec![(9, 400.0), (7, 0.0)]].concat());
        assert_eq!((found.len(), found.last(), left_out), (101, Some(&(1509, 7.0, 0.0, true)), 50));
    }
}
