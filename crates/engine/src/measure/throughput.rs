//! What one direction of a flow moved, over all its threads.

use plan::units::gbps;
use serde::{Deserialize, Serialize};

use super::clock::Clock;
use super::row::Loss;
use super::task::Report;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Throughput {
    /// A message that straddles an edge of the window counts in proportion.
    pub messages: f64,
    pub seconds: f64,
    pub intervals: Option<Intervals>,
    /// The longest that any one thread was not running, and the part of that in which its queues ran empty.
    pub off_cpu_seconds: f64,
    pub starved_seconds: f64,
    /// The CPU time of the threads that posted, over the time that passed.
    pub cpus_busy: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intervals {
    /// The length of the shortest interval.
    pub seconds: f64,
    pub worst_gbps: f64,
    /// The best rate among the intervals in which the queues were not starved, and at least the mean.
    pub best_gbps: f64,
    /// The worst rate among the intervals in which the queues were not starved.
    pub worst_undisturbed_gbps: Option<f64>,
}

impl Intervals {
    pub fn with(self, other: Self) -> Self {
        let undisturbed = self.worst_undisturbed_gbps.into_iter().chain(other.worst_undisturbed_gbps);
        Self {
            seconds: self.seconds.min(other.seconds),
            worst_gbps: self.worst_gbps.min(other.worst_gbps),
            best_gbps: self.best_gbps.max(other.best_gbps),
            worst_undisturbed_gbps: undisturbed.reduce(f64::min),
        }
    }
}

impl Throughput {
    /// Sums the threads, from the earliest start of a window to the latest end. `None` if no window opened.
    pub fn of(threads: &[Report], clock: Clock) -> Option<Self> {
        let windows = || threads.iter().filter_map(|thread| thread.window.as_ref());
        let ticks = windows().map(|it| it.end).max()? - windows().map(|it| it.start).min()?;
        let longest = |of: fn(&Report) -> u64| clock.seconds(threads.iter().map(of).max().unwrap_or(0).min(ticks));
        let on_cpu = |thread: &Report| 1.0 - thread.off_cpu as f64 / thread.watched.max(1) as f64;
        Some(Self {
            messages: threads.iter().map(|thread| thread.messages).sum(),
            seconds: clock.seconds(ticks.max(1)),
            intervals: None,
            off_cpu_seconds: longest(|thread| thread.off_cpu.max(thread.starved)),
            starved_seconds: longest(|thread| thread.starved),
            cpus_busy: threads.iter().map(on_cpu).sum(),
        })
    }

    pub fn gbps(&self, size: u64) -> f64 {
        gbps(self.messages * size as f64, self.seconds)
    }

    pub fn mpps(&self) -> f64 {
        self.messages / self.seconds / 1e6
    }

    /// Corrects the sender's figures to what arrived, and to the time that it took to arrive. On an unreliable
    /// transport a request completes as soon as it is sent.
    pub fn delivered(self, loss: Loss, arrival_seconds: Option<f64>) -> Self {
        let arrived = (loss.sent - loss.lost) as f64;
        let messages = (self.messages * arrived / loss.sent as f64).round();
        let seconds = arrival_seconds.map_or(0.0, |seconds| seconds * messages / arrived).max(self.seconds);
        // The intervals were measured at the sender, so they are dropped if the receiver got less or took longer.
        let intervals = self.intervals.filter(|_| loss.lost == 0 && seconds < 1.02 * self.seconds);
        Self { messages, seconds, intervals, ..self }
    }

    /// The worst interval's rate, capped at the overall rate. The cap matters only through rounding, when the
    /// receiver took a little longer, or when the flow was stopped.
    pub fn worst_gbps(&self, size: u64) -> Option<f64> {
        Some(self.intervals?.worst_gbps.min(self.gbps(size)))
    }
}
