//! The distribution of a copy's latency.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::measure::row::Distribution;

pub struct Samples {
    nanoseconds: Histogram<u64>,
    least: f64,
    most: f64,
    mean: f64,
    squares: f64,
}

impl Samples {
    pub fn new() -> Self {
        let nanoseconds = Histogram::new_with_max(u64::MAX, 3).expect("these bounds are valid");
        Self { nanoseconds, least: f64::INFINITY, most: 0.0, mean: 0.0, squares: 0.0 }
    }

    pub fn record(&mut self, time: Duration) {
        self.nanoseconds.saturating_record(time.as_nanos() as u64);
        let micros = time.as_secs_f64() * 1e6;
        let deviation = micros - self.mean;
        self.mean += deviation / self.nanoseconds.len() as f64;
        self.squares += deviation * (micros - self.mean);
        (self.least, self.most) = (self.least.min(micros), self.most.max(micros));
    }

    pub fn distribution(&self) -> Distribution {
        let count = self.nanoseconds.len();
        let at = |quantile| (self.nanoseconds.value_at_quantile(quantile) as f64 / 1e3).clamp(self.least, self.most);
        Distribution {
            min: self.least,
            p50: at(0.5),
            p99: (count >= 100).then(|| at(0.99)),
            p99_9: (count >= 1000).then(|| at(0.999)),
            max: self.most,
            mean: self.mean,
            stdev: (count > 1).then(|| (self.squares / (count - 1) as f64).sqrt()),
        }
    }
}
