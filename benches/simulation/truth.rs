//! What must hold of `accept` on a drawn cluster. It knows the planted faults, and reads only the verdict.

use std::collections::{BTreeMap, HashSet};

use judge::evidence::{Code, Evidence, Failure};
use judge::judge;
use judge::resume::Allowed;
use judge::verdict::{Acceptance, Finding, Grade, NicVerdict, Part, Paths, Verdict};

use super::drawn::{Design, Routing, Sources};
use super::fat_tree::{FatTree, Hashing, LinkDefect};
use super::{Defect, Place, Random, Simulation, place_at};

/// The default of `--fail-percent`.
const LIMIT: f64 = 0.9;

/// How many clusters came out each way.
pub type Counts = BTreeMap<&'static str, usize>;

/// A property that does not hold, with the particulars.
#[derive(Debug)]
pub struct Breach(pub &'static str, pub String);

struct Truth<'t> {
    design: &'t Design,
    cluster: &'t Simulation,
    tree: &'t FatTree,
    /// The links that traffic along a rail can take.
    used: HashSet<usize>,
}

fn is_a_fault(defect: &Defect) -> bool {
    !matches!(defect, Defect::BusyCpu(_) | Defect::Job(_))
}

impl<'t> Truth<'t> {
    fn of(design: &'t Design, cluster: &'t Simulation) -> Self {
        let tree = cluster.tree.as_ref().unwrap();
        let pairs = tree.nics().flat_map(|from| (0..design.hosts).map(move |host| (from, (host, from.1))));
        let pairs =
            pairs.filter(|(from, to)| [from, to].iter().all(|it| !cluster.defects(**it).contains(&Defect::Missing)));
        let used = pairs.flat_map(|(from, to)| tree.paths_between(from, to).concat()).map(|hop| hop / 2).collect();
        Self { design, cluster, tree, used }
    }

    /// Noise can put a part that is nearer to the limit than three standard deviations on either side of it.
    fn is_under(&self, share: f64) -> bool {
        share < LIMIT * (1.0 - 3.0 * self.design.noise) - 0.01
    }

    fn is_bad(&self, defect: &Defect) -> bool {
        use Defect::*;
        match *defect {
            Cable(share) | Sending(share) | Slot(share) | GpuPath(share) | Lossy(share) | Crowded(share) => {
                self.is_under(share)
            }
            _ => is_a_fault(defect),
        }
    }

    /// A link is bad if it holds back a flow of the NICs that use it, or spoils it in another way.
    fn is_a_bad_link(&self, link: usize) -> bool {
        use LinkDefect::*;
        let rates = self.design.link_rates;
        let least = if self.design.shape.cores > 0 && self.tree.tier_of(link) == 1 { rates[0].min(1.0) } else { 1.0 };
        let is_older = self.tree.tier_of(link) == 0
            && Some(self.tree.links[link].ends[0].0 % self.design.rails) == self.design.older_rail;
        let spare = (rates[self.tree.tier_of(link)] / if is_older { 0.5 } else { least }).max(1.0);
        match self.tree.links[link].defect {
            Some(Slow(share) | SlowUpwards(share) | Crowded(share)) => {
                self.is_under(share * spare) && self.used.contains(&link)
            }
            Some(HalfRate) => self.is_under(0.5 * spare) && self.used.contains(&link),
            Some(Dead | Lossy(_) | Late(_)) => self.used.contains(&link),
            Some(Unplugged) => self.tree.nics().any(|nic| self.tree.socket(nic).0 == self.tree.links[link].ends[0].0),
            None => false,
        }
    }

    fn has_bad_nics(&self) -> bool {
        self.design.nics.iter().any(|(_, defect)| self.is_bad(defect))
    }

    fn bad_links(&self) -> Vec<usize> {
        (0..self.tree.links.len()).filter(|link| self.is_a_bad_link(*link)).collect()
    }

