//! `--retest`: what an earlier result leaves to be done, and what of it still stands.

use std::collections::HashSet;

use super::evidence::{Evidence, Host, NicId};
use super::fleet::Fleet;
use super::schedule::PARTNERS;
use super::verdict::{Acceptance, Grade, NicVerdict, Part};

/// Where a run starts from.
pub struct ResumeState {
    pub evidence: Evidence,
    /// The hosts to start an agent on.
    pub hosts: Vec<usize>,
    /// The NICs that need no test.
    pub passed: HashSet<NicId>,
}

impl ResumeState {
    pub fn fresh(evidence: Evidence) -> Self {
        Self { hosts: (0..evidence.hosts.len()).collect(), evidence, passed: HashSet::new() }
    }

    /// Tests what did not pass on the hosts that are `allowed`. The rest keeps its measurements, and so its verdict.
    pub fn after(earlier: Acceptance, allowed: &dyn Fn(&str) -> bool) -> Self {
        let open = open_nics(&earlier, allowed);
        let named = earlier.findings.iter().filter_map(|finding| finding.host.clone()).filter(|host| allowed(host));
        let troubled: HashSet<String> = open.iter().map(|nic| nic.host.clone()).chain(named).collect();
        let passed = earlier.nics.iter().map(id_of).filter(|nic| !open.contains(nic)).collect();

        let Evidence { settings, mut hosts, measurements, mut earlier_measurements, .. } = earlier.evidence;
        earlier_measurements.extend(measurements);
        earlier_measurements.retain(|kept| !open.contains(&*kept.from) && !open.contains(&*kept.to));
        let started = with_partners(&hosts, &troubled, allowed);
        for &host in &started {
            hosts[host].lost = None;
        }
        Self {
            evidence: Evidence { settings, hosts, earlier_measurements, ..Evidence::default() },
            hosts: started,
            passed,
        }
    }
}

fn id_of(nic: &NicVerdict) -> NicId {
    NicId { host: nic.host.clone(), nic: nic.nic.clone() }
}

fn open_nics(earlier: &Acceptance, allowed: &dyn Fn(&str) -> bool) -> HashSet<NicId> {
    // A fault of the fabric between NICs that all pass can only be looked for all along their rail.
    let loose: Vec<_> = earlier.findings_of_no_nic().filter(|found| found.host.is_none()).collect();
    // A NIC that comes back can change the names of the others on its host.
    let fleet = Fleet::of(&earlier.evidence);
    let short: HashSet<&String> = fleet.nics.iter().filter(|nic| nic.name_is_taken).map(|nic| &nic.id.host).collect();
    // What shows only while a host's other NICs are busy would pass with those idle.
    let may_need_load = |nic: &&NicVerdict| {
        let part = earlier.finding_of(nic).filter(|finding| finding.host.is_some()).map(|finding| finding.part);
        nic.status != Grade::Untested && matches!(part, Some(Part::Host | Part::Undetermined))
    };
    let loaded: HashSet<&String> = earlier.nics.iter().filter(may_need_load).map(|nic| &nic.host).collect();
    let is_open = |nic: &&NicVerdict| {
        nic.status != Grade::Pass
            || short.contains(&nic.host)
            || loaded.contains(&nic.host)
            || loose.iter().any(|found| found.nic.as_ref().is_none_or(|rail| *rail == nic.rail))
    };
    earlier.nics.iter().filter(is_open).filter(|nic| allowed(&nic.host)).map(id_of).collect()
}

/// The troubled hosts, and as many sound ones from all over the list, or enough for three partners each.
fn with_partners(hosts: &[Host], troubled: &HashSet<String>, allowed: &dyn Fn(&str) -> bool) -> Vec<usize> {
    let usable = (0..hosts.len()).filter(|&host| allowed(&hosts[host].name));
    let (mut started, sound): (Vec<usize>, Vec<usize>) = usable.partition(|&host| troubled.contains(&hosts[host].name));
    let partners = if started.is_empty() { 0 } else { started.len().max(PARTNERS).min(sound.len()) };
    started.extend((0..partners).map(|index| sound[index * sound.len() / partners]));
    started.sort_unstable();
    started
}
