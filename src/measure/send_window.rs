//! Warm-up, which learns the link's pace, and from it how much to keep in flight.

use std::time::Duration;

use anyhow::Result;

use crate::plan::{Batching, Length, RowPlan};

const WARM_UP_SECONDS: f64 = 0.02;
/// What is kept in flight takes this long to send. That rides out a late poll or a long link, and is short enough that no
/// queue pair waits behind the others until its ACK timeout, which would make it send everything again.
const DRAIN_SECONDS: f64 = 0.05;
/// A round trip is shorter than the ACK timeout, so a message that takes longer than this is bound by the rate of the link.
const LONGEST_ROUND_TRIP_SECONDS: f64 = 0.06;
/// When the first message takes this long, warm-up takes that for the pace and sends no more.
const VERY_SLOW_SECONDS: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SendWindow {
    /// Requests in flight on a queue.
    pub depth: u32,
    /// On a link too slow for a message on every queue: how many have one at a time.
    pub turns: Option<u32>,
    pub batching: Batching,
    /// The pace of all queues together. 0 when it is not known.
    pub seconds_per_message: f64,
}

impl SendWindow {
    /// All that the row has room for.
    pub fn full(row: &RowPlan, seconds_per_message: f64) -> Self {
        Self { depth: row.depth(), turns: None, batching: row.batching(row.depth()), seconds_per_message }
    }

    /// As much as lets the row end near its duration.
    pub fn fit(row: &RowPlan, seconds_per_message: f64) -> Self {
        let full = Self::full(row, seconds_per_message);
        // A depth that was asked for gives way only where the row has no time to send that much.
        let drain = match (row.tuning.depth, row.length) {
            (None, _) => DRAIN_SECONDS,
            (Some(_), Length::Time(duration)) => duration.as_secs_f64().max(DRAIN_SECONDS),
            (Some(_), Length::Count(_)) => return full,
        };
        // A second message hides the round trip between two.
        let least = if seconds_per_message < LONGEST_ROUND_TRIP_SECONDS { 2 } else { 1 };
        let total = ((drain / seconds_per_message) as u32).max(least);
        let batching = row.batching((total / row.qps).clamp(1, full.depth));
        let depth = (total / row.qps).clamp(batching.least_depth().min(full.depth), full.depth);
        let turns = (total < row.qps && batching == Batching::SINGLE).then_some(total.max(row.threads));
        Self { depth, turns, batching, seconds_per_message }
    }

    /// Whether the messages that are partly sent at any moment are under 1% of those that fit in `time`.
    pub fn is_fine_grained(&self, row: &RowPlan, time: Duration) -> bool {
        100.0 * f64::from(row.qps * self.batching.signal_every) * self.seconds_per_message < time.as_secs_f64()
    }

    pub fn total(&self, row: &RowPlan) -> u32 {
        self.turns.map_or(self.depth * row.qps, |turns| turns / row.threads * row.threads)
    }
}

/// Sends ever larger rounds, and gives the seconds that a message takes. `round` sends a count at a known pace, and times it.
pub fn warm_up(row: &RowPlan, mut round: impl FnMut(u64, f64) -> Result<f64>) -> Result<f64> {
    let room = u64::from(row.depth()) * u64::from(row.qps);
    let mut count = 1;
    let mut pace = None;
    let mut spent = 0.0;
    let mut level_rounds = 0;
    loop {
        let seconds = round(count, pace.unwrap_or(0.0))?;
        let found = seconds / count as f64;
        // While more in flight makes each message faster, the round trip is still what limits. One round without a gain
        // may be a stall, so it takes two.
        let improves = pace.is_none_or(|best| found < 0.75 * best) && count < room;
        level_rounds = if improves { 0 } else { level_rounds + 1 };
        let best = *pace.insert(found.min(pace.unwrap_or(found)));
        spent += seconds;
        count *= match seconds {
            _ if best > LONGEST_ROUND_TRIP_SECONDS => 1,
            quick if quick < WARM_UP_SECONDS / 4.0 => 4,
            _ => 2,
        };
        if best > VERY_SLOW_SECONDS || (level_rounds >= 2 && spent + count as f64 * best > 2.0 * WARM_UP_SECONDS) {
            return Ok(best);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Op, Test, Tuning};

    fn row(size: u64, depth: Option<u32>) -> RowPlan {
        RowPlan { qps: 4, tuning: Tuning { depth, ..Tuning::default() }, ..RowPlan::example(Op::Write, Test::Bw, size) }
    }

    /// The send window on a link of this rate and round trip, with a stall in one round, and the seconds of warm-up.
    fn on_link(row: &RowPlan, gbps: f64, round_trip: f64, stalled_round: usize) -> (SendWindow, f64) {
        let mut rounds = Vec::new();
        let pace = warm_up(row, |count, _| {
            let stall = if rounds.len() == stalled_round { 0.2 } else { 0.0 };
            rounds.push(round_trip + stall + (count * row.size * 8) as f64 / gbps / 1e9);
            Ok(rounds[rounds.len() - 1])
        });
        (SendWindow::fit(row, pace.unwrap()), rounds.iter().sum())
    }

    #[test]
    fn a_fast_link_gets_the_whole_depth_after_a_short_warm_up() {
        for row in [row(8, None), row(64 << 10, None), row(1 << 20, Some(512))] {
            let (window, seconds) = on_link(&row, 400.0, 4e-6, usize::MAX);
            assert_eq!((window.depth, window.turns), (row.depth(), None));
            assert!((0.008..0.05).contains(&seconds), "{seconds}");
        }
    }

    #[test]
    fn neither_distance_nor_a_stall_is_taken_for_a_slow_link() {
        assert_eq!(on_link(&row(64 << 10, None), 100.0, 0.04, usize::MAX).0.depth, 128);
        for stalled_round in 0..6 {
            for round_trip in [4e-6, 1e-3, 1e-2] {
                assert_eq!(
                    on_link(&row(64 << 10, None), 100.0, round_trip, stalled_round).0.depth,
                    128,
                    "{stalled_round}, {round_trip}"
                );
            }
        }
    }

    #[test]
    fn a_slow_link_gets_what_it_can_drain() {
        let (window, seconds) = on_link(&row(8 << 20, None), 0.02, 1e-3, usize::MAX);
        assert_eq!((window.depth, window.turns, seconds.round()), (1, Some(1), 3.0));
        let (window, _) = on_link(&row(4096, None), 0.02, 1e-3, usize::MAX);
        assert_eq!((window.depth, window.turns, window.batching.signal_every), (7, None, 1));
        let counted =
            |size| on_link(&RowPlan { length: Length::Count(9), ..row(size, None) }, 0.02, 1e-3, usize::MAX).0.turns;
        assert_eq!([64 << 10, 1 << 20].map(counted), [Some(2), Some(1)]);
    }
}