    /// A failure that names a part must be right about it. One that lists candidates must have a faulty one among them.
    fn is_right(&self, result: &Acceptance, index: usize, finding: &Finding) -> bool {
        let is_faulty =
            |nic: &NicVerdict| self.cluster.defects(place_at(&nic.host, nic.pci.as_ref())).iter().any(is_a_fault);
        let nics = Vec::from_iter(result.nics.iter().filter(|nic| nic.finding == Some(index)));
        let links = self.tree.named_by(finding);
        let has_a_bad_link = links.iter().any(|link| self.tree.links[*link].defect.is_some());
        let on_rail = |rail: &str| result.nics.iter().any(|nic| nic.rail == rail && is_faulty(nic));
        match finding.part {
            Part::Undetermined | Part::Fabric if finding.part == Part::Undetermined || !nics.is_empty() => {
                nics.iter().all(|nic| on_rail(&nic.rail)) && !self.design.nics.is_empty()
                    || !self.design.links.is_empty()
                    || nics.is_empty() && self.has_unseen_traffic(result)
            }
            _ if !nics.is_empty() => {
                let names_the_way =
                    finding.evidence.contains("may be on a link between switches") && !self.design.links.is_empty();
                let is_alone =
                    |nic: &NicVerdict| self.is_alone_behind_poor_links(place_at(&nic.host, nic.pci.as_ref()));
                nics.iter().all(|nic| is_faulty(nic) || is_alone(nic)) || names_the_way
            }
            _ if finding.host.is_some() => {
                result.nics.iter().any(|nic| Some(&nic.host) == finding.host.as_ref() && is_faulty(nic))
            }
            _ => {
                let is_anywhere = links.is_empty() || finding.evidence.contains("or a link beyond");
                // A cable that is gone from every switch of a tier is not among those that a finding can list.
                let lacks_cables = finding.evidence.contains("oversubscribed")
                    && self.design.links.iter().any(|it| it.1 == LinkDefect::Unplugged);
                has_a_bad_link
                    || lacks_cables
                    || self.has_unseen_traffic(result)
                    || is_anywhere && !self.design.links.is_empty()
            }
        }
    }

    /// Where flows cannot be placed, more queue pairs go round a link that others share as they go round a bad one.
    /// Without a queue to show that traffic, only a leaf's load can, and often too faintly.
    fn has_unseen_traffic(&self, result: &Acceptance) -> bool {
        let is_placed = result.coverage.as_ref().is_some_and(|coverage| coverage.paths == Paths::Fixed);
        !self.design.foreign.is_empty() && !self.tree.is_infiniband && !is_placed
    }

    /// No source tells its switch, it is the only healthy NIC there, and the way out is poor. No flow can tell that from
    /// a bad cable.
    fn is_alone_behind_poor_links(&self, nic: Place) -> bool {
        let is_healthy = |other: &Place| self.cluster.defects(*other).is_empty();
        let partners =
            Vec::from_iter(self.tree.nics().filter(|other| other.1 == nic.1 && *other != nic).filter(is_healthy));
        let is_poor = |hop: &usize| {
            let link = &self.tree.links[hop / 2];
            link.defect.is_some() || link.foreign > 0 || self.design.link_rates[self.tree.tier_of(hop / 2)] < 1.0
        };
        let meets_one = |other: &Place| {
            let ways = [(nic, *other), (*other, nic)].map(|(from, to)| self.tree.paths_between(from, to));
            ways.iter().any(|paths| paths.iter().all(|path| path.iter().any(is_poor)))
        };
        self.design.sources == Sources::None && !partners.is_empty() && partners.iter().all(meets_one)
    }

    /// The healthy NICs that are alone behind poor links, and do not pass.
    fn lone_nics<'r>(&'r self, result: &'r Acceptance) -> impl Iterator<Item = &'r NicVerdict> {
        result.nics.iter().filter(|nic| nic.status != Grade::Pass && nic.pci.is_some()).filter(|nic| {
            let place = place_at(&nic.host, nic.pci.as_ref());
            self.cluster.defects(place).is_empty() && self.is_alone_behind_poor_links(place)
        })
    }

    /// Nothing else keeps it from passing.
    fn is_held_up_by_lone_nics(&self, result: &Acceptance) -> bool {
        let theirs = Vec::from_iter(self.lone_nics(result).filter_map(|nic| nic.finding));
        let mut open =
            result.findings.iter().enumerate().filter(|(_, it)| matches!(it.status, Grade::Fail | Grade::Untested));
        !theirs.is_empty() && open.all(|(index, _)| theirs.contains(&index))
    }

    fn no_healthy_part_fails(&self, result: &Acceptance, when: &'static str) -> Result<(), Breach> {
        // One that a retest has carried over was checked in the run that found it.
        let is_new = |finding: &Finding| {
            finding.status == Grade::Fail && !finding.evidence.starts_with("found by an earlier run")
        };
        let mut failures = result.findings.iter().enumerate().filter(|(_, finding)| is_new(finding));
        match failures.find(|(index, finding)| !self.is_right(result, *index, finding)) {
            Some((_, finding)) => Err(Breach(when, show(finding))),
            None => Ok(()),
        }
    }

