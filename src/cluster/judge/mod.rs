//! From evidence to a verdict, as a pure function.
//!
//! Each measurement is graded against its rail's [`baseline`]. Then [`rules`] turn the flaws into [`fault`]s, from the
//! surest cause to the least sure: what a host says of itself, its loopback, its own counters, partners that are known
//! to be good, and last what no single NIC accounts for. A flaw that one end explains says nothing about the other.
//! Links between switches are judged by the flows between NICs that are known to be good.
//!
//! Every number that a rule compares with is in [`thresholds`], and every sentence in [`wording`].

pub(super) mod baseline;
mod company;
mod coverage;
mod differences;
mod drift;
#[cfg(test)]
mod efa_tests;
mod expected;
pub(super) mod fault;
mod findings;
pub(super) mod graded;
pub(super) mod measurement;
mod merge;
mod notes;
mod placed;
pub(super) mod rules;
mod sharing;
#[cfg(test)]
pub(super) mod testing;
mod thin_links;
pub(super) mod thresholds;
mod unconfirmed;
mod wording;

use super::cabling::Cabling;
use super::evidence::{Evidence, OpenFinding, Stage};
use super::fleet::Fleet;
use super::limits::ClusterLimits;
use super::verdict::{Acceptance, Grade};
use fault::{Detail, Fault, Faults, LinkDetail};
use graded::Graded;
use notes::Note;
use rules::{
    Rule, carried, changes, counters, doctor, hidden_links, incast, inventory, leaves, links, loopback, majority,
    miswiring, node, paths, rail, slower, stalls, switches, unexplained, unproven, wire,
};

// Each rule sees the faults that those before it have found.
const BEFORE_ANY_TRAFFIC: &[Rule] = &[inventory::ports];
const ON_LOOPBACKS: &[Rule] = &[loopback::on_host_memory, loopback::on_device_memory, loopback::works_nowhere];
const AGAINST_THE_EXPECTED_RATE: &[Rule] = &[majority::loopback_holds_the_wire_back, majority::short_across_rails];
const ON_COUNTERS: &[Rule] = &[counters::link_errors, counters::damage_at_receivers, counters::pcie_errors];
const WITH_REFERENCE_PEERS: &[Rule] = &[wire::flawed_with_references];
/// These draw conclusions from what is left over, so they wait until the retests are done.
const ON_WHAT_IS_LEFT: &[Rule] = &[
    unexplained::comes_and_goes,
    stalls::every_time,
    unproven::without_a_clean_measurement,
    unexplained::seen_once,
    rail::slow_under_load,
    rail::misses_its_limit,
    paths::between_sound_nics,
];
/// What the switches say comes first, since it names a link that flows may only point at.
const ON_THE_FABRIC: &[Rule] = &[
    switches::trained_low,
    switches::errors_between_switches,
    links::by_elimination,
    switches::missing_uplinks,
    links::bad_routes,
    leaves::carry_too_little,
    links::in_the_soak,
    switches::errors_on_nics_cables,
    switches::bit_errors,
    miswiring::against_the_plan,
    miswiring::on_another_rails_switch,
    incast::collapses,
    incast::damage,
];
/// In place of the last two lists.
const ON_ONE_NODE: &[Rule] = &[node::far_under_the_port, node::without_a_whole_test];
const AGAINST_THE_BASELINE: &[Rule] = &[slower::than_the_baseline];
const AFTER_MERGING: &[Rule] = &[
    inventory::hosts,
    inventory::counts,
    inventory::hidden_gpus,
    doctor::failed_checks,
    carried::not_cleared,
    hidden_links::still_uncrossed,
    changes::since_the_baseline,
];

pub fn judge(evidence: Evidence, limits: ClusterLimits) -> Acceptance {
    let fleet = Fleet::of(&evidence);
    let (Analysis { graded, faults }, notes) = Analysis::concluded(&fleet, &evidence, &limits);
    let notes = notes.iter().map(|note| wording::remark(&graded, note)).collect();
    let (findings, nics) = findings::list(&graded, &faults);
    Acceptance {
        verdict: findings::verdict(&graded, &findings),
        differences: differences::of(&fleet, &evidence),
        rails: findings::rails(&graded),
        untested_gpus: notes::untested_gpus(&graded).iter().sum(),
        coverage: coverage::of(&graded),
        findings,
        notes,
        limits,
        nics,
        evidence,
        retest_words: Vec::new(),
    }
}

