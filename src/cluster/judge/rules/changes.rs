//! What is missing, new or set otherwise than in the baseline.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::inventory::absence;
use crate::cluster::drift::matching::{self, HostMatch};
use crate::cluster::drift::{self, EarlierNic, SavedBaseline};
use crate::cluster::evidence::{Kind, NicId, Survey, SurveyedPort};
use crate::cluster::fleet::is_among;
use crate::cluster::judge::fault::{Detail, Drift, Fault, Faults, Place};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::notes::Note;
use crate::cluster::judge::thresholds::NICS_OF_A_WHOLE;
use crate::cluster::survey::SurveyedGpu;
use crate::cluster::verdict::{Grade, Part};
use crate::fabric::cabling::host_key;
use crate::fabric::graph::End;
use crate::machine::left_out::LeftOut;

/// A fact's name, and its value then and now.
type Change = [String; 3];

pub fn since_the_baseline<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let Some(baseline) = &graded.evidence.baseline else { return Vec::new() };
    let matches = matching::of(&graded.evidence.hosts, baseline);
    let surveys =
        graded.evidence.hosts.iter().enumerate().filter_map(|(host, record)| Some((host, record.survey.as_ref()?)));
    if let Some(why) = why_not_compared(graded, baseline, &matches).filter(|_| surveys.clone().count() > 0) {
        let place = if graded.evidence.hosts.len() == 1 {
            Place::InHost(0)
        } else {
            Place::Fabric { rail: None, nics: Vec::new() }
        };
        return vec![Fault::new(place, Grade::Untested, Part::Undetermined, Detail::Drift(why))];
    }
    let mut found = Vec::new();
    let mut of_hosts: BTreeMap<Change, Vec<usize>> = BTreeMap::new();
    let mut of_nics: BTreeMap<Change, Vec<usize>> = BTreeMap::new();
    for (host, survey) in surveys {
        let Some(matched) = &matches[host] else {
            found.push(warning(Place::InHost(host), Part::Host, Drift::NewHost));
            continue;
        };
        changed(&matched.earlier.facts, &survey.facts)
            .for_each(|change| of_hosts.entry(change).or_default().push(host));
        found.extend(gpus(graded, baseline, host, matched, survey));
        for (then, now) in &matched.nics {
            let name = &graded.evidence.hosts[host].name;
            let nic = now.and_then(|now| graded.fleet.find(&NicId { host: name.clone(), nic: now.nic.clone() }));
            let Some((nic, now)) = nic.zip(*now) else {
                found.extend(no_longer_tested(graded, host, then, *now));
                continue;
            };
            found.extend(of_nic(graded, nic, then, now));
            changed(&then.facts, &drift::facts_of(now)).for_each(|change| of_nics.entry(change).or_default().push(nic));
        }
        found.extend(new_nics(graded, baseline, host, matched));
    }
    let of_hosts = of_hosts.into_iter().flat_map(|(change, hosts)| on_hosts(change, hosts));
    let of_nics = of_nics.into_iter().flat_map(|(change, nics)| on_nics(graded, change, nics));
    found.into_iter().chain(of_hosts).chain(of_nics).chain(cables(graded, baseline)).collect()
}

pub(in crate::cluster::judge) fn notes<'a>(graded: &Graded<'a>) -> Vec<Note<'a>> {
    let Some(baseline) = &graded.evidence.baseline else { return Vec::new() };
    let matched = matching::of(&graded.evidence.hosts, baseline).into_iter().flatten().map(|it| &it.earlier.name);
    let here: HashSet<String> =
        matched.chain(graded.evidence.hosts.iter().map(|host| &host.name)).map(|it| host_key(it)).collect();
    let absent =
        Vec::from_iter(baseline.hosts.iter().map(|host| &*host.name).filter(|name| !here.contains(&host_key(name))));
    let absent = (!absent.is_empty() && !graded.evidence.settings.is_a_check).then_some(Note::NotInThisRun(absent));
    let memory = Some(baseline.settings.memory).filter(|memory| *memory != graded.memory()).map(Note::OtherMemory);
    absent.into_iter().chain(memory).collect()
}

