//! The switches of a simulated cluster: hashed or destination-based paths, and links that flows share max-min fairly.

use std::collections::HashMap;

use super::{Place, Random};

/// Each leaf serves one rail of `per_leaf` hosts, and all rails share the tiers above.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub per_leaf: usize,
    /// In each pod.
    pub spines: usize,
    /// Between a leaf and a spine.
    pub cables: usize,
    pub leaves_of_a_pod: usize,
    /// Above each spine. The spines at one place of every pod share them.
    pub cores: usize,
    /// Between a spine and a core.
    pub core_cables: usize,
}

/// A number is the share of the link's rate that is left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkDefect {
    Slow(f64),
    /// Only away from the NICs.
    SlowUpwards(f64),
    /// It drops everything, and stays in the routes.
    Dead,
    /// Senders count retransmits, and InfiniBand's switches count errors.
    Lossy(f64),
    /// InfiniBand's switches tell of it.
    HalfRate,
    /// The routes go round it, by a cable beside it.
    Unplugged,
}

/// What the switches above the leaves do with a trace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spines {
    AnswerByPort,
    AnswerFromOneAddress,
    AreSilent,
}

pub struct Switch {
    pub name: String,
    pub tier: usize,
    pod: usize,
    ports: usize,
    up: Vec<usize>,
    /// By the leaf that they lead to, or at a core by the pod.
    down: HashMap<usize, Vec<usize>>,
}

/// Each end is a switch and its port. The lower comes first.
pub struct Link {
    pub ends: [(usize, usize); 2],
    pub defect: Option<LinkDefect>,
}

/// Twice a link's index, and one more for the way down.
pub type Hop = usize;

pub struct FatTree {
    pub shape: Shape,
    pub rails: usize,
    pub is_infiniband: bool,
    /// Flows use all uplinks at once, whatever traces and tables say.
    pub is_adaptive: bool,
    pub spines: Spines,
    pub has_lldp: bool,
    /// The leaves come first.
    pub switches: Vec<Switch>,
    pub links: Vec<Link>,
    /// By host, its place in the racks.
    pub slots: Vec<usize>,
    /// Each of these is plugged in where the other belongs.
    pub swapped: Option<[Place; 2]>,
}

/// One flow of a round.
pub struct Demand {
    pub from: Place,
    pub to: Place,
    pub label: Option<u32>,
    pub queue_pairs: usize,
}

#[derive(Clone, Copy)]
pub struct Delivery {
    /// Of a NIC's rate.
    pub share: f64,
    pub is_lossy: bool,
}

impl FatTree {
    pub fn new(hosts: usize, rails: usize, shape: Shape) -> Self {
        let mut tree = Self {
            shape,
            rails,
            is_infiniband: false,
            is_adaptive: false,
            spines: Spines::AnswerByPort,
            has_lldp: true,
            switches: Vec::new(),
            links: Vec::new(),
            slots: (0..hosts).collect(),
            swapped: None,
        };
        let leaves = hosts.div_ceil(shape.per_leaf) * rails;
        let pods = leaves.div_ceil(shape.leaves_of_a_pod);
        let (spines, cores) = (pods * shape.spines, shape.spines * shape.cores);
        for (tier, name, count, of_a_pod) in
            [(0, "leaf", leaves, shape.leaves_of_a_pod), (1, "spine", spines, shape.spines), (2, "core", cores, 1)]
        {
            let ports = if tier == 0 { shape.per_leaf } else { 0 };
            let switch = |index| Switch {
                name: format!("{name}{}", index + 1),
                tier,
                pod: index / of_a_pod,
                ports,
                up: Vec::new(),
                down: HashMap::new(),
            };
            tree.switches.extend((0..count).map(switch));
        }
        for (leaf, uplink) in
            (0..leaves).flat_map(|leaf| (0..shape.spines * shape.cables).map(move |uplink| (leaf, uplink)))
        {
            tree.connect(leaf, leaves + leaf / shape.leaves_of_a_pod * shape.spines + uplink / shape.cables, leaf);
        }
        for (spine, uplink) in
            (0..spines).flat_map(|spine| (0..shape.cores * shape.core_cables).map(move |uplink| (spine, uplink)))
        {
            let core = spine % shape.spines * shape.cores + uplink / shape.core_cables;
            tree.connect(leaves + spine, leaves + spines + core, spine / shape.spines);
        }
        tree
    }

    fn connect(&mut self, lower: usize, upper: usize, leads_to: usize) {
        let ends = [lower, upper].map(|switch| {
            self.switches[switch].ports += 1;
            (switch, self.switches[switch].ports)
        });
        self.switches[lower].up.push(self.links.len());
        self.switches[upper].down.entry(leads_to).or_default().push(self.links.len());
        self.links.push(Link { ends, defect: None });
    }

    /// Puts the hosts into the racks in no order.
    pub fn shuffle(&mut self, random: &mut Random) {
        for host in 1..self.slots.len() {
            self.slots.swap(host, random.between(0.0, host as f64 + 1.0) as usize);
        }
    }

    /// Both its ends, as a finding names them on InfiniBand.
    pub fn name(&self, link: usize) -> String {
        self.links[link].ends.map(|(switch, port)| format!("{}:{port}", self.switches[switch].name)).join(" ")
    }

    /// The leaf and its port.
    pub fn socket(&self, nic: Place) -> (usize, usize) {
        let (host, rail) = match self.swapped {
            Some([own, other] | [other, own]) if own == nic => other,
            _ => nic,
        };
        (self.slots[host] / self.shape.per_leaf * self.rails + rail, self.slots[host] % self.shape.per_leaf + 1)
    }

