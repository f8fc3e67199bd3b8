//! `--retest`: what must be measured again, and which earlier results remain valid.

use std::collections::{HashMap, HashSet};

use crate::evidence::{Evidence, Host, Measurement, NicId, Side, Stage};
use crate::findings::{LeftOpen, judge_for_a_retest};
use crate::fleet::Fleet;
use crate::limits::ClusterLimits;
use crate::progress;
use crate::schedule::PARTNERS;
use crate::verdict::{Acceptance, Finding, Grade, NicVerdict};

/// Where a run starts from.
pub struct ResumeState {
    pub evidence: Evidence,
    /// The hosts to start an agent on.
    pub hosts: Vec<usize>,
    /// The NICs that need no test, or that the user has left for later.
    pub passed: HashSet<NicId>,
}

/// What a retest may touch, by the names of hosts and of rails. The rest keeps its measurements, and so its verdict.
pub struct Allowed<'a> {
    pub host: &'a dyn Fn(&str) -> bool,
    pub rail: &'a dyn Fn(&str) -> bool,
}

impl ResumeState {
    pub fn fresh(evidence: Evidence) -> Self {
        Self { hosts: (0..evidence.hosts.len()).collect(), evidence, passed: HashSet::new() }
    }

    /// Retests what did not pass, and every other NIC of the same host, since a repair can disturb neighbouring parts.
    pub fn after(evidence: Evidence, limits: ClusterLimits, allowed: &Allowed) -> Self {
        // A result lists a rail by its label, and the user chooses it by the name of its NICs.
        let rails = Fleet::of(&evidence).rails;
        let rail = |label: &str| rails.iter().any(|rail| rail.label == label && (allowed.rail)(&rail.nic_name));
        let allowed = &Allowed { host: allowed.host, rail: &rail };
        let (mut earlier, LeftOpen { findings: open_findings, expectations, needs_all_hosts }) =
            judge_for_a_retest(evidence, limits);

        let earlier_failures = progress::failures_so_far(&earlier);
        let has_hidden_links =
            open_findings.iter().any(|open| open.finding.status == Grade::Untested || open.has_doubts_of_links());
        // Warnings about the whole cluster, such as an oversubscribed tier or a change on many hosts, do not call for a
        // retest.
        earlier
            .findings
            .iter_mut()
            .filter(|it| it.status == Grade::Warn && it.host.is_none())
            .for_each(|it| it.status = Grade::Pass);
        let mut troubled = troubled_hosts(&earlier, allowed);
        let is_allowed = |nic: &&NicVerdict| (allowed.host)(&nic.host) && (allowed.rail)(&nic.rail);
        let nics = || earlier.nics.iter().filter(is_allowed);
        let has_everything = nics().count() == earlier.nics.len();
        // A fabric fault between NICs that all pass can only be found again by retesting their whole rail.
        let loose: Vec<_> =
            earlier.findings_of_no_nic().filter(|it| it.host.is_none() && it.status > Grade::Pass).collect();
        let is_in_doubt = |rail: &String| loose.iter().any(|found| found.nic.as_ref().is_none_or(|its| its == rail));
        let is_open = |nic: &&NicVerdict| troubled.contains(&nic.host) || is_in_doubt(&nic.rail);
        let mut open: HashSet<NicId> = nics().filter(is_open).map(id_of).collect();

        // Discard the measurements of NICs that an interrupted run left untested. They are unconfirmed, and must not
        // count as those of a complete run.
        let untested = earlier.nics.iter().filter(|nic| nic.status == Grade::Untested).map(id_of);
        let stale: HashSet<NicId> = untested.filter(|_| earlier.evidence.error.is_some()).chain(open.clone()).collect();
        let is_kept = |kept: &&Measurement| !stale.contains(&*kept.from) && !stale.contains(&*kept.to);
        // What a flow proved about the links stays valid, even if its NICs are being retested.
        let is_proof_of_links = |it: &&Measurement| {
            it.stage.is_of_links()
                && !it.stage.is_soak()
                && it.reading.error.is_none()
                && it.reading.counters.is_empty()
        };
        let is_proof_of_a_receiver = |it: &&Measurement| {
            it.stage.is_incast()
                && it.reading.error.is_none()
                && !stale.contains(it.end(earlier.evidence.settings.receiving_side()))
        };
        let left_out = HashSet::<_>::from_iter(
            earlier.nics.iter().filter(|nic| nic.status == Grade::Pass && !is_allowed(nic)).map(id_of),
        );
        let is_proof_of_an_end = |it: &&Measurement| {
            it.stage == Stage::Pairs
                && it.reading.error.is_none()
                && it.reading.counters.is_empty()
                && Side::BOTH.iter().any(|side| left_out.contains(it.end(*side)))
        };
        let all = earlier.evidence.lists().into_iter().flatten();
        let mut kept = Vec::from_iter(
            all.filter(|it| {
                is_kept(it) || is_proof_of_links(it) || is_proof_of_a_receiver(it) || is_proof_of_an_end(it)
            })
            .cloned(),
        );
        let least_gbps = earlier
            .rails
            .iter()
            .filter_map(|rail| rail.expected_gbps)
            .map(|gbps| limits.least_of(gbps))
            .reduce(f64::min);
        let is_placed = |it: &&Measurement| {
            it.path.is_some()
                && it.reading.gbps >= least_gbps
                && !it.stage.is_of_links()
                && !it.stage.is_soak()
                && !is_kept(it)
        };
        let placed = earlier
            .evidence
            .all_measurements()
            .filter(is_placed)
            .map(|it| Measurement { stage: Stage::Links, ..it.clone() });
        kept.extend(placed.filter(|it| is_proof_of_links(&it)));
        let is_fabric_in_doubt = loose.iter().any(|_| !open.is_empty()) || earlier.evidence.error.is_some();
        if is_fabric_in_doubt {
            forget_paths(&earlier, &mut kept);
        }
        open.extend(left_without_partners(&earlier, &kept).filter(is_allowed).map(id_of));

        troubled.extend(open.iter().map(|nic| nic.host.clone()));
        let shown = open_findings.iter().flat_map(|finding| &finding.shown_by);
        let to_repeat = shown.filter(|shown| open.contains(&*shown.from) || open.contains(&*shown.to));
        let partners: HashSet<&String> = to_repeat.flat_map(|shown| [&shown.from.host, &shown.to.host]).collect();
        let passed = earlier.nics.iter().map(id_of).filter(|nic| !open.contains(nic)).collect();
        let mates = leaf_mates(&earlier, &open);
        let partners: HashSet<&String> = partners.into_iter().chain(&mates).collect();
        let Evidence { title, settings, mut hosts, mut fabric, cabling, baseline, mut dips, mut collectives, .. } =
            earlier.evidence;
        collectives.iter_mut().for_each(|record| record.is_earlier = true);
        dips.retain(|it| !stale.contains(&*it.from) && !stale.contains(&*it.to));
        // Cables may have been moved, so the graph is learned anew.
        fabric.take_if(|_| is_fabric_in_doubt);
        let started = with_partners(&hosts, &troubled, &partners, allowed.host);
        for &host in &started {
            hosts[host].lost = None;
        }
        let evidence = Evidence {
            title,
            earlier_failures,
            settings,
            hosts,
            earlier_measurements: kept,
            open_findings,
            fabric,
            cabling,
            baseline,
            dips,
            expectations,
            collectives,
            ..Evidence::default()
        };
        // Reaching links that bad parts kept from being tested, or whose only proof was discarded, may need any host. A
        // retest that lacks some hosts carries them forward as untested.
        let loses_links = || {
            let left = judge_for_a_retest(evidence.clone(), limits).1.findings;
            left.iter().any(|open| open.finding.status == Grade::Untested)
        };
        if has_everything && (needs_all_hosts || has_hidden_links || loses_links()) {
            return Self::whole(evidence, allowed);
        }
        Self { evidence, hosts: started, passed }
    }