fn why_not_compared<'a>(graded: &Graded, baseline: &SavedBaseline, matches: &[Option<HostMatch>]) -> Option<Drift<'a>> {
    let mut settings = graded.evidence.settings.clone();
    settings.memory = baseline.settings.memory;
    let flags = Some(baseline.flags_unlike(&settings)).filter(|flags| !flags.is_empty());
    flags.map(Drift::OtherSettings).or(matches.iter().all(Option::is_none).then_some(Drift::OtherHosts))
}

fn warning<'a>(place: Place, part: Part, drift: Drift<'a>) -> Fault<'a> {
    Fault::new(place, Grade::Warn, part, Detail::Drift(drift))
}

/// What only one of the two runs could read has not changed.
fn changed<'f>(
    then: &'f BTreeMap<String, String>,
    now: &'f BTreeMap<String, String>,
) -> impl Iterator<Item = Change> + 'f {
    let both = then.iter().filter_map(|(name, then)| Some([name, then, now.get(name)?]));
    both.filter(|[_, then, now]| then != now).map(|change| change.map(String::clone))
}

/// An upgrade of many hosts is one finding.
fn on_hosts<'a>(change: Change, hosts: Vec<usize>) -> Vec<Fault<'a>> {
    let fault = |place, hosts| warning(place, Part::Host, Drift::Changed { change: change.clone(), hosts, nics: 0 });
    match hosts.len() {
        NICS_OF_A_WHOLE.. => vec![fault(Place::Fabric { rail: None, nics: Vec::new() }, hosts)],
        _ => hosts.into_iter().map(|host| fault(Place::InHost(host), Vec::new())).collect(),
    }
}

fn on_nics<'a>(graded: &Graded, change: Change, nics: Vec<usize>) -> Vec<Fault<'a>> {
    let fault = |place, part, hosts, nics| warning(place, part, Drift::Changed { change: change.clone(), hosts, nics });
    let hosts = crate::statistics::distinct(nics.iter().map(|nic| graded.host_of(*nic)));
    match (&hosts[..], nics.len()) {
        (_, ..NICS_OF_A_WHOLE) => {
            nics.into_iter().map(|nic| fault(Place::Nic(nic), Part::Slot, Vec::new(), 0)).collect()
        }
        ([host], count) if count == graded.fleet.by_host[*host].len() => {
            vec![fault(Place::Host(*host), Part::Host, Vec::new(), count)]
        }
        ([_], _) => nics.into_iter().map(|nic| fault(Place::Nic(nic), Part::Slot, Vec::new(), 0)).collect(),
        (_, count) => vec![fault(Place::Fabric { rail: None, nics }, Part::Host, hosts, count)],
    }
}

/// Another card, another cable, or another port of a switch.
fn of_nic<'a>(graded: &Graded<'a>, nic: usize, then: &'a EarlierNic, now: &'a SurveyedPort) -> Vec<Fault<'a>> {
    let replaced =
        |part, what, [then, now]: [&'a String; 2]| warning(Place::Nic(nic), part, Drift::Replaced { what, then, now });
    let card =
        matching::replacement(&then.verdict.identity, now).map(|(what, values)| replaced(Part::Slot, what, values));
    let cables =
        then.verdict.identity.cable_serial.as_ref().zip(now.cable_serial.as_ref()).filter(|(then, now)| then != now);
    let cable = cables.map(|cables| replaced(Part::Cable, "serial", cables.into()));
    let ports = then.verdict.switch.as_ref().zip(then.verdict.switch_port.as_ref()).zip(graded.wiring.cable(nic));
    let has_moved = |((switch, port), [_, end]): &((&String, &String), [End; 2])| {
        let is_its_switch = [&end.switch, &end.switch_id].iter().any(|name| name.as_ref() == Some(switch));
        end.port.as_ref().is_some_and(|now| now != *port || !is_its_switch)
    };
    let moved = ports
        .filter(has_moved)
        .map(|((switch, port), _)| warning(Place::Nic(nic), Part::Cable, Drift::Moved { switch, port }));
    [card, cable, moved].into_iter().flatten().collect()
}

