//! What a rail's measurements are held against.

use super::measurement::{Flaw, GradedMeasurement, Outcome, Symptom, losses, outcome_of_error, resent_share};
use super::thresholds::{
    BEST_OF_A_RAIL, CLEARLY_BETTER, CLEARLY_LATER, LIKE_ITS_RAIL, LIKE_ITS_SLOW_RAIL, LONG_PATHS_SHARE,
    LONGEST_DETOUR_US, NEAR_THE_BEST, RESENDS_OVER_THE_USUAL, is_most,
};
use crate::cluster::evidence::Reading;
use crate::cluster::limits::ClusterLimits;
use crate::cluster::verdict::Grade;
use crate::machine::ceiling::best_of_like;
use crate::statistics::{median, quantile};

#[derive(Clone, Copy, Debug, Default)]
pub struct Baseline {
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
    /// The share of its packets that SRD usually sends again on this rail.
    resent_share: f64,
    /// The rail's flows collide while all run, so its median is that of flows alone.
    pub is_of_retests: bool,
    /// `median_gbps` is what like NICs of other rails reach.
    pub is_of_like_nics: bool,
}

/// A figure that misses an absolute limit.
#[derive(Clone, Copy, Debug)]
pub enum Miss {
    Slow { gbps: f64 },
    Late { latency_us: f64, limit_us: f64 },
}

impl Baseline {
    /// Against the fleet only: loopback may be far from the port's rate, on either side.
    pub fn for_loopback(nics: &[Vec<&Reading>], limits: &ClusterLimits) -> Self {
        let limits = ClusterLimits { max_latency_us: None, ..*limits };
        Self { loss_is_usual: true, ..Self::new(None, usual_gbps(nics), usual_latency(nics), &limits) }
    }

    /// For a loopback that has no rail to be compared with: against the best that two like ones reach, as far as that
    /// is needed to fill the port.
    pub fn for_like_loopbacks(nics: &[Vec<&Reading>], expected_gbps: Option<f64>, limits: &ClusterLimits) -> Self {
        let limits = ClusterLimits { max_latency_us: None, ..*limits };
        let best = best_of_like(nics.iter().filter_map(|readings| median(readings.iter().filter_map(|it| it.gbps))));
        let needed = best.map(|best| best.min(expected_gbps.unwrap_or(best)));
        Self { loss_is_usual: true, is_of_like_nics: true, ..Self::new(None, needed, usual_latency(nics), &limits) }
    }

    /// For a loopback that only its port can be compared with. It must reach this `share` of the usual limit.
    pub fn for_lone_loopback(expected_gbps: f64, share: f64, limits: &ClusterLimits) -> Self {
        Self::new(
            Some(expected_gbps),
            None,
            None,
            &ClusterLimits { fail_percent: limits.fail_percent * share, ..*limits },
        )
    }

    /// `nics` holds each NIC's readings along the rail.
    pub fn for_wire(nics: &[Vec<&Reading>], expected: Option<f64>, limits: &ClusterLimits) -> Self {
        let limit = expected.map_or(f64::INFINITY, |gbps| limits.least_of(gbps));
        let median = usual_gbps(nics).filter(|gbps| *gbps >= limit).or_else(|| unspoiled_gbps(nics));
        let measured = || nics.iter().filter(|readings| !readings.is_empty());
        let lossy = measured().filter(|readings| readings.iter().all(|reading| has_plain_losses(reading)));
        let resent_share = self::median(nics.iter().flatten().map(|reading| resent_share(reading))).unwrap_or(0.0);
        let loss_is_usual = is_most(lossy.count(), measured().count());
        Self { loss_is_usual, resent_share, ..Self::new(expected, median, unspoiled_latency(nics, limits), limits) }
    }

    fn new(
        expected_gbps: Option<f64>,
        median_gbps: Option<f64>,
        median_us: Option<f64>,
        limits: &ClusterLimits,
    ) -> Self {
        let limit_gbps = limits.least_of(expected_gbps.or(median_gbps).unwrap_or(0.0));
        let floor_gbps = match median_gbps {
            None => limit_gbps,
            Some(median) if median < limit_gbps => median * LIKE_ITS_SLOW_RAIL,
            Some(median) => limit_gbps.min(median * LIKE_ITS_RAIL).max(median * limits.warn_percent / 100.0),
        };
        let limit_us = limits.max_latency_us;
        let ceiling = |median: f64| {
            (median * limits.latency_factor).min(limit_us.unwrap_or(f64::INFINITY).max(median * CLEARLY_LATER))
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
            resent_share: 0.0,
            is_of_retests: false,
            is_of_like_nics: false,
        }
    }

    /// With latency held against `far_us` in place of the median.
    pub fn for_long_paths(self, far_us: f64, limits: &ClusterLimits) -> Self {
        Self { ceiling_us: Self::new(None, None, Some(far_us), limits).ceiling_us, ..self }
    }

    /// With room for a path that is this many microseconds longer, as far as the user's own limit allows.
    pub fn with_detour(self, detour_us: f64) -> Self {
        let longer = |ceiling: f64| (ceiling + detour_us).min(self.limit_us.unwrap_or(f64::INFINITY).max(ceiling));
        Self { ceiling_us: self.ceiling_us.map(longer), ..self }
    }

