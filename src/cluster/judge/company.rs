//! What else ran on a measurement's hosts while it was timed, by the recorded times.

use super::measurement::GradedMeasurement;
use super::thresholds::OVERLAP_SHARE;
use crate::cluster::evidence::Times;
use crate::cluster::fleet::Fleet;

#[derive(Clone, Copy, Default)]
pub struct Company {
    /// Another measurement of one of its hosts ran at the same time.
    pub overlapped: bool,
    /// One that was meant to run with it ran mostly before or after.
    pub staggered: bool,
}

/// A measurement without times keeps the default, and is then known by its stage alone.
pub fn note(fleet: &Fleet, measurements: &mut [GradedMeasurement]) {
    let mut by_host: Vec<Vec<(Times, usize)>> = vec![Vec::new(); fleet.by_host.len()];
    for (index, graded) in measurements.iter().enumerate() {
        let Some(times) = graded.measurement.timed() else { continue };
        let [from, to] = [graded.from, graded.to].map(|nic| fleet.nics[nic].host);
        by_host[from].push((times, index));
        if to != from {
            by_host[to].push((times, index));
        }
    }
    for mut timed in by_host {
        timed.sort_by_key(|(times, _)| times.started);
        let mut busy_until = None;
        for (place, (times, index)) in timed.iter().enumerate() {
            let next_overlaps = timed.get(place + 1).is_some_and(|(next, _)| next.started < times.ended);
            measurements[*index].company.overlapped |= next_overlaps || busy_until > Some(times.started);
            busy_until = busy_until.max(Some(times.ended));
        }
        timed.sort_by_key(|(times, _)| times.barrier);
        for together in timed.chunk_by(|a, b| a.0.barrier == b.0.barrier) {
            let staggered = are_staggered(together.iter().map(|(times, _)| *times));
            for (_, index) in together {
                measurements[*index].company.staggered |= staggered;
            }
        }
    }
}

/// Whether all these, on whatever hosts, were timed at the same time.
pub fn are_together(flows: &[&GradedMeasurement]) -> bool {
    !are_staggered(flows.iter().filter_map(|measured| measured.measurement.timed()))
}

/// The time in which all ran is held against the shortest, since a slow flow takes longer to drain.
fn are_staggered(flows: impl Iterator<Item = Times> + Clone) -> bool {
    let last_start = flows.clone().map(|times| times.started).max();
    let first_end = flows.clone().map(|times| times.ended).min();
    let shortest = flows.map(|times| times.ended.since(times.started)).min().unwrap_or_default();
    first_end.zip(last_start).is_some_and(|(end, start)| end.since(start) < shortest.mul_f64(OVERLAP_SHARE))
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Cluster, times};
    use crate::cluster::evidence::Stage;

    fn company(stage: Stage, windows: [(u64, u64, u64); 2]) -> (bool, bool) {
        let mut cluster = Cluster::sound(1, 2);
        for (measurement, (barrier, started, ended)) in cluster.evidence.measurements.iter_mut().zip(windows) {
            measurement.stage = stage;
            measurement.times = Some(times(barrier, started, ended));
        }
        cluster.graded(|graded, _| (graded.measurements[0].is_alone(), graded.measurements[0].is_under_load()))
    }

    #[test]
    fn together_and_alone_are_what_the_times_say() {
        assert_eq!(company(Stage::Loopback, [(0, 0, 2000), (0, 30, 2600)]), (false, true));
        assert_eq!(company(Stage::Loopback, [(0, 0, 2000), (0, 1500, 3500)]), (false, false));
        assert_eq!(company(Stage::Retest, [(0, 0, 2000), (2500, 2500, 4500)]), (true, false));
        assert_eq!(company(Stage::Retest, [(1000, 1000, 3000), (0, 0, 2000)]), (false, false));
    }
}
