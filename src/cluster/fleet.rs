//! The NICs that a cluster should have, sorted into rails.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::evidence::{Evidence, Host, LinkLayer, NicId, SurveyedPort};
use super::settings::Settings;
use crate::plan::NicChoice;

/// Hosts, rails and NICs are known by their indices.
pub struct Fleet {
    pub rails: Vec<Rail>,
    /// By host, then by rail.
    pub nics: Vec<FleetNic>,
    /// Each host's part of `nics`.
    pub by_host: Vec<Range<usize>>,
    index: HashMap<Arc<NicId>, usize>,
}

pub struct Rail {
    /// What most hosts call their NIC on it.
    pub name: String,
    /// The commonest among its active ports.
    pub rate_gbps: Option<f64>,
    pub top_rate_gbps: Option<f64>,
    pub link_layer: Option<LinkLayer>,
    /// In the order of their hosts.
    pub nics: Vec<usize>,
}

pub struct FleetNic {
    pub host: usize,
    pub rail: usize,
    pub id: Arc<NicId>,
    /// Where it is, or where the other hosts have theirs.
    pub pci: Option<String>,
    /// None when the host lacks it or was never surveyed.
    pub port: Option<SurveyedPort>,
    /// It is missing, and the kernel has given its name to the next NIC of its host.
    pub name_is_taken: bool,
}

/// The ports of one rail, by host.
struct Group<'a> {
    name: &'a str,
    ports: BTreeMap<usize, &'a SurveyedPort>,
}

impl Fleet {
    pub fn of(evidence: &Evidence) -> Self {
        let mut groups = groups(&evidence.hosts);
        groups.retain(|group| is_chosen(group.name, &evidence.settings));
        let mut fleet = Self { rails: Vec::new(), nics: Vec::new(), by_host: Vec::new(), index: HashMap::new() };
        fleet.rails = groups.iter().map(Group::rail).collect();
        fleet.tell_rails_apart();

        let count = |host: usize| groups.iter().filter(|group| group.ports.contains_key(&host)).count();
        let counts: Vec<usize> = (0..evidence.hosts.len()).map(count).collect();
        let equipped = || counts.iter().copied().filter(|count| *count > 0);
        let usual = commonest(equipped()).unwrap_or(0);
        let equipped = equipped().count();
        // Most hosts may lack a NIC, each another one.
        let usual = usual.max(groups.iter().filter(|group| 2 * group.ports.len() > equipped).count());
        let addresses: Vec<_> =
            groups.iter().map(|group| commonest(group.ports.values().filter_map(|port| port.pci.as_ref()))).collect();
        for (host, record) in evidence.hosts.iter().enumerate() {
            let first = fleet.nics.len();
            // A host that is built another way, with as many NICs as the rest, lacks none.
            let mut lacking = usual.saturating_sub(counts[host]);
            for (rail, group) in groups.iter().enumerate() {
                match group.ports.get(&host) {
                    Some(&port) => fleet.add(host, record, rail, Some(port), port.pci.clone()),
                    None if lacking > 0 && 2 * group.ports.len() >= equipped => {
                        lacking -= 1;
                        fleet.add(host, record, rail, None, record.survey.as_ref().and(addresses[rail].cloned()));
                    }
                    None => {}
                }
            }
            fleet.by_host.push(first..fleet.nics.len());
        }
        fleet
    }

    fn tell_rails_apart(&mut self) {
        let mut uses: HashMap<String, usize> = HashMap::new();
        for rail in &mut self.rails {
            let used = *uses.entry(rail.name.clone()).and_modify(|used| *used += 1).or_insert(1);
            if used > 1 {
                rail.name += &format!(" ({used})");
            }
        }
    }