/// The failures in `evidence`, each with what a retest must repeat to clear it, and the links that they hid.
pub fn open_findings(evidence: &Evidence, limits: &ClusterLimits) -> Vec<OpenFinding> {
    let fleet = Fleet::of(evidence);
    let (Analysis { graded, faults }, _) = Analysis::concluded(&fleet, evidence, limits);
    let cabling = Cabling::of(&fleet, evidence);
    let open = |fault: &Fault| match fault.detail {
        Detail::Carried { open, .. } => open.clone(),
        _ => OpenFinding {
            finding: findings::finding(&graded, &cabling, fault),
            nics: fault.place.nics(&fleet).iter().map(|nic| (*fleet.nics[*nic].id).clone()).collect(),
            shown_by: carried::shown_by(&graded, &faults, fault).into_iter().cloned().collect(),
            needs_counters: matches!(
                fault.detail,
                Detail::Link(LinkDetail::CountsErrors(_) | LinkDetail::BitErrors { .. })
            ),
            needs_incast: match fault.first().detail {
                Detail::SeenOnce(seen) => matches!(seen.measurement.stage, Stage::Incast | Stage::IncastAlone),
                ref detail => matches!(detail, Detail::Incast(_)),
            },
        },
    };
    let failures = faults.all().filter(|fault| fault.grade == Grade::Fail && !fault.is_judged_anew());
    failures.chain(&hidden_links::left_open(&graded, &faults)).map(open).collect()
}

/// The graded evidence, and the faults that have been found in it so far.
pub(super) struct Analysis<'a> {
    pub graded: Graded<'a>,
    pub faults: Faults<'a>,
}

impl<'a> Analysis<'a> {
    /// Finds the faults that lie with one NIC. Each baseline leaves out the NICs that are known to be at fault by then.
    pub fn new(fleet: &'a Fleet, evidence: &'a Evidence, limits: &'a ClusterLimits) -> Self {
        let mut analysis = Self { graded: Graded::new(fleet, evidence, limits), faults: Faults::none(fleet) };
        analysis.apply(BEFORE_ANY_TRAFFIC);
        analysis.graded.grade_loopbacks(&analysis.faults);
        analysis.apply(ON_LOOPBACKS);
        analysis.graded.grade_wire(&analysis.faults);
        let known = analysis.faults.all().count();
        analysis.apply(AGAINST_THE_EXPECTED_RATE);
        if analysis.faults.all().count() > known {
            analysis.graded.grade_wire(&analysis.faults);
        }
        analysis.apply(ON_COUNTERS);
        analysis.graded.choose_references(&analysis.faults);
        analysis.graded.place_flows(&analysis.faults);
        analysis.apply(WITH_REFERENCE_PEERS);
        analysis
    }

    /// Finds every fault, once there is nothing more to measure.
    fn concluded(fleet: &'a Fleet, evidence: &'a Evidence, limits: &'a ClusterLimits) -> (Self, Vec<Note<'a>>) {
        let mut analysis = Self::new(fleet, evidence, limits);
        let is_a_check = evidence.settings.is_a_check;
        analysis.apply(if is_a_check { ON_ONE_NODE } else { ON_WHAT_IS_LEFT });
        unconfirmed::withdraw(&analysis.graded, &mut analysis.faults);
        analysis.apply(if is_a_check { &[] } else { ON_THE_FABRIC });
        analysis.apply(AGAINST_THE_BASELINE);
        node::withdraw_beside_a_job(&analysis.graded, &mut analysis.faults);
        let mut notes = notes::of_measurements(&analysis.graded, &analysis.faults);
        merge::merge(&analysis.graded, &mut analysis.faults);
        analysis.apply(AFTER_MERGING);
        notes.extend(doctor::attach_checks(&analysis.graded, &mut analysis.faults));
        notes.extend(notes::of_incasts(&analysis.graded, &analysis.faults));
        notes.extend(notes::of_coverage(&analysis.graded));
        notes.extend(changes::notes(&analysis.graded));
        (analysis, notes)
    }

    fn apply(&mut self, rules: &[Rule]) {
        for rule in rules {
            for fault in rule(&self.graded, &self.faults) {
                self.faults.add(fault);
            }
        }
    }
}