    /// The result says that it has not checked what is wrong with this link, and it could not have.
    fn is_excused(&self, result: &Acceptance, link: usize) -> bool {
        let design = self.design;
        let says = |words: &str| result.not_checked.iter().any(|it| it.what.contains(words));
        let Some(defect) = self.tree.links[link].defect else { return true };
        let is_thin = result.findings.iter().any(|it| it.evidence.contains("are oversubscribed"));
        match defect {
            LinkDefect::Crowded(_) if says("flow control on") => true,
            _ if !design.can_follow_paths() => says("between switches") || says("single cables") || is_thin,
            LinkDefect::Late(_) if says("the latency of") => true,
            _ => says("between switches") && !design.has_paths_to_spare() || is_thin && !design.is_ordered,
        }
    }

    fn no_bad_cluster_passes(&self, result: &Acceptance) -> Result<(), Breach> {
        let says = |words: &str| result.not_checked.iter().any(|it| it.what.starts_with(words));
        let is_unchecked = |defect: &Defect| match defect {
            Defect::Crowded(_) => says("flow control of"),
            Defect::Missing => says("the number of NICs"),
            Defect::Late(_) => {
                let all_nics = format!("the latency of {} NICs", 2 * self.design.rails);
                says("the latency of 2 NICs") || self.design.hosts == 2 && says(&all_nics)
            }
            Defect::Cable(_) | Defect::Sending(_) | Defect::Lossy(_) => says("the full rate"),
            _ => false,
        };
        let nic = self.design.nics.iter().find(|(_, defect)| self.is_bad(defect) && !is_unchecked(defect));
        let link = self.bad_links().into_iter().find(|link| !self.is_excused(result, *link));
        match (nic, link) {
            _ if result.verdict != Verdict::Pass => Ok(()),
            (None, None) => Ok(()),
            _ => Err(Breach("a bad cluster passes", format!("{nic:?} {link:?} {:?}", result.not_checked))),
        }
    }
}

impl Design {
    /// A source tells the links, and flows can be seen to keep to them.
    fn can_follow_paths(&self) -> bool {
        use Routing::*;
        match self.routing {
            ByDestination => self.sources != Sources::None,
            Hashed(Hashing::ToldPorts) if self.one_queue_pair < 1.0 => false,
            Hashed(Hashing::Labels | Hashing::ToldPorts) => matches!(self.sources, Sources::All | Sources::NoLldp),
            _ => false,
        }
    }

    /// A leaf has enough NICs to fill more than one uplink, and labels choose among those.
    fn has_paths_to_spare(&self) -> bool {
        let is_hashed = matches!(self.routing, Routing::Hashed(_));
        let fills_two =
            self.hosts >= 2 * self.shape.per_leaf && self.shape.per_leaf as f64 >= 2.0 * self.link_rates[0].max(1.0);
        is_hashed && fills_two && self.shape.spines * self.shape.cables > 1 && self.shape.cores == 0
    }

    fn is_undisturbed(&self) -> bool {
        self.lost_cpus == 0.0 && self.foreign.is_empty() && self.nics.iter().all(|(_, defect)| is_a_fault(defect))
    }
}

pub fn show(finding: &Finding) -> String {
    format!("{} {:?} {:?} {}: {}", finding.status, finding.host, finding.nic, finding.part, finding.evidence)
}

fn require(holds: bool, property: &'static str, result: &Acceptance) -> Result<(), Breach> {
    if holds {
        Ok(())
    } else {
        Err(Breach(property, Vec::from_iter(result.findings.iter().take(3).map(show)).join(" | ")))
    }
}