    /// Measures everything again, keeping only the failures to clear and the expectations.
    fn whole(mut evidence: Evidence, allowed: &Allowed) -> Self {
        let hosts =
            Vec::from_iter((0..evidence.hosts.len()).filter(|host| (allowed.host)(&evidence.hosts[*host].name)));
        hosts.iter().for_each(|host| evidence.hosts[*host].lost = None);
        let evidence = Evidence {
            earlier_measurements: Vec::new(),
            dips: Vec::new(),
            fabric: None,
            collectives: None,
            ..evidence
        };
        Self { hosts, ..Self::fresh(evidence) }
    }
}

fn id_of(nic: &NicVerdict) -> NicId {
    NicId { host: nic.host.clone(), nic: nic.nic.clone() }
}

/// Removes the paths of earlier measurements, and the measurements that mean nothing without one. A slow flow between
/// two switches is among those, since its NICs would be blamed for what a link had done.
fn forget_paths(earlier: &Acceptance, kept: &mut Vec<Measurement>) {
    let nics = HashMap::<_, _>::from_iter(earlier.nics.iter().map(|nic| (id_of(nic), nic)));
    let needs_its_path = |it: &Measurement| {
        let (from, to) = nics.get(&*it.from).zip(nics.get(&*it.to))?;
        let expected = earlier.rails.iter().find(|rail| rail.name == from.rail)?.expected_gbps?;
        Some(from.switch != to.switch && it.reading.gbps < Some(earlier.limits.least_of(expected)))
    };
    kept.retain(|it| !it.stage.is_of_links() && needs_its_path(it) != Some(true));
    kept.iter_mut().for_each(|it| it.path = None);
}

