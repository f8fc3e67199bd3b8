//! What a simulated fat tree says of itself: LLDP and traces on Ethernet, and what infiniband-diags print.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};

use cluster::question::{Answer, Question};
use fabric::graph::End;
use fabric::sources::lldp::Neighbour;
use fabric::sources::lldp_listener::Heard;
use fabric::sources::port_errors::{PortErrors, SubnetErrors};
use fabric::sources::tracer::{Source, TraceOrder};
use fabric::subnet::{Table, Tables, show_guid};
use fabric::traces::Traced;
use judge::evidence::{LinkLayer, SurveyedPort};
use judge::verdict::Finding;

use super::fat_tree::{FatTree, Hop, Link, LinkDefect, Spines};
use super::{Place, host_name};

const NICS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
const LINKS: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 0);
const LOOPBACKS: Ipv4Addr = Ipv4Addr::new(172, 16, 0, 1);
const SWITCH_GUIDS: u64 = 0x2000_0000;
const NIC_GUIDS: u64 = 0x1000_0000;
/// An allowance for one program of infiniband-diags on a large subnet.
const DIAGS_SECONDS: f64 = 8.0;

fn address(first: Ipv4Addr, offset: usize) -> IpAddr {
    Ipv4Addr::from_bits(first.to_bits() + offset as u32).into()
}

impl FatTree {
    fn number(&self, (host, rail): Place) -> usize {
        host * self.rails + rail
    }

    pub fn nics(&self) -> impl Iterator<Item = Place> {
        (0..self.slots.len()).flat_map(|host| (0..self.rails).map(move |rail| (host, rail)))
    }

    fn nic_at(&self, address: IpAddr) -> Place {
        let IpAddr::V4(address) = address else { unreachable!("the simulation has no IPv6") };
        let number = (address.to_bits() - NICS.to_bits()) as usize / 2;
        (number / self.rails, number % self.rails)
    }

    /// Each link has a /31, and this is the end that the hop arrives at.
    pub fn address_of(&self, hop: Hop) -> IpAddr {
        address(LINKS, hop ^ 1)
    }

    /// The links that a finding names, by their indices.
    pub fn named_by(&self, finding: &Finding) -> Vec<usize> {
        let find = |[lower, _]: &[End; 2]| match (lower.address, &lower.switch, &lower.port) {
            (Some(IpAddr::V4(address)), ..) if address >= LOOPBACKS => None,
            (Some(IpAddr::V4(address)), ..) => Some(address.to_bits().checked_sub(LINKS.to_bits())? as usize / 2),
            (_, Some(switch), Some(port)) => self.links.iter().position(|link| {
                link.ends.iter().any(|end| self.switches[end.0].name == *switch && end.1.to_string() == *port)
            }),
            _ => None,
        };
        finding.links.iter().flat_map(|ends| find(ends).map_or_else(|| self.between(ends), |link| vec![link])).collect()
    }

    /// No trace crosses a black hole or a cable that is gone, which is therefore named by its switches, or by one of
    /// them.
    fn between(&self, ends: &[End; 2]) -> Vec<usize> {
        let switch = |end: &End| match (&end.switch, end.switch_id.as_ref()?.parse::<Ipv4Addr>().ok()) {
            (Some(name), _) => self.switches.iter().position(|switch| switch.name == *name),
            (_, Some(address)) if address >= LOOPBACKS => Some((address.to_bits() - LOOPBACKS.to_bits()) as usize),
            (_, Some(address)) if address >= LINKS => {
                Some(self.end((address.to_bits() - LINKS.to_bits()) as usize ^ 1).0)
            }
            (_, address) => Some(self.socket(self.nic_at(address?.into())).0),
        };
        let known = Vec::from_iter(ends.iter().filter_map(switch));
        let joins = |link: &Link| !known.is_empty() && known.iter().all(|it| link.ends.iter().any(|end| end.0 == *it));
        let all = Vec::from_iter((0..self.links.len()).filter(|link| joins(&self.links[*link])));
        let is_unseen =
            |link: &usize| matches!(self.links[*link].defect, Some(LinkDefect::Dead | LinkDefect::Unplugged));
        let is_traced = self.spines == Spines::AnswerByPort && !self.is_infiniband && all.iter().any(is_unseen);
        all.into_iter().filter(|link| !is_traced || is_unseen(link)).collect()
    }