/// Gives what became of the cluster.
pub fn check(design: &Design) -> Result<&'static str, Breach> {
    let mut cluster = design.build(0);
    let result = cluster.accept();
    let truth = Truth::of(design, &cluster);
    truth.no_healthy_part_fails(&result, "a healthy part fails")?;
    truth.no_bad_cluster_passes(&result)?;
    let is_healthy = design.nics.is_empty() && design.links.is_empty();
    require(
        !is_healthy
            || !design.is_undisturbed()
            || result.verdict == Verdict::Pass
            || truth.is_held_up_by_lone_nics(&result),
        "a healthy cluster does not pass",
        &result,
    )?;

    let mut renamed = design.build(1);
    let again = renamed.accept();
    Truth::of(design, &renamed).no_healthy_part_fails(&again, "a healthy part fails")?;
    Truth::of(design, &renamed).no_bad_cluster_passes(&again)?;
    let mut reordered = result.evidence.clone();
    reordered.hosts.reverse();
    let sorted = |result: &Acceptance| {
        Vec::from_iter(BTreeMap::from_iter(
            result.nics.iter().map(|nic| ((nic.host.clone(), nic.nic.clone()), nic.status)),
        ))
    };
    let reordered = judge(reordered, result.limits);
    require(
        (reordered.verdict, sorted(&reordered)) == (result.verdict, sorted(&result)),
        "the order of the hosts matters",
        &reordered,
    )?;

    let random = &mut Random::new(design.seed);
    for lessen in [cut_short, cut_short, lose_a_host] {
        let less = judge(lessen(result.evidence.clone(), random), result.limits);
        require(less.verdict != Verdict::Pass, "less evidence passes", &less)?;
        if is_healthy {
            truth.no_healthy_part_fails(&less, "a healthy part fails on less evidence")?;
        }
    }

    let is_bad = truth.has_bad_nics() || !truth.bad_links().is_empty();
    if result.verdict != Verdict::Pass {
        let some = Vec::from_iter(result.evidence.hosts.iter().map(|host| &host.name).filter(|_| random.below(2) == 0));
        let narrow = Allowed { host: &|host| some.iter().any(|name| *name == host), rail: &|_| true };
        let everything = Allowed { host: &|_| true, rail: &|_| true };
        let mut last = result.clone();
        // Only a part that is clearly bad must fail each time.
        let is_clear = design.nics.iter().all(|(_, it)| truth.is_bad(it) || !is_a_fault(it))
            && truth.bad_links().len() == design.links.len();
        for allowed in [&narrow, &everything] {
            let mut same = design.build(0);
            same.random = Random::new(random.below(1 << 30) as u64);
            last = same.retest(&last, allowed);
            truth.no_healthy_part_fails(&last, "a healthy part fails in a retest")?;
            require(
                last.verdict == Verdict::Fail || result.verdict != Verdict::Fail || !is_clear,
                "a retest clears a fault",
                &result,
            )?;
        }
        let (repairs, mut cluster) = (design.repaired(), design.repaired().build(0));
        let repaired = cluster.retest(&last, &everything);
        if repaired.verdict != Verdict::Pass && Truth::of(&repairs, &cluster).is_held_up_by_lone_nics(&repaired) {
            return Ok("a NIC that is alone behind thin links cannot pass without a source");
        }
        require(repaired.verdict == Verdict::Pass, "a retest after the repairs does not pass", &repaired)?;
    }
    let is_named = |nic: &NicVerdict| nic.finding.is_some_and(|it| result.findings[it].host.is_some());
    if truth.lone_nics(&result).any(|nic| nic.status == Grade::Fail && is_named(nic)) {
        return Ok("a healthy NIC that is alone behind poor links fails without a source");
    }
    Ok(match (is_bad, is_healthy, result.verdict) {
        (true, _, Verdict::Fail) => "bad, and fails",
        (true, _, Verdict::Incomplete) => "bad, and incomplete",
        (true, _, Verdict::Pass) => "bad, and passes with that part listed as not checked or thin",
        (_, true, Verdict::Pass) => "healthy, and passes",
        (_, true, Verdict::Fail) => "healthy, and fails for other traffic that no flow can be placed beside",
        (_, true, _) => "healthy, and incomplete beside other traffic or lost CPUs",
        _ => "only marginal or unused parts are faulty",
    })
}

fn cut_short(mut evidence: Evidence, random: &mut Random) -> Evidence {
    let rounds = evidence.lists().into_iter().flatten().filter_map(|it| it.round).max().unwrap_or(0);
    let last = Some(random.below(rounds as usize) as u32);
    for list in [&mut evidence.measurements, &mut evidence.link_measurements, &mut evidence.incast_measurements] {
        list.retain(|measurement| measurement.round <= last);
    }
    Evidence { error: Some(Failure::new(Code::Interrupted, "interrupted")), ..evidence }
}

fn lose_a_host(mut evidence: Evidence, random: &mut Random) -> Evidence {
    let host = random.below(evidence.hosts.len());
    evidence.hosts[host].lost = Some("it died".into());
    evidence
}

/// The simplest design that is found to break the same property.
pub fn shrink(mut design: Design, mut breach: Breach) -> (Design, Breach) {
    let breaks = |other: Design, property| check(&other).err().filter(|it| it.0 == property).map(|it| (other, it));
    while let Some(simpler) = design.simpler().into_iter().find_map(|other| breaks(other, breach.0)) {
        (design, breach) = simpler;
    }
    (design, breach)
}

/// Checks the cluster of each seed, and gives those that break a property, made as simple as they can be.
pub fn search(seeds: impl Iterator<Item = u64>) -> (Counts, Vec<(Design, Breach)>) {
    let (mut counts, mut breaches) = (Counts::new(), Vec::new());
    for design in seeds.map(Design::draw) {
        let outcome = check(&design);
        *counts.entry(outcome.as_ref().map_or_else(|breach| breach.0, |outcome| *outcome)).or_default() += 1;
        breaches.extend(outcome.err().map(|breach| shrink(design, breach)));
    }
    (counts, breaches)
}
