//! Latency beside a row's load, on a queue pair and a CPU of its own.

use std::time::Duration;

use anyhow::Result;

use crate::failure::{Code, Failure, catch_panic};
use crate::measure::latency::{self, LatencyRole, Until};
use crate::measure::payload::{Payload, PayloadCheck};
use crate::measure::row::{Distribution, Probe};
use crate::measure::samples::Samples;
use crate::measure::verify::Counts;
use crate::measure::workers::Workers;
use crate::spawn::no_thread;
use crate::transport::{Granted, Queues};

const IDLE_TIME: Duration = Duration::from_millis(100);
/// The load's queues are filling for this share of its time, in which no sample counts.
const FILLING_SHARE: f64 = 0.1;

pub struct Prober<'a, Q> {
    workers: Workers<'a, Q>,
    payload: Payload,
    granted: Granted,
    idle_us: Option<Distribution>,
    loaded: Samples,
}

impl<'a, Q: Queues> Prober<'a, Q> {
    pub fn new(workers: Workers<'a, Q>, payload: Payload, granted: Granted) -> Self {
        Self { workers, payload, granted, idle_us: None, loaded: Samples::default() }
    }

    fn time(&mut self, until: Until) -> Result<()> {
        self.loaded.clear();
        self.workers.time_latency(LatencyRole::Alone, until, &self.payload, &mut self.loaded, &|| Ok(()))
    }

    /// Before anything else is sent.
    pub fn measure_idle(&mut self) -> Result<()> {
        self.time(latency::WARM_UP)?;
        self.time(Until { time: Some(IDLE_TIME), ..Until::default() })?;
        self.idle_us = self.workers.latency(&self.loaded);
        self.loaded.clear();
        Ok(())
    }

    /// Measures while `load` runs, which lasts for at least `time`.
    pub fn beside<T>(&mut self, time: Duration, load: impl FnOnce() -> (T, Result<()>)) -> (T, Result<()>) {
        let clock = self.workers.context.clock;
        let now = clock.now();
        let counted = (now + clock.ticks(time.mul_f64(FILLING_SHARE)), now + clock.ticks(time));
        let until = Until { time: Some(time), counted: Some(counted), ..Until::default() };
        std::thread::scope(|scope| {
            let probing = std::thread::Builder::new().spawn_scoped(scope, || catch_panic(|| self.time(until)));
            let (moved, outcome) = load();
            let probed =
                probing.map_err(no_thread).and_then(|thread| thread.join().expect("a panic has become an error"));
            // Whichever failed first has stopped the other, which then takes the peer for gone.
            let is_echo = |error: &anyhow::Error| Failure::of(error).code == Code::PeerLost;
            (moved, if outcome.as_ref().is_err_and(is_echo) { probed.and(outcome) } else { outcome.and(probed) })
        })
    }

    pub fn check(&self) -> Result<PayloadCheck> {
        let none = Counts::none(&self.workers.row);
        self.payload.check(&none, &Counts { own: self.workers.posted(), ..none.clone() })
    }

    pub fn figures(&self) -> Option<Probe> {
        let (idle_us, loaded_us) = (self.idle_us.clone()?, self.workers.latency(&self.loaded));
        Some(Probe {
            p50_ratio: loaded_us.as_ref().map(|loaded| loaded.p50 / idle_us.p50),
            p99_ratio: loaded_us.as_ref().and_then(|loaded| Some(loaded.p99? / idle_us.p99?)),
            loaded_samples: self.loaded.count(),
            idle_us,
            loaded_us,
            traffic_class: self.granted.traffic_class,
            service_level: self.granted.service_level,
        })
    }
}
