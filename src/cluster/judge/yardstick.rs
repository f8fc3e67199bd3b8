//! What a rail's measurements are held against.

use std::collections::BTreeMap;

use super::trial::{Flaw, Outcome, Symptom, Trial, losses, outcome_of_error};
use super::{median, quantile};
use crate::cluster::evidence::Reading;
use crate::cluster::limits::Limits;
use crate::cluster::verdict::Grade;
use crate::plan::units::show_number;

/// Above this share of its rail's median a NIC is like the rest, and a limit that it misses is not its own fault.
const ALIKE: f64 = 0.95;
/// The same on a rail that misses its limit, where figures scatter more.
const ALIKE_WHEN_SLOW: f64 = 0.75;
const ALIKE_IN_LATENCY: f64 = 1.25;
/// A figure that is this much better than another is not so by noise.
pub const CLEARLY: f64 = 1.1;

#[derive(Clone, Copy, Default)]
pub struct Yardstick {
    pub expected_gbps: Option<f64>,
    pub median_gbps: Option<f64>,
    pub median_us: Option<f64>,
    /// A bandwidth under it fails.
    limit_gbps: f64,
    /// A bandwidth under it stands out from its rail.
    floor_gbps: f64,
    limit_us: Option<f64>,
    /// A latency above it fails, and stands out from its rail.
    ceiling_us: Option<f64>,
    /// Most of the rail loses packets, so that loss singles out no NIC.
    pub loss_is_usual: bool,
}

impl Yardstick {
    /// Against the fleet only: loopback may be far from the port's rate, on either side.
    pub fn for_loopback(nics: &[Vec<&Reading>], limits: &Limits) -> Self {
        let limits = Limits { max_latency_us: None, ..*limits };
        Self { loss_is_usual: true, ..Self::new(None, usual_gbps(nics), usual_latency(nics), &limits) }
    }

    /// `nics` holds each NIC's readings along the rail.
    pub fn for_wire(nics: &[Vec<&Reading>], port_gbps: Option<f64>, limits: &Limits) -> Self {
        let expected = limits.expect_gbps.or(port_gbps);
        let limit = expected.map_or(f64::INFINITY, |gbps| gbps * limits.fail_percent / 100.0);
        let median = usual_gbps(nics).filter(|gbps| *gbps >= limit).or_else(|| unspoiled_gbps(nics));
        let measured = || nics.iter().filter(|readings| !readings.is_empty());
        let lossy = measured().filter(|readings| readings.iter().all(|reading| losses(reading).next().is_some()));
        let loss_is_usual = 2 * lossy.count() > measured().count();
        Self { loss_is_usual, ..Self::new(expected, median, usual_latency(nics), limits) }
    }

    fn new(expected_gbps: Option<f64>, median_gbps: Option<f64>, median_us: Option<f64>, limits: &Limits) -> Self {
        let limit_gbps = expected_gbps.or(median_gbps).unwrap_or(0.0) * limits.fail_percent / 100.0;
        let floor_gbps = match median_gbps {
            None => limit_gbps,
            Some(median) if median < limit_gbps => median * ALIKE_WHEN_SLOW,
            Some(median) => limit_gbps.min(median * ALIKE).max(median * limits.warn_percent / 100.0),
        };
        let limit_us = limits.max_latency_us;
        let ceiling = |median: f64| {
            (median * limits.latency_factor).min(limit_us.unwrap_or(f64::INFINITY).max(median * ALIKE_IN_LATENCY))
        };
        let ceiling_us = median_us.map(ceiling).or(limit_us);
        Self {
            expected_gbps,
            median_gbps,
            median_us,
            limit_gbps,
            floor_gbps,
            limit_us,
            ceiling_us,
            loss_is_usual: false,
        }
    }

    /// With latency held against `far_us` in place of the median.
    pub fn for_long_paths(self, far_us: f64, limits: &Limits) -> Self {
        Self { ceiling_us: Self::new(None, None, Some(far_us), limits).ceiling_us, ..self }
    }

    /// For a path between two rails: the slower one's bandwidth, and any latency, since it has more hops.
    pub fn across(&self, other: &Self) -> Self {
        let slower = if self.floor_gbps <= other.floor_gbps { self } else { other };
        Self { limit_us: None, ceiling_us: None, loss_is_usual: self.loss_is_usual || other.loss_is_usual, ..*slower }
    }

    pub fn grade(&self, trial: &Trial) -> Outcome {
        let reading = trial.reading();
        let slow = reading.gbps.filter(|gbps| *gbps < self.floor_gbps).map(|gbps| Flaw {
            grade: if self.allows(gbps) { Grade::Warn } else { Grade::Fail },
            symptom: Symptom::Slow,
        });
        match (outcome_of_error(reading), slow) {
            (Some(Outcome::Void), Some(flaw)) if flaw.grade == Grade::Fail => return Outcome::Flawed(flaw),
            (Some(outcome), _) => return outcome,
            (None, _) => {}
        }
        let is_steadily_slow = |worst: f64| slow.is_some() && reading.gbps.is_some_and(|gbps| worst * CLEARLY >= gbps);
        let worst = reading.worst_interval_gbps.filter(|worst| trial.is_of_soak() && !is_steadily_slow(*worst));
        let dips = worst.is_some_and(|gbps| gbps < self.limit_gbps.min(self.floor_gbps));
        let late = reading.latency_us.zip(self.ceiling_us).is_some_and(|(latency, ceiling)| latency > ceiling);
        let lossy = !self.loss_is_usual && losses(reading).next().is_some();
        let flaws = [
            slow.filter(|_| !dips),
            dips.then_some(Flaw::fail(Symptom::Dip)),
            late.then_some(Flaw::fail(Symptom::Late)),
            lossy.then_some(Flaw { grade: Grade::Warn, symptom: Symptom::Lossy }),
        ];
        flaws.into_iter().flatten().max().map_or(Outcome::Clean, Outcome::Flawed)
    }