    fn add(&mut self, host: usize, record: &Host, rail: usize, port: Option<&SurveyedPort>, pci: Option<String>) {
        let usual = &self.rails[rail].name;
        let name_is_taken = port.is_none() && ports(record).iter().any(|port| port.nic == *usual);
        let nic = match port {
            Some(port) => port.nic.clone(),
            None if name_is_taken => format!("{usual} (missing)"),
            None => usual.clone(),
        };
        let id = Arc::new(NicId { host: record.name.clone(), nic });
        self.index.insert(id.clone(), self.nics.len());
        self.rails[rail].nics.push(self.nics.len());
        self.nics.push(FleetNic { host, rail, id, pci, port: port.cloned(), name_is_taken });
    }

    pub fn find(&self, id: &NicId) -> Option<usize> {
        self.index.get(id).copied()
    }
}

impl FleetNic {
    /// It is there, and can be asked to move data.
    pub fn is_up(&self) -> bool {
        self.port.as_ref().is_some_and(|port| port.usable && port.link.is_active())
    }
}

impl Group<'_> {
    fn rail(&self) -> Rail {
        let active = || self.ports.values().filter(|port| port.link.is_active());
        // The bits of positive numbers sort as the numbers do.
        let rates = active().filter_map(|port| port.link.rate_gbps).filter(|rate| *rate > 0.0).map(f64::to_bits);
        let link_layer = commonest(active().filter_map(|port| port.link.link_layer));
        let [rate_gbps, top_rate_gbps] = [commonest(rates.clone()), rates.max()].map(|bits| bits.map(f64::from_bits));
        Rail { name: self.name.into(), rate_gbps, top_rate_gbps, link_layer, nics: Vec::new() }
    }
}

fn ports(host: &Host) -> &[SurveyedPort] {
    host.survey.as_ref().map_or(&[], |survey| &survey.ports)
}

/// The name of every rail, chosen or not.
pub fn rail_names(hosts: &[Host]) -> Vec<&str> {
    groups(hosts).iter().map(|group| group.name).collect()
}

/// Whether `--nic` or `--exclude-nic` means this rail by `choice`.
pub fn means(choice: &str, rail: &str) -> bool {
    choice == rail || rail.rsplit_once(':').map_or(choice.strip_suffix(":1") == Some(rail), |(name, _)| name == choice)
}

fn is_chosen(rail: &str, settings: &Settings) -> bool {
    let among = |choices: &[String]| choices.iter().any(|choice| means(choice, rail));
    (settings.nics.is_empty() || among(&settings.nics)) && !among(&settings.excluded_nics)
}

fn groups(hosts: &[Host]) -> Vec<Group<'_>> {
    let mut by_place: BTreeMap<_, BTreeMap<usize, &SurveyedPort>> = BTreeMap::new();
    for (host, record) in hosts.iter().enumerate() {
        let mut taken = HashSet::new();
        for port in ports(record) {
            let NicChoice { name, port: number } = port.choice();
            let place = (port.place.clone().unwrap_or(name), number);
            // Several devices may share one PCI function.
            let key = (place.clone(), (!taken.insert(place)).then_some(&port.nic));
            by_place.entry(key).or_default().insert(host, port);
        }
    }
    let mut places: Vec<_> = by_place.into_values().collect();
    places.sort_by_key(|ports| std::cmp::Reverse(ports.len()));

    // Hosts of another build have their NICs elsewhere. Those join the rail of their name, or the only one there is.
    let one_each = hosts.iter().all(|host| ports(host).len() <= 1);
    let mut groups: Vec<Group> = Vec::new();
    for ports in places {
        let name = commonest(ports.values().map(|port| std::cmp::Reverse(port.nic.as_str()))).unwrap_or_default().0;
        let fits = |group: &&mut Group| {
            (one_each || group.name == name) && !ports.keys().any(|host| group.ports.contains_key(host))
        };
        match groups.iter_mut().find(fits) {
            Some(group) => group.ports.extend(ports),
            None => groups.push(Group { name, ports }),
        }
    }
    groups.sort_by_key(|group| (group.name.len(), group.name));
    groups
}

/// The value that occurs most often, and of several such the greatest.
pub fn commonest<T: Ord>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_insert(0) += 1;
    }
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(value, _)| value)
}