/// The hosts of healthy NICs on the same switch and rail as the NICs to retest, up to [`PARTNERS`] per switch and rail.
fn leaf_mates(earlier: &Acceptance, open: &HashSet<NicId>) -> Vec<String> {
    let placed = earlier.nics.iter().filter(|nic| nic.switch.is_some());
    let (open, others): (Vec<_>, Vec<_>) = placed.partition(|nic| open.contains(&id_of(nic)));
    let mut wanted: HashMap<_, usize> = open.iter().map(|nic| ((&nic.switch, &nic.rail), PARTNERS)).collect();
    let mut hosts = Vec::new();
    for nic in others.into_iter().filter(|nic| nic.status == Grade::Pass) {
        if let Some(left @ 1..) = wanted.get_mut(&(&nic.switch, &nic.rail)) {
            *left -= 1;
            hosts.push(nic.host.clone());
        }
    }
    hosts
}

/// The hosts that may have been repaired since, or that were not tested.
fn troubled_hosts(earlier: &Acceptance, allowed: &Allowed) -> HashSet<String> {
    let by_nic = earlier.nics.iter().filter(|nic| nic.status != Grade::Pass && (allowed.rail)(&nic.rail));
    let listed: HashSet<_> = earlier.nics.iter().map(|nic| (Some(&nic.host), Some(&nic.nic))).collect();
    let is_of_no_nic = |found: &&Finding| !listed.contains(&(found.host.as_ref(), found.nic.as_ref()));
    let by_name = earlier.findings.iter().filter(is_of_no_nic).filter_map(|found| found.host.as_ref());
    by_nic.map(|nic| &nic.host).chain(by_name).filter(|host| (allowed.host)(host)).cloned().collect()
}

/// The NICs that passed, but have no measurement left in one direction because all their partners are being retested.
fn left_without_partners<'e>(earlier: &'e Acceptance, kept: &[Measurement]) -> impl Iterator<Item = &'e NicVerdict> {
    let on_wire = || {
        kept.iter().filter(|kept| {
            kept.from != kept.to
                && kept.reading.error.is_none()
                && kept.reading.disturbed.is_none()
                && !kept.stage.is_of_links()
                && !kept.stage.is_incast()
        })
    };
    let proven = Side::BOTH.map(|side| on_wire().map(|kept| kept.end(side).clone()).collect::<HashSet<NicId>>());
    earlier
        .nics
        .iter()
        .filter(move |nic| nic.status == Grade::Pass && !proven.iter().all(|side| side.contains(&id_of(nic))))
}

/// The hosts to start: the troubled ones, the `partners` that they failed with, and an equal number of healthy ones
/// spread over the list, at least three.
fn with_partners(
    hosts: &[Host],
    troubled: &HashSet<String>,
    partners: &HashSet<&String>,
    allowed: &dyn Fn(&str) -> bool,
) -> Vec<usize> {
    let usable = (0..hosts.len()).filter(|&host| allowed(&hosts[host].name));
    let (mut started, healthy): (Vec<usize>, Vec<usize>) =
        usable.partition(|&host| troubled.contains(&hosts[host].name));
    let others = if started.is_empty() { 0 } else { started.len().max(PARTNERS).min(healthy.len()) };
    started.extend((0..others).map(|index| healthy[index * healthy.len() / others]));
    started.extend(healthy.iter().filter(|host| partners.contains(&hosts[**host].name)));
    started.sort_unstable();
    started.dedup();
    started
}
