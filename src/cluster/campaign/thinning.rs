//! Where paths are unknown, sound flows collide. What fell short is repeated in less and less company, until it is
//! clean or has had the fabric to itself.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::Result;

use super::Campaign;
use crate::cluster::evidence::{Side, Stage};
use crate::cluster::judge::Analysis;
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{GradedMeasurement, Symptom};
use crate::cluster::judge::rules::paths::is_bad_path;
use crate::cluster::judge::rules::unexplained::repeatable;
use crate::cluster::schedule::{self, Flow};

/// Each pass runs this many times fewer flows at once.
const THINNING: usize = 4;
const MOST_PASSES: usize = 10;
const ROUNDS_OF_A_PASS: usize = 32;
/// A rail needs no more bad paths than this to fail, and to show the leaf that they have in common.
const ENOUGH_BAD_PATHS: usize = 6;
/// A NIC that has fallen short in so many retests has not been unlucky. A black hole takes more flows than collisions do.
const TRIES_OF_A_NIC: usize = 4;
const TRIES_OF_A_DEAD_NIC: usize = 8;
/// Those of traces and samples are lower.
const FIRST_LABEL: u32 = 2000;

impl Campaign<'_> {
    /// Gives what `next` makes of the analysis afterwards, which takes long enough not to be made twice.
    pub(super) fn thin_out<T>(&mut self, next: impl FnOnce(&Self, &Analysis) -> T) -> Result<T> {
        let scheduled = self.journal.evidence().measurements.iter().filter(|it| it.stage != Stage::Loopback);
        let mut at_once = scheduled.filter_map(|measurement| measurement.at_once).max().unwrap_or(1);
        for pass in 0..MOST_PASSES {
            at_once = (at_once / THINNING).max(1);
            let analysis = self.analysis();
            let is_available = |flow: &Flow| self.is_available(flow.from) && self.is_available(flow.to);
            let (mut flows, paths) = (nics_in_doubt(&analysis, pass), paths_in_doubt(&analysis));
            flows.extend(paths.into_iter().take(if at_once == 1 { ENOUGH_BAD_PATHS } else { usize::MAX }));
            let mut planned = HashSet::new();
            flows.retain(|flow| is_available(flow) && planned.insert(*flow));
            flows.truncate(ROUNDS_OF_A_PASS * at_once);
            if flows.is_empty() {
                return Ok(next(self, &analysis));
            }
            let apart = schedule::alone(&self.fleet, flows);
            let rounds: Vec<Vec<Flow>> = apart.iter().flat_map(|flows| flows.chunks(at_once)).map(Vec::from).collect();
            self.run_all(Stage::Retest, &format!("what fell short, {at_once} at a time"), rounds.len(), rounds)?;
        }
        Ok(next(self, &self.analysis()))
    }
}

fn between_references<'g, 'a>(analysis: &'g Analysis<'a>) -> impl Iterator<Item = &'g GradedMeasurement<'a>> {
    let Analysis { graded, faults } = analysis;
    repeatable(graded, faults).filter(|flawed| flawed.ends().all(|nic| graded.is_reference[nic]))
}

/// By rail: some flows fell short between NICs that are fine otherwise, so that a flaw need not be a NIC's.
pub fn depends_on_paths(analysis: &Analysis) -> Vec<bool> {
    let graded = &analysis.graded;
    let mut rails: Vec<bool> = graded.wire.iter().map(|baseline| baseline.is_of_retests).collect();
    let has_a_path =
        |it: &&GradedMeasurement| !graded.crosses_rails(it) && !graded.wiring.share_no_link(it.from, it.to);
    for flawed in between_references(analysis).filter(has_a_path).filter(|flawed| !flawed.is_of_soak()) {
        rails[graded.rail_of(flawed.from)] = true;
    }
    rails
}

/// The flows that have fallen short every time, and never with the fabric to themselves. The likeliest come first.
fn paths_in_doubt(analysis: &Analysis) -> Vec<Flow> {
    let graded = &analysis.graded;
    let rail = |flawed: &GradedMeasurement| {
        if graded.crosses_rails(flawed) { graded.rails().end } else { graded.rail_of(flawed.from) }
    };
    let mut bad = vec![0; graded.rails().end + 1];
    let mut open = Vec::new();
    for flawed in between_references(analysis) {
        match graded.repeat_of(flawed) {
            Some(repeat) if is_bad_path(repeat) => bad[rail(flawed)] += 1,
            Some(repeat) if repeat.flaw().is_none() => {}
            repeat => open.push((repeat.is_some(), flawed)),
        }
    }
    open.retain(|(_, flawed)| bad[rail(flawed)] < ENOUGH_BAD_PATHS);
    open.sort_by_key(|(is_repeated, flawed)| (Reverse(*is_repeated), flawed.reading().gbps.map(|gbps| gbps as u64)));
    open.iter().map(|(_, flawed)| flawed.flow()).collect()
}

/// A new partner for each direction of a NIC that has no clean measurement, on the rails where that may be chance.
fn nics_in_doubt(analysis: &Analysis, pass: usize) -> Vec<Flow> {
    let Analysis { graded, faults } = analysis;
    let mut flows = Vec::new();
    for (rail, _) in graded.fleet.rails.iter().zip(depends_on_paths(analysis)).filter(|(_, depends)| *depends) {
        let nics = || rail.nics.iter().copied().filter(|nic| faults.moves_data(*nic) && !faults.is_settled(*nic));
        let [senders, receivers] =
            Side::BOTH.map(|side| nics().filter(|nic| is_in_doubt(graded, *nic, side)).collect::<Vec<_>>());
        let references: Vec<usize> = nics().filter(|nic| graded.is_reference[*nic]).collect();
        // Where most are in doubt, one flow serves two.
        let are_most = senders.len().min(receivers.len()) > references.len();
        for (side, doubtful, others) in [(Side::From, &senders, &receivers), (Side::To, &receivers, &senders)] {
            let partners = if are_most || references.is_empty() { others } else { &references };
            for &nic in doubtful.iter().filter(|_| !partners.is_empty() && (side == Side::From || !are_most)) {
                let partner = partners[(partners.partition_point(|other| *other <= nic) + pass) % partners.len()];
                let (from, to) = if side == Side::From { (nic, partner) } else { (partner, nic) };
                let has_label = |nic: usize| {
                    graded.fleet.nics[nic]
                        .port
                        .as_ref()
                        .is_some_and(|it| graded.evidence.settings.can_choose_labels(it))
                };
                // One path is likelier to miss a black hole than four are.
                let is_pinned = is_dead(graded, nic, side) && has_label(from) && has_label(to);
                let label = is_pinned.then(|| FIRST_LABEL + graded.of_nic(nic).count() as u32 % FIRST_LABEL);
                flows.extend((from != to).then_some(Flow { label, ..Flow::new(from, to, graded.memory()) }));
            }
        }
    }
    flows
}

fn is_dead(graded: &Graded, nic: usize, side: Side) -> bool {
    graded.direction(nic, side).any(|measured| measured.shows(Symptom::Dead))
}

fn is_in_doubt(graded: &Graded, nic: usize, side: Side) -> bool {
    let tries = if is_dead(graded, nic, side) { TRIES_OF_A_DEAD_NIC } else { TRIES_OF_A_NIC };
    let all = || graded.direction(nic, side);
    all().any(|it| it.flaw().is_some())
        && !all().any(GradedMeasurement::is_clean)
        && all().filter(|it| it.is_retest()).count() < tries
}