    pub fn address_port(&self, nic: Place, port: &mut SurveyedPort) {
        if self.is_infiniband {
            port.link.link_layer = Some(LinkLayer::InfiniBand);
            (port.link.lid, port.link.guid) =
                (Some(self.number(nic) as u16 + 1), Some(show_guid(NIC_GUIDS + self.number(nic) as u64)));
        } else {
            (port.link.interface, port.link.address) =
                (Some(format!("eth{}", nic.1)), Some(address(NICS, 2 * self.number(nic) + 1)));
            port.has_flow_labels = true;
        }
    }

    /// With the seconds that it would take. Error counters rise with `now`.
    pub fn answer(&self, host: usize, question: &Question, now: f64) -> (Answer, f64) {
        match question {
            Question::Neighbours { interfaces, .. } => {
                let heard = interfaces.iter().map(|name| self.neighbour((host, name["eth".len()..].parse().unwrap())));
                (Answer::Neighbours(heard.collect()), 0.0)
            }
            Question::Traces(orders) => {
                let traced: Vec<Vec<Traced>> = orders.iter().map(|order| self.trace(order)).collect();
                let probes = |traced: &[Traced]| {
                    traced.iter().flat_map(|it| &it.labels).map(|(_, hops)| hops.len()).sum::<usize>()
                };
                let seconds = orders
                    .iter()
                    .zip(&traced)
                    .map(|(order, traced)| order.pause.as_secs_f64() * probes(traced) as f64)
                    .fold(0.0, f64::max);
                (Answer::Traces(traced.into_iter().map(Ok).collect()), seconds)
            }
            Question::Subnet(_) => (Answer::Subnet(self.ibnetdiscover()), DIAGS_SECONDS),
            Question::Tables(_) => (Answer::Tables(self.tables()), DIAGS_SECONDS),
            Question::PortErrors(_) => {
                let lossy = self.links.iter().filter(|link| matches!(link.defect, Some(LinkDefect::Lossy(_))));
                let errors = lossy.map(|link| link.ends[1]).map(|(switch, port)| PortErrors {
                    node: switch.to_string(),
                    guid: SWITCH_GUIDS + switch as u64,
                    port: port as u8,
                    counter: "SymbolErrorCounter".into(),
                    count: 20 * now as u64,
                });
                (
                    Answer::PortErrors(SubnetErrors { counters: errors.collect(), ..SubnetErrors::default() }),
                    DIAGS_SECONDS,
                )
            }
            Question::Claims { .. } | Question::Traffic(_) => (Answer::AreInUse(Vec::new()), 0.0),
            Question::FecCounts(ports) => (Answer::FecCounts(vec![None; ports.len()]), 0.0),
        }
    }

    fn neighbour(&self, nic: Place) -> Heard {
        let (leaf, port) = self.socket(nic);
        let name = Some(self.switches[leaf].name.clone());
        let neighbour = Neighbour {
            chassis: format!("chassis-{leaf}"),
            name,
            port: format!("swp{port}"),
            label: None,
            lifetime_seconds: 120,
        };
        if self.has_lldp { Heard::Neighbour(neighbour) } else { Heard::Deaf("no right to listen".into()) }
    }

    fn trace(&self, order: &TraceOrder) -> Vec<Traced> {
        let from = self.nic_at(order.source);
        let answer = |hop: &Hop| match (self.spines, self.end(*hop).0) {
            (Spines::AnswerFromOneAddress, switch) => Some(address(LOOPBACKS, switch)),
            (Spines::AreSilent, switch) if self.switches[switch].tier > 0 => None,
            _ => Some(self.address_of(*hop)),
        };
        let own_leaf = match self.spines {
            Spines::AnswerFromOneAddress => address(LOOPBACKS, self.socket(from).0),
            _ => address(NICS, 2 * self.number(from)),
        };
        let to_target = |target: &IpAddr| {
            if !self.are_joined(from, self.nic_at(*target)) {
                return Traced::default();
            }
            let of_source = |source: &Source| {
                let path = self.path(from, self.nic_at(*target), source.port().into());
                let mut hops = vec![Some(own_leaf)];
                hops.extend(path.iter().take_while(|hop| !self.is_dead(**hop)).map(answer));
                hops.resize(path.len() + 1, None);
                (source.label, hops)
            };
            Traced { arrived: true, labels: order.sources.iter().map(of_source).collect() }
        };
        order.targets.iter().map(to_target).collect()
    }

