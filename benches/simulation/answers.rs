//! What a simulated fat tree says of itself: LLDP and traces on Ethernet, and what infiniband-diags print.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};

use rdma_gpu_bench::cluster::evidence::{LinkLayer, SurveyedPort};
use rdma_gpu_bench::cluster::question::{Answer, Question};
use rdma_gpu_bench::cluster::verdict::Finding;
use rdma_gpu_bench::fabric::graph::End;
use rdma_gpu_bench::fabric::sources::lldp::Neighbour;
use rdma_gpu_bench::fabric::sources::lldp_listener::Heard;
use rdma_gpu_bench::fabric::sources::port_errors::PortErrors;
use rdma_gpu_bench::fabric::sources::tracer::TraceOrder;
use rdma_gpu_bench::fabric::subnet::{Table, Tables, show_guid};
use rdma_gpu_bench::fabric::traces::Traced;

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
            (Some(IpAddr::V4(address)), ..) => Some(address.to_bits().checked_sub(LINKS.to_bits())? as usize / 2),
            (_, Some(switch), Some(port)) => self.links.iter().position(|link| {
                link.ends.iter().any(|end| self.switches[end.0].name == *switch && end.1.to_string() == *port)
            }),
            _ => None,
        };
        // No trace crosses a black hole, which is therefore named by an address of each of its switches.
        let switch = |end: &End| match (&end.switch, end.switch_id.as_ref()?.parse::<Ipv4Addr>()) {
            (Some(name), _) => self.switches.iter().position(|switch| switch.name == *name),
            (_, address) => {
                let hop = address.ok()?.to_bits().checked_sub(LINKS.to_bits())? as usize ^ 1;
                (hop / 2 < self.links.len()).then(|| self.end(hop).0)
            }
        };
        let black_hole = |[a, b]: &[End; 2]| {
            let (a, b) = (switch(a)?, switch(b)?);
            let joins = |link: &Link| link.ends.map(|end| end.0) == [a.min(b), a.max(b)];
            self.links.iter().position(|link| link.defect == Some(LinkDefect::Dead) && joins(link))
        };
        let links = finding.links.iter().filter_map(|ends| find(ends).or_else(|| black_hole(ends)));
        links.filter(|link| *link < self.links.len()).collect()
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
                    guid: SWITCH_GUIDS + switch as u64,
                    port: port as u8,
                    counter: "SymbolErrorCounter".into(),
                    count: 20 * now as u64,
                });
                (Answer::PortErrors(errors.collect()), DIAGS_SECONDS)
            }
            Question::FecCounts(ports) => (Answer::FecCounts(vec![None; ports.len()]), 0.0),
        }
    }

    fn neighbour(&self, nic: Place) -> Heard {
        let (leaf, port) = self.socket(nic);
        let name = Some(self.switches[leaf].name.clone());
        let neighbour =
            Neighbour { chassis: format!("chassis-{leaf}"), name, port: format!("swp{port}"), lifetime_seconds: 120 };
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
            let of_label = |label: &u32| {
                let path = self.path(from, self.nic_at(*target), *label);
                let mut hops = vec![Some(own_leaf)];
                hops.extend(path.iter().take_while(|hop| !self.is_dead(**hop)).map(answer));
                hops.resize(path.len() + 1, None);
                (*label, hops)
            };
            Traced { arrived: true, labels: order.labels.iter().map(of_label).collect() }
        };
        order.targets.iter().map(to_target).collect()
    }

    pub fn ibnetdiscover(&self) -> String {
        let node = |switch: usize| format!("\"S-{:016x}\"", SWITCH_GUIDS + switch as u64);
        let mut ports: Vec<BTreeMap<usize, String>> = vec![BTreeMap::new(); self.switches.len()];
        for link in self.links.iter().filter(|link| link.defect != Some(LinkDefect::Unplugged)) {
            let lanes = if link.defect == Some(LinkDefect::HalfRate) { 2 } else { 4 };
            for ((near, port), (far, far_port)) in [(link.ends[0], link.ends[1]), (link.ends[1], link.ends[0])] {
                ports[near].insert(
                    port,
                    format!("{}[{far_port}]\t\t# \"{}\" lid 0 {lanes}xNDR", node(far), self.switches[far].name),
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
        ports.iter().enumerate().map(of_switch).collect::<String>() + &adapters
    }

    fn tables(&self) -> Tables {
        let table = |switch: usize| {
            let port = |to: Place| match self.socket(to) {
                (leaf, port) if leaf == switch => port as u8,
                (leaf, _) => self.end(self.exit(switch, leaf, self.destination_key(switch, to)) ^ 1).1 as u8,
            };
            (
                SWITCH_GUIDS + switch as u64,
                Table { exits: [0].into_iter().chain(self.nics().map(port)).collect(), line: 0 },
            )
        };
        (0..self.switches.len()).map(table).collect()
    }
}
