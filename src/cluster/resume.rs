//! `--retest`: what an earlier result leaves to be done, and what of it still stands.

use std::collections::{HashMap, HashSet};

use super::evidence::{Evidence, Host, Measurement, NicId, Side};
use super::judge;
use super::judge::rules::hidden_links;
use super::judge::rules::incast::receiving_side;
use super::limits::ClusterLimits;
use super::schedule::PARTNERS;
use super::verdict::{Acceptance, Finding, Grade, NicVerdict};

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

    /// Tests what did not pass, and every other NIC of its host, since a repair can knock its neighbours.
    pub fn after(evidence: Evidence, limits: ClusterLimits, allowed: &Allowed) -> Self {
        let mut open_findings = judge::open_findings(&evidence, &limits);
        let mut earlier = judge::judge(evidence, limits);
        let hidden = open_findings.iter().find(|open| hidden_links::is_of_them(open)).map(|open| &open.finding);
        // They put no NIC in doubt.
        earlier.findings.retain(|found| hidden.is_none_or(|it| (found.status, found.part) != (it.status, it.part)));
        let mut troubled = troubled_hosts(&earlier, allowed);
        let is_allowed = |nic: &&NicVerdict| (allowed.host)(&nic.host) && (allowed.rail)(&nic.rail);
        let nics = || earlier.nics.iter().filter(is_allowed);
        // Links that bad NICs hid may take any host to reach. A retest that lacks some carries them on as untested.
        let crosses_links = hidden.is_some() && nics().count() == earlier.nics.len();
        open_findings.retain(|open| !crosses_links || !hidden_links::is_of_them(open));
        // A fault of the fabric between NICs that all pass can only be looked for all along their rail.
        let loose: Vec<_> = earlier.findings_of_no_nic().filter(|found| found.host.is_none()).collect();
        let is_in_doubt = |rail: &String| loose.iter().any(|found| found.nic.as_ref().is_none_or(|its| its == rail));
        let is_open = |nic: &&NicVerdict| troubled.contains(&nic.host) || is_in_doubt(&nic.rail);
        let mut open: HashSet<NicId> = nics().filter(is_open).map(id_of).collect();

        // What a run that was cut short saw of a NIC is unconfirmed, and must not count as that of a whole run.
        let untested = earlier.nics.iter().filter(|nic| nic.status == Grade::Untested).map(id_of);
        let stale: HashSet<NicId> = untested.filter(|_| earlier.evidence.error.is_some()).chain(open.clone()).collect();
        let is_kept = |kept: &&Measurement| !stale.contains(&*kept.from) && !stale.contains(&*kept.to);
        let mut kept: Vec<Measurement> = earlier.evidence.all_measurements().filter(is_kept).cloned().collect();
        open.extend(left_without_partners(&earlier, &kept).filter(is_allowed).map(id_of));

        troubled.extend(open.iter().map(|nic| nic.host.clone()));
        let shown = open_findings.iter().flat_map(|finding| &finding.shown_by);
        let to_repeat = shown.filter(|shown| open.contains(&*shown.from) || open.contains(&*shown.to));
        let partners: HashSet<&String> = to_repeat.flat_map(|shown| [&shown.from.host, &shown.to.host]).collect();
        let passed = earlier.nics.iter().map(id_of).filter(|nic| !open.contains(nic)).collect();
        let is_fabric_in_doubt = !loose.is_empty() || crosses_links || earlier.evidence.error.is_some();
        let mates = leaf_mates(&earlier, &open);
        let partners: HashSet<&String> = partners.into_iter().chain(&mates).collect();
        let Evidence {
            settings,
            mut hosts,
            mut fabric,
            mut link_measurements,
            mut incast_measurements,
            cabling,
            baseline,
            mut dips,
            ..
        } = earlier.evidence;
        dips.retain(|it| !stale.contains(&*it.from) && !stale.contains(&*it.to));
        incast_measurements.retain(|it| !stale.contains(it.end(receiving_side(settings.op()))));
        let says_nothing_of_its_nics = |it: &Measurement| it.reading.error.is_none() && it.reading.counters.is_empty();
        link_measurements.retain(|it| is_kept(&it) || says_nothing_of_its_nics(it));
        if is_fabric_in_doubt {
            // Cables may have been moved, so the graph is learned anew, and earlier paths are not on it.
            (fabric, link_measurements) = (None, Vec::new());
            kept.iter_mut().for_each(|kept| kept.path = None);
        }
        if crosses_links {
            troubled.extend(hosts.iter().map(|host| host.name.clone()).filter(|name| (allowed.host)(name)));
        }
        let started = with_partners(&hosts, &troubled, &partners, allowed.host);
        for &host in &started {
            hosts[host].lost = None;
        }
        let evidence = Evidence {
            settings,
            hosts,
            earlier_measurements: kept,
            open_findings,
            fabric,
            link_measurements,
            incast_measurements,
            cabling,
            baseline,
            dips,
            ..Evidence::default()
        };
        Self { evidence, hosts: started, passed }
    }
}

fn id_of(nic: &NicVerdict) -> NicId {
    NicId { host: nic.host.clone(), nic: nic.nic.clone() }
}

/// The hosts of as many sound NICs on each open NIC's switch and rail as it needs for partners.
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

/// Those that somebody may have worked on, or that were not tested.
fn troubled_hosts(earlier: &Acceptance, allowed: &Allowed) -> HashSet<String> {
    let by_nic = earlier.nics.iter().filter(|nic| nic.status != Grade::Pass && (allowed.rail)(&nic.rail));
    let listed: HashSet<_> = earlier.nics.iter().map(|nic| (Some(&nic.host), Some(&nic.nic))).collect();
    let is_of_no_nic = |found: &&Finding| !listed.contains(&(found.host.as_ref(), found.nic.as_ref()));
    let by_name = earlier.findings.iter().filter(is_of_no_nic).filter_map(|found| found.host.as_ref());
    by_nic.map(|nic| &nic.host).chain(by_name).filter(|host| (allowed.host)(host)).cloned().collect()
}

/// The NICs that passed, and whose partners in one direction are all measured again.
fn left_without_partners<'e>(earlier: &'e Acceptance, kept: &[Measurement]) -> impl Iterator<Item = &'e NicVerdict> {
    let on_wire = || kept.iter().filter(|kept| kept.from != kept.to && kept.reading.error.is_none());
    let proven = Side::BOTH.map(|side| on_wire().map(|kept| kept.end(side).clone()).collect::<HashSet<NicId>>());
    earlier
        .nics
        .iter()
        .filter(move |nic| nic.status == Grade::Pass && !proven.iter().all(|side| side.contains(&id_of(nic))))
}

/// The troubled hosts, the `partners` that they fell short with, and as many sound ones from all over the list, or
/// enough for three partners each.
fn with_partners(
    hosts: &[Host],
    troubled: &HashSet<String>,
    partners: &HashSet<&String>,
    allowed: &dyn Fn(&str) -> bool,
) -> Vec<usize> {
    let usable = (0..hosts.len()).filter(|&host| allowed(&hosts[host].name));
    let (mut started, sound): (Vec<usize>, Vec<usize>) = usable.partition(|&host| troubled.contains(&hosts[host].name));
    let others = if started.is_empty() { 0 } else { started.len().max(PARTNERS).min(sound.len()) };
    started.extend((0..others).map(|index| sound[index * sound.len() / others]));
    started.extend(sound.iter().filter(|host| partners.contains(&hosts[**host].name)));
    started.sort_unstable();
    started.dedup();
    started
}