/// It is gone, or is no longer taken for a part of the fabric. One that the user has left out is neither.
fn no_longer_tested<'a>(
    graded: &Graded<'a>,
    host: usize,
    then: &'a EarlierNic,
    now: Option<&'a SurveyedPort>,
) -> Option<Fault<'a>> {
    let settings = &graded.evidence.settings;
    let names = [Some(&then.verdict.rail), Some(&then.verdict.nic), now.map(|port| &port.nic)];
    let is_named_in = |choices: &[String]| names.iter().flatten().any(|name| is_among(choices, name));
    let survey = graded.evidence.hosts[host].survey.as_ref()?;
    let is_blind = survey.ports.is_empty() && survey.verbs_absent.is_some() && then.verdict.pci.is_none();
    if is_named_in(&settings.excluded_nics) || !settings.nics.is_empty() && !is_named_in(&settings.nics) || is_blind {
        return None;
    }
    let (grade, part) = match now.map(|port| port.link.left_out) {
        None => (Grade::Fail, Part::Slot),
        Some(Some(LeftOut::NotPassedIn)) => (Grade::Untested, Part::Host),
        Some(Some(LeftOut::Uncabled | LeftOut::FrontEnd)) if has_fallen(then, now?) => (Grade::Fail, Part::Port),
        Some(_) => return None,
    };
    let is_its_gap = |nic: &usize| {
        let nic = &graded.fleet.nics[*nic];
        nic.port.is_none()
            && (graded.fleet.rails[nic.rail].name == then.verdict.rail
                || nic.pci.is_some() && nic.pci == then.verdict.pci)
    };
    let place = graded.fleet.by_host[host].clone().find(is_its_gap).map_or(Place::InHost(host), Place::Nic);
    Some(Fault::new(place, grade, part, Detail::Drift(Drift::NicGone { then, now })))
}

fn has_fallen(then: &EarlierNic, now: &SurveyedPort) -> bool {
    then.was_up
        && (!now.link.is_active()
            || changed(&then.facts, &drift::facts_of(now)).any(|[name, ..]| name == drift::PORT_RATE))
}

/// The baseline would have had them, since it left out none of that name.
fn new_nics<'a>(graded: &Graded<'a>, baseline: &SavedBaseline, host: usize, matched: &HostMatch) -> Vec<Fault<'a>> {
    let is_new = |nic: &usize| {
        let rail = &graded.fleet.rails[graded.rail_of(*nic)].name;
        let was_chosen = (baseline.settings.nics.is_empty() || is_among(&baseline.settings.nics, rail))
            && !is_among(&baseline.settings.excluded_nics, rail);
        let is_known =
            |port: &SurveyedPort| matched.nics.iter().any(|(_, now)| now.is_some_and(|now| now.nic == port.nic));
        was_chosen && graded.fleet.nics[*nic].port.as_ref().is_some_and(|port| !is_known(port))
    };
    graded.fleet.by_host[host]
        .clone()
        .filter(is_new)
        .map(|nic| warning(Place::Nic(nic), Part::Slot, Drift::NewNic))
        .collect()
}