    /// Whether any NIC of the rail gave a figure.
    pub fn is_measured(&self) -> bool {
        self.median_gbps.or(self.median_us).is_some()
    }

    /// The absolute limit that the rail's medians miss.
    pub fn missed_by_rail(&self) -> Option<String> {
        self.missed(self.median_gbps, self.median_us)
    }

    pub fn allows(&self, gbps: f64) -> bool {
        gbps >= self.limit_gbps
    }

    /// The absolute limit that these figures miss. A clean trial can miss one, on a rail that does.
    pub fn missed(&self, gbps: Option<f64>, latency_us: Option<f64>) -> Option<String> {
        let slow = gbps.filter(|gbps| !self.allows(*gbps)).map(|gbps| self.show_gbps(gbps));
        let late = latency_us.zip(self.limit_us).filter(|(latency, limit)| latency > limit);
        slow.or(late.map(|(latency, limit)| {
            format!("a read latency of {} µs, over the limit of {}", show_number(latency), show_number(limit))
        }))
    }

    fn show_gbps(&self, gbps: f64) -> String {
        let share = |whole: f64| (100.0 * gbps / whole).floor();
        match (self.expected_gbps.filter(|_| !self.allows(gbps)), self.median_gbps) {
            (Some(expected), _) => {
                format!("{} Gb/s, {}% of the expected {expected}", show_number(gbps), share(expected))
            }
            (_, Some(median)) => {
                format!(
                    "{} Gb/s, {}% of the rail's median of {}",
                    show_number(gbps),
                    share(median),
                    show_number(median)
                )
            }
            _ => format!("{} Gb/s", show_number(gbps)),
        }
    }

    /// The flaw in words, with its figures.
    pub fn describe(&self, trial: &Trial, symptom: Symptom) -> String {
        let reading = trial.reading();
        let error = reading.error.as_ref().map_or(String::new(), |error| format!(" ({error})"));
        match symptom {
            Symptom::Slow => self.show_gbps(reading.gbps.unwrap_or_default()),
            Symptom::Dip => format!("dips to {}", self.show_gbps(reading.worst_interval_gbps.unwrap_or_default())),
            Symptom::Late => {
                let usual = self.median_us.map(|median| format!(" (the rail's median is {})", show_number(median)));
                let latency = show_number(reading.latency_us.unwrap_or_default());
                format!("a read latency of {latency} µs{}", usual.unwrap_or_default())
            }
            Symptom::Lossy => {
                let rises: BTreeMap<_, _> = losses(reading).map(|counter| (&counter.name, counter.by)).collect();
                let rises: Vec<_> = rises.iter().map(|(name, by)| format!("{name} +{by}")).collect();
                format!("lost packets ({})", rises.join(", "))
            }
            Symptom::Dead => format!("no traffic{error}"),
            Symptom::Corrupt => format!("a damaged payload{error}"),
        }
    }
}

/// Whether `better` is free of the symptom of `flawed` by more than noise.
pub fn clearly_better(better: &Trial, flawed: &Trial, symptom: Symptom) -> bool {
    let (good, bad) = (better.reading(), flawed.reading());
    let exceeds =
        |high: Option<f64>, low: Option<f64>, by: f64| high.zip(low).is_some_and(|(high, low)| high > low * by);
    better.is_clean()
        && match symptom {
            Symptom::Slow => exceeds(good.gbps, bad.gbps, CLEARLY),
            Symptom::Late => exceeds(bad.latency_us, good.latency_us, ALIKE_IN_LATENCY),
            _ => true,
        }
}

/// Taken NIC by NIC, because one bad host in three spoils two pairs in three.
fn usual_gbps(nics: &[Vec<&Reading>]) -> Option<f64> {
    median(nics.iter().filter_map(|readings| median(readings.iter().filter_map(|reading| reading.gbps))))
}

/// Negated, so that the better of two in the middle is taken here too.
fn usual_latency(nics: &[Vec<&Reading>]) -> Option<f64> {
    let of_nic = |readings: &Vec<&Reading>| median(readings.iter().filter_map(|reading| Some(-reading.latency_us?)));
    median(nics.iter().filter_map(of_nic)).map(|latency| -latency)
}

/// The median of the figures that are near the rail's best: what it carries where no bad part is in the way.
fn unspoiled_gbps(nics: &[Vec<&Reading>]) -> Option<f64> {
    const NEAR: f64 = 0.93;
    let best = |readings: &Vec<&Reading>| readings.iter().filter_map(|reading| reading.gbps).reduce(f64::max);
    let top = quantile(nics.iter().filter_map(best), 0.75)?;
    median(nics.iter().flatten().filter_map(|reading| reading.gbps).filter(|gbps| *gbps >= top * NEAR))
}