    pub fn ibnetdiscover(&self) -> String {
        let node = |switch: usize| format!("\"S-{:016x}\"", SWITCH_GUIDS + switch as u64);
        let mut ports: Vec<BTreeMap<usize, String>> = vec![BTreeMap::new(); self.switches.len()];
        for (index, link) in
            self.links.iter().enumerate().filter(|(_, link)| link.defect != Some(LinkDefect::Unplugged))
        {
            let lanes = if link.defect == Some(LinkDefect::HalfRate) { 2 } else { 4 };
            let speed = ["HDR", "NDR", "XDR"][(2.0 * self.link_rates[self.tier_of(index)]).log2() as usize];
            for ((near, port), (far, far_port)) in [(link.ends[0], link.ends[1]), (link.ends[1], link.ends[0])] {
                ports[near].insert(
                    port,
                    format!("{}[{far_port}]\t\t# \"{}\" lid 0 {lanes}x{speed}", node(far), self.switches[far].name),
                );
            }
        }
        let mut adapters = String::new();
        for nic in self.nics() {
            let ((leaf, port), guid, lid) =
                (self.socket(nic), NIC_GUIDS + self.number(nic) as u64, self.number(nic) + 1);
            let (id, name) = (format!("\"H-{guid:016x}\""), format!("\"{} mlx5_{}\"", host_name(nic.0), nic.1));
            ports[leaf].insert(port, format!("{id}[1]({guid:x}) \t\t# {name} lid {lid} 4xNDR"));
            let cable =
                format!("{}[{port}]\t\t# lid {lid} lmc 0 \"{}\" lid 0 4xNDR", node(leaf), self.switches[leaf].name);
            write!(adapters, "Ca\t1 {id}\t\t# {name}\n[1]({guid:x}) \t{cable}\n\n").unwrap();
        }
        let of_switch = |(switch, ports): (usize, &BTreeMap<usize, String>)| {
            let lines: String = ports.iter().map(|(port, far)| format!("[{port}]\t{far}\n")).collect();
            format!(
                "Switch\t254 {}\t\t# \"{}\" base port 0 lid 0 lmc 0\n{lines}\n",
                node(switch),
                self.switches[switch].name
            )
        };
        let storage = self.storage_switch(&mut ports);
        ports.iter().enumerate().map(of_switch).collect::<String>() + &storage + &adapters
    }

    /// With six hosts that are not tested, and slower cables. It adds those to the other switches' `ports`.
    fn storage_switch(&self, ports: &mut [BTreeMap<usize, String>]) -> String {
        let (id, mut lines, mut adapters) = (format!("\"S-{:016x}\"", SWITCH_GUIDS - 1), String::new(), String::new());
        for (port, &switch) in (7..).zip(&self.storage) {
            ports[switch].insert(250, format!("{id}[{port}]\t\t# \"storage\" lid 0 4xEDR"));
            let (guid, name) = (SWITCH_GUIDS + switch as u64, &self.switches[switch].name);
            writeln!(lines, "[{port}]\t\"S-{guid:016x}\"[250]\t\t# \"{name}\" lid 0 4xEDR").unwrap();
        }
        for (port, guid, lid) in (1..7).map(|port| (port, NIC_GUIDS - port, 40_000 + port)) {
            writeln!(lines, "[{port}]\t\"H-{guid:016x}\"[1]({guid:x}) \t\t# \"disks{port} mlx5_0\" lid {lid} 4xEDR")
                .unwrap();
            writeln!(adapters, "Ca\t1 \"H-{guid:016x}\"\t\t# \"disks{port} mlx5_0\"").unwrap();
            writeln!(adapters, "[1]({guid:x}) \t{id}[{port}]\t\t# lid {lid} lmc 0 \"storage\" lid 0 4xEDR\n").unwrap();
        }
        let text = format!("Switch\t254 {id}\t\t# \"storage\" base port 0 lid 0 lmc 0\n{lines}\n{adapters}");
        if self.storage.is_empty() { String::new() } else { text }
    }

    fn tables(&self) -> Tables {
        let table = |switch: usize| {
            let port = |to: Place| match self.socket(to) {
                (leaf, port) if leaf == switch => port as u8,
                (leaf, _) => self
                    .exit(switch, leaf, self.destination_key(switch, to))
                    .map_or(u8::MAX, |hop| self.end(hop ^ 1).1 as u8),
            };
            (
                SWITCH_GUIDS + switch as u64,
                Table { exits: [0].into_iter().chain(self.nics().map(port)).collect(), line: 0 },
            )
        };
        (0..self.switches.len()).map(table).collect()
    }
}