/// Addresses may be dealt anew at a boot, so a GPU is missing or new only if their number says so.
fn gpus<'a>(
    graded: &Graded<'a>,
    baseline: &SavedBaseline,
    host: usize,
    matched: &HostMatch<'a>,
    survey: &'a Survey,
) -> Vec<Fault<'a>> {
    let (earlier, place) = (matched.earlier, Place::InHost(host));
    let now = || survey.gpus.iter().filter(|gpu| !gpu.is_off_the_bus);
    let is_seen_alike = baseline.settings.memory == graded.memory()
        || graded.memory() != Kind::Host && baseline.settings.memory != Kind::Host;
    let is_counted = absence(&graded.evidence.hosts[host]).is_none()
        && (is_seen_alike || !earlier.gpus.is_empty() && !survey.gpus.is_empty());
    // A run on host memory lists the GPUs of every kind.
    let is_meant = |gpu: &&SurveyedGpu| {
        [graded.memory(), baseline.settings.memory].iter().all(|memory| [Kind::Host, gpu.kind].contains(memory))
    };
    let had = earlier.gpu_count.saturating_sub(earlier.gpus.iter().filter(|gpu| !is_meant(gpu)).count());
    let has = match survey.accelerators {
        // Release 0.1.0 counted what the runtime lists, which may be partitions.
        Some(listed) if earlier.gpus.is_empty() && listed > survey.gpus.len() => listed,
        _ => survey.gpus_present().saturating_sub(now().filter(|gpu| !is_meant(gpu)).count()),
    };
    let gone = earlier.gpus.iter().filter(is_meant).filter(|then| {
        !now().any(|now| {
            if then.serial.is_some() && now.serial.is_some() { now.serial == then.serial } else { now.pci == then.pci }
        })
    });
    let gone = Vec::from_iter(gone);
    let missing =
        |then| Fault::new(place.clone(), Grade::Fail, Part::GpuPath, Detail::Drift(Drift::GpuGone { then, had, has }));
    match has.cmp(&had) {
        _ if !is_counted || survey.is_of_a_part() => Vec::new(),
        std::cmp::Ordering::Less if gone.len() == had - has => gone.into_iter().map(Some).map(missing).collect(),
        std::cmp::Ordering::Less => vec![missing(None)],
        // Release 0.1.0 counted none in a run on host memory.
        std::cmp::Ordering::Greater if had == 0 && baseline.settings.memory == Kind::Host => Vec::new(),
        std::cmp::Ordering::Greater => vec![warning(place, Part::GpuPath, Drift::NewGpus { had, has })],
        std::cmp::Ordering::Equal => {
            let successors = gone.into_iter().filter_map(|then| Some((then, now().find(|now| now.pci == then.pci)?)));
            successors
                .map(|(then, now)| warning(place.clone(), Part::GpuPath, Drift::GpuReplaced { then, now }))
                .collect()
        }
    }
}

/// A cable between switches that is gone fails, and one that leads elsewhere warns.
fn cables<'a>(graded: &Graded<'a>, baseline: &'a SavedBaseline) -> Vec<Fault<'a>> {
    let links = drift::listed_links(graded.evidence);
    let key = |end: &End| [end.switch_id.clone(), end.port.clone()];
    let ends = links.iter().flat_map(|[a, b]| [(key(a), b), (key(b), a)]);
    let far_ends: HashMap<_, &End> = ends.collect();
    let switches: HashSet<_> = links.iter().flatten().map(|end| &end.switch_id).collect();
    let of_link = |then: &'a [End; 2]| {
        let (near, far) = [(&then[0], &then[1]), (&then[1], &then[0])]
            .into_iter()
            .find(|(near, _)| switches.contains(&near.switch_id))?;
        let now = far_ends.get(&key(near)).map(|now| [near.clone(), (*now).clone()]);
        let now = now.or_else(|| Some([(*far_ends.get(&key(far))?).clone(), far.clone()]));
        let (grade, links) = match now {
            Some(now) if now.iter().map(key).eq([near, far].map(key)) => return None,
            Some(now) => (Grade::Warn, vec![now]),
            None => (Grade::Fail, vec![then.clone()]),
        };
        let place = Place::Fabric { rail: None, nics: Vec::new() };
        Some(Fault { links, ..Fault::new(place, grade, Part::Fabric, Detail::Drift(Drift::Recabled(then))) })
    };
    baseline.links.iter().filter_map(of_link).collect()
}