    /// With the bandwidth that flows reach alone in place of the median.
    pub fn of_retests(self, gbps: f64, limits: &ClusterLimits) -> Self {
        let Self { median_gbps, floor_gbps, .. } = Self::new(self.expected_gbps, Some(gbps), None, limits);
        Self { median_gbps, floor_gbps, is_of_retests: true, ..self }
    }

    /// For a path between two leaves, whose links carry this `share` of a NIC's rate.
    pub fn between_leaves(self, share: f64) -> Self {
        Self {
            expected_gbps: self.expected_gbps.map(|gbps| gbps * share),
            median_gbps: self.median_gbps.map(|gbps| gbps * share),
            limit_gbps: self.limit_gbps * share,
            floor_gbps: self.floor_gbps * share,
            ..self.with_detour(LONGEST_DETOUR_US)
        }
    }

    /// For a path between two rails: the slower one's bandwidth, and a latency with room for more hops.
    pub fn across(&self, other: &Self) -> Self {
        let slower = if self.floor_gbps <= other.floor_gbps { self } else { other };
        let ceiling_us = self.ceiling_us.zip(other.ceiling_us).map(|(own, other)| own.max(other) + LONGEST_DETOUR_US);
        Self { limit_us: None, ceiling_us, loss_is_usual: self.loss_is_usual || other.loss_is_usual, ..*slower }
    }

    pub fn grade(&self, graded: &GradedMeasurement) -> Outcome {
        let reading = graded.reading();
        let slow = reading.gbps.filter(|gbps| *gbps < self.floor_gbps);
        let slow =
            slow.map(|gbps| if self.allows(gbps) { Flaw::warn(Symptom::Slow) } else { Flaw::fail(Symptom::Slow) });
        match (outcome_of_error(reading), slow) {
            (Some(Outcome::Void), Some(flaw)) if flaw.grade == Grade::Fail => return Outcome::Flawed(flaw),
            (Some(outcome), _) => return outcome,
            (None, _) => {}
        }
        let is_steadily_slow =
            |worst: f64| slow.is_some() && reading.gbps.is_some_and(|gbps| worst * CLEARLY_BETTER >= gbps);
        let worst = reading.worst_interval_gbps.filter(|worst| graded.is_of_soak() && !is_steadily_slow(*worst));
        let dips = worst.is_some_and(|gbps| gbps < self.limit_gbps.min(self.floor_gbps));
        let late = reading.latency_us.zip(self.ceiling_us).is_some_and(|(latency, ceiling)| latency > ceiling);
        let resends =
            losses(reading).next().is_some() && resent_share(reading) > RESENDS_OVER_THE_USUAL * self.resent_share;
        let lossy = !self.loss_is_usual && (has_plain_losses(reading) || resends);
        let flaws = [
            slow.filter(|_| !dips),
            dips.then_some(Flaw::fail(Symptom::Dip)),
            late.then_some(Flaw::fail(Symptom::Late)),
            lossy.then_some(Flaw::warn(Symptom::Lossy)),
        ];
        flaws.into_iter().flatten().max().map_or(Outcome::Clean, Outcome::Flawed)
    }

    /// Whether any NIC of the rail gave a figure.
    pub fn is_measured(&self) -> bool {
        self.median_gbps.or(self.median_us).is_some()
    }

    pub fn allows(&self, gbps: f64) -> bool {
        gbps >= self.limit_gbps
    }

    /// The absolute limit that the rail's medians miss.
    pub fn missed_by_rail(&self) -> Option<Miss> {
        self.missed(self.median_gbps, self.median_us)
    }

    /// The absolute limit that these figures miss. A clean measurement can miss one, on a rail that does.
    pub fn missed(&self, gbps: Option<f64>, latency_us: Option<f64>) -> Option<Miss> {
        let slow = gbps.filter(|gbps| !self.allows(*gbps)).map(|gbps| Miss::Slow { gbps });
        let late = latency_us.zip(self.limit_us).filter(|(latency, limit)| latency > limit);
        slow.or(late.map(|(latency_us, limit_us)| Miss::Late { latency_us, limit_us }))
    }
}

/// Those that no sound path has.
fn has_plain_losses(reading: &Reading) -> bool {
    losses(reading).any(|counter| counter.of.is_none())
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

/// The usual latency, unless that is longer than the rail's short paths by more than any fabric explains.
fn unspoiled_latency(nics: &[Vec<&Reading>], limits: &ClusterLimits) -> Option<f64> {
    let all = || nics.iter().flatten().filter_map(|reading| reading.latency_us);
    let longest = quantile(all(), LONG_PATHS_SHARE)? * limits.latency_factor + LONGEST_DETOUR_US;
    usual_latency(nics)
        .filter(|usual| *usual <= longest)
        .or_else(|| median(all().filter(|latency| *latency <= longest)))
}

/// The median of the figures that are near the rail's best: what it carries where no bad part is in the way.
fn unspoiled_gbps(nics: &[Vec<&Reading>]) -> Option<f64> {
    let best = |readings: &Vec<&Reading>| readings.iter().filter_map(|reading| reading.gbps).reduce(f64::max);
    let top = quantile(nics.iter().filter_map(best), BEST_OF_A_RAIL)?;
    median(nics.iter().flatten().filter_map(|reading| reading.gbps).filter(|gbps| *gbps >= top * NEAR_THE_BEST))
}