    pub fn end(&self, hop: Hop) -> (usize, usize) {
        self.links[hop / 2].ends[1 - hop % 2]
    }

    /// The hop that `switch` chooses with `key` among those that lead to `leaf`.
    pub fn exit(&self, switch: usize, leaf: usize, key: usize) -> Hop {
        let Switch { tier, up, down, .. } = &self.switches[switch];
        let down = down.get(&if *tier == 2 { self.switches[leaf].pod } else { leaf });
        let live = down.unwrap_or(up).iter().filter(|link| self.links[**link].defect != Some(LinkDefect::Unplugged));
        2 * live.clone().nth(key % live.count()).unwrap() + usize::from(down.is_some())
    }

    /// What InfiniBand's subnet manager spreads destinations by.
    pub fn destination_key(&self, switch: usize, to: Place) -> usize {
        let (leaf, port) = self.socket(to);
        if self.switches[switch].tier == 0 {
            port + leaf / self.rails * self.shape.per_leaf
        } else {
            leaf * self.shape.cables + port % self.shape.cables
        }
    }

    fn path_by(&self, from: Place, to: Place, key: impl Fn(usize) -> usize) -> Vec<Hop> {
        let (mut switch, leaf, mut hops) = (self.socket(from).0, self.socket(to).0, Vec::new());
        while switch != leaf {
            hops.push(self.exit(switch, leaf, key(switch)));
            switch = self.end(hops[hops.len() - 1]).0;
        }
        hops
    }

    pub fn path(&self, from: Place, to: Place, label: u32) -> Vec<Hop> {
        let hash = |switch: usize| {
            let fields = [from.0, from.1, to.0, to.1, label as usize, switch];
            fields.iter().fold(0, |hash: u64, field| Random::new(hash ^ *field as u64).bits()) as usize
        };
        self.path_by(
            from,
            to,
            |switch| if self.is_infiniband { self.destination_key(switch, to) } else { hash(switch) },
        )
    }

    pub fn is_dead(&self, hop: Hop) -> bool {
        self.capacity(hop) == 0.0
    }

    fn capacity(&self, hop: Hop) -> f64 {
        match self.links[hop / 2].defect {
            Some(LinkDefect::Slow(share) | LinkDefect::Lossy(share)) => share,
            Some(LinkDefect::SlowUpwards(share)) if hop.is_multiple_of(2) => share,
            Some(LinkDefect::HalfRate) => 0.5,
            Some(LinkDefect::Dead) => 0.0,
            _ => 1.0,
        }
    }

    /// The paths of a flow's queue pairs, and whether any of them or of their ways back is dead.
    fn paths(&self, &Demand { from, to, label, queue_pairs }: &Demand, random: &mut Random) -> (Vec<Vec<Hop>>, bool) {
        let mut fresh = || random.between(0.0, 1e6) as u32;
        let labels: Vec<u32> = if label.is_some() || self.is_infiniband {
            vec![label.unwrap_or(0)]
        } else {
            (0..queue_pairs).map(|_| fresh()).collect()
        };
        let uplinks = self.shape.spines * self.shape.cables;
        let paths: Vec<Vec<Hop>> = match self.is_adaptive {
            true => {
                let higher = self.shape.cables.max(self.shape.cores * self.shape.core_cables);
                let key = |way: usize, switch: usize| way % uplinks + way / uplinks * self.switches[switch].tier.min(1);
                (0..uplinks * higher).map(|way| self.path_by(from, to, |switch| key(way, switch))).collect()
            }
            false => labels.iter().map(|label| self.path(from, to, *label)).collect(),
        };
        let back = labels.iter().flat_map(|label| self.path(to, from, *label));
        let is_dead = paths.iter().flatten().copied().chain(back).any(|hop| self.is_dead(hop));
        (paths, is_dead)
    }

    /// Raises the rates of all queue pairs together, and stops each when a link on its way or its NIC is full.
    pub fn carry(&self, demands: &[Demand], random: &mut Random) -> Vec<Delivery> {
        let mut deliveries = vec![Delivery { share: 0.0, is_lossy: false }; demands.len()];
        let mut rising: Vec<(usize, Vec<usize>)> = Vec::new();
        let mut room: Vec<f64> = (0..2 * self.links.len()).map(|hop| self.capacity(hop)).collect();
        for (flow, demand) in demands.iter().enumerate() {
            let (paths, is_dead) = self.paths(demand, random);
            deliveries[flow].is_lossy =
                paths.iter().flatten().any(|hop| matches!(self.links[hop / 2].defect, Some(LinkDefect::Lossy(_))));
            rising.extend(paths.into_iter().filter(|_| !is_dead).map(|path| (flow, [path, vec![room.len()]].concat())));
            room.push(1.0);
        }
        let mut users = vec![0.0; room.len()];
        rising.iter().flat_map(|(_, path)| path).for_each(|hop| users[*hop] += 1.0);
        let mut rate = 0.0;
        while !rising.is_empty() {
            // Steps under a thousandth are taken as one.
            let step = rising
                .iter()
                .flat_map(|(_, path)| path)
                .map(|hop| room[*hop] / users[*hop])
                .fold(1.0, f64::min)
                .max(1e-3);
            rate += step;
            rising.iter().flat_map(|(_, path)| path).for_each(|hop| room[*hop] -= step);
            for (flow, path) in rising.extract_if(.., |(_, path)| path.iter().any(|hop| room[*hop] < 1e-9)) {
                deliveries[flow].share += rate;
                path.iter().for_each(|hop| users[*hop] -= 1.0);
            }
        }
        deliveries
    }
}
