//! What one flow moved in each interval of a window that all flows share.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::plan::units::gbps;

const MOST_INTERVALS: u128 = 1000;
/// Longer than hosts differ in their start, and than queues take to fill.
const SHORTEST_MARGIN: Duration = Duration::from_millis(100);
const LONGEST_USUAL_MARGIN: Duration = Duration::from_secs(1);
const LONGEST_MARGIN: Duration = Duration::from_secs(30);

/// In nanoseconds. Flows send for a margin before it and after it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Window {
    margin: u64,
    interval: u64,
    intervals: u64,
}

/// Times are nanoseconds since the flows began.
pub struct Meter {
    window: Window,
    /// By interval.
    messages: Vec<f64>,
}

impl Window {
    pub const WARM_UP: Self = Self { margin: 20_000_000, interval: 60_000_000, intervals: 1 };

    /// A queue pair's first and last completions come sooner than the rest, so the margins outlast the `longest_wait` for one.
    pub fn new(length: Duration, least_interval: Duration, longest_wait: Duration) -> Self {
        let intervals = (length.as_nanos() / least_interval.as_nanos()).clamp(1, MOST_INTERVALS) as u64;
        let margin = (length / 10).clamp(SHORTEST_MARGIN, LONGEST_USUAL_MARGIN);
        let margin = (2 * longest_wait).clamp(margin, LONGEST_MARGIN).as_nanos() as u64;
        Self { margin, interval: length.as_nanos() as u64 / intervals, intervals }
    }

    fn end(self) -> u64 {
        self.margin + self.interval * self.intervals
    }

    /// From the first post until the window ends.
    pub fn until_end(self) -> Duration {
        Duration::from_nanos(self.end())
    }

    pub(super) fn last_post(self) -> u64 {
        self.end() + self.margin
    }
}

impl Meter {
    pub fn new(window: Window) -> Self {
        Self { window, messages: vec![0.0; window.intervals as usize] }
    }

    /// Messages of one queue pair are spread evenly over the time since its last, so that no edge of an interval cuts one.
    pub fn credit(&mut self, from: u64, to: u64, messages: u32) {
        let Window { margin, interval, .. } = self.window;
        let from = from.min(to.saturating_sub(1));
        let first = from.saturating_sub(margin) / interval;
        for (place, credited) in (first..).zip(self.messages.iter_mut().skip(first as usize)) {
            let start = margin + place * interval;
            if start >= to {
                break;
            }
            *credited += f64::from(messages) * (to.min(start + interval) - from.max(start)) as f64 / (to - from) as f64;
        }
    }

    /// The rate and that of the worst interval, for a flow that was watched until this time.
    pub fn gbps(&self, size: u64, until: u64) -> [Option<f64>; 2] {
        let Window { margin, interval, .. } = self.window;
        let watched = until.min(self.window.end()).saturating_sub(margin);
        let rate = |messages: f64, time: u64| gbps(messages * size as f64, time as f64 / 1e9);
        let worst = self.messages[..(watched / interval) as usize].iter().copied().reduce(f64::min);
        [(watched > 0).then(|| rate(self.messages.iter().sum(), watched)), worst.map(|worst| rate(worst, interval))]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In Mb/s, for messages of 1 Mb that complete at these milliseconds. The window is from 100 to 1,100.
    fn read(completions: impl Iterator<Item = u64>, until: u64) -> [Option<f64>; 2] {
        let mut meter = Meter::new(Window::new(Duration::from_secs(1), Duration::from_millis(100), Duration::ZERO));
        completions.map(|time| time * 1_000_000).fold(0, |last, time| {
            meter.credit(last, time, 1);
            time
        });
        meter.gbps(125_000, until * 1_000_000).map(|gbps| gbps.map(|gbps| (gbps * 1e5).round() / 1e2))
    }

    #[test]
    fn messages_that_are_longer_than_an_interval_read_true() {
        assert_eq!(read((1..6).map(|count| count * 320), 9000), [Some(3.13); 2]);
    }

    #[test]
    fn a_flow_that_starves_at_the_windows_edge_is_charged_for_it() {
        assert_eq!(read((1..=600).chain([1600]), 9000), [Some(500.5), Some(1.0)]);
    }

    #[test]
    fn a_flow_that_broke_off_has_its_rate_until_then() {
        assert_eq!(read(1..=350, 350), [Some(1000.0); 2]);
        assert_eq!(read(1..=50, 50), [None; 2]);
    }
}
