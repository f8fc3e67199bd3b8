//! Each host's monotonic clock against the coordinator's. The hosts' own time of day may be anything.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, SystemTime};

use crate::time::{Timestamp, monotonic};

/// Heartbeats of about a quarter of a minute, in which two clocks drift apart by a millisecond at most.
const READINGS: usize = 32;

pub struct Clocks {
    /// The time of day at which the coordinator's monotonic clock read zero.
    origin: SystemTime,
    /// By host, in nanoseconds: when each of its last readings came, less what it read.
    offsets: HashMap<usize, VecDeque<i128>>,
}

impl Clocks {
    pub fn new() -> Self {
        Self { origin: SystemTime::now() - monotonic(), offsets: HashMap::new() }
    }

    /// The host's clock read `theirs` a moment before ours read `ours`.
    pub fn compare(&mut self, host: usize, theirs: Duration, ours: Duration) {
        let offsets = self.offsets.entry(host).or_default();
        offsets.push_back(ours.as_nanos() as i128 - theirs.as_nanos() as i128);
        if offsets.len() > READINGS {
            offsets.pop_front();
        }
    }

    /// The reading that took the least time to come is the truest.
    fn offset(&self, host: usize) -> i128 {
        self.offsets.get(&host).and_then(|offsets| offsets.iter().copied().min()).unwrap_or(0)
    }

    /// What the host's clock reads when ours reads `ours`.
    pub fn on_host(&self, host: usize, ours: Duration) -> Duration {
        shifted(ours, -self.offset(host))
    }

    pub fn timestamp(&self, ours: Duration) -> Timestamp {
        Timestamp::of(self.origin + ours)
    }

    pub fn timestamp_of_host(&self, host: usize, theirs: Duration) -> Timestamp {
        self.timestamp(shifted(theirs, self.offset(host)))
    }
}

fn shifted(time: Duration, nanoseconds: i128) -> Duration {
    Duration::from_nanos((time.as_nanos() as i128 + nanoseconds).max(0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_that_booted_days_apart_agree_within_the_fastest_heartbeat() {
        let ms = Duration::from_millis;
        let mut clocks = Clocks::new();
        for (ours, delay) in [(100_000, 300), (100_500, 1), (101_000, 40)] {
            clocks.compare(0, ms(ours + 864_000_000), ms(ours + delay));
            clocks.compare(1, ms(ours - 90_000), ms(ours + delay));
        }
        assert_eq!([0, 1].map(|host| clocks.on_host(host, ms(102_001))), [ms(864_102_000), ms(12_000)]);
        assert_eq!(clocks.timestamp_of_host(0, ms(864_102_000)), clocks.timestamp_of_host(1, ms(12_000)));
    }
}
