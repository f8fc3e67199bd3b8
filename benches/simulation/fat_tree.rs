//! The switches of a simulated cluster: hashed or destination-based paths, and links that flows share max-min fairly.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};

use super::{Place, Random};

/// For each link and its switch, one way.
const HOP_MICROSECONDS: f64 = 0.4;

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
    /// The routes go round it.
    Unplugged,
    /// Only while several NICs send through it.
    Crowded(f64),
    /// By this many microseconds.
    Late(f64),
}

/// What switches that hash choose a queue pair's path by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hashing {
    /// The UDP port that follows from its flow label.
    Labels,
    /// A UDP port that the NIC chooses, and tells.
    ToldPorts,
    /// Something that nobody can choose or learn.
    QueuePairs,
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
    /// How many queue pairs of other tenants cross it each way, as fast as they can. Each of their NICs has four.
    pub foreign: usize,
}

/// Twice a link's index, and one more for the way down.
pub type Hop = usize;
/// A path, with the number of a flow's queue pairs that take it.
type TakenPath = (Vec<Hop>, f64);

pub struct FatTree {
    pub shape: Shape,
    pub rails: usize,
    pub is_infiniband: bool,
    /// Flows use all uplinks at once, whatever traces and tables say.
    pub is_adaptive: bool,
    pub hashing: Hashing,
    /// By the tier of its lower switch, a healthy link's rate as a share of a NIC's.
    pub link_rates: [f64; 2],
    /// How many microseconds a packet waits at a link that other tenants fill.
    pub queue_us: f64,
    pub spines: Spines,
    pub has_lldp: bool,
    /// InfiniBand has a switch of storage hosts, which is cabled to each of these switches.
    pub storage: Vec<usize>,
    pub has_unplugged: OnceCell<bool>,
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
    /// What each queue pair's way there and way back are hashed by.
    pub keys: Vec<[u32; 2]>,
    /// What its two ends allow, and what one queue pair can do, as shares of a NIC's rate.
    pub most: f64,
    pub most_of_one: f64,
}

#[derive(Clone, Copy)]
pub struct Delivery {
    /// Of a NIC's rate.
    pub share: f64,
    pub is_lossy: bool,
    /// What switches add to the round trip of a lone request on the first of its paths.
    pub delay_us: f64,
}

impl Shape {
    /// With 32 NICs and 32 uplinks on each leaf.
    pub const THREE_TIERS: Self =
        Self { per_leaf: 32, spines: 32, cables: 1, leaves_of_a_pod: 32, cores: 4, core_cables: 8 };
}

impl FatTree {
    pub fn new(hosts: usize, rails: usize, shape: Shape) -> Self {
        Self::with_empty_leaves(hosts, rails, shape, 0)
    }

    pub fn with_empty_leaves(hosts: usize, rails: usize, shape: Shape, empty: usize) -> Self {
        let mut tree = Self {
            shape,
            rails,
            is_infiniband: false,
            is_adaptive: false,
            hashing: Hashing::Labels,
            link_rates: [1.0; 2],
            queue_us: 0.0,
            storage: Vec::new(),
            has_unplugged: OnceCell::new(),
            spines: Spines::AnswerByPort,
            has_lldp: true,
            switches: Vec::new(),
            links: Vec::new(),
            slots: (0..hosts).collect(),
            swapped: None,
        };
        let leaves = hosts.div_ceil(shape.per_leaf) * rails + empty;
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
        self.links.push(Link { ends, defect: None, foreign: 0 });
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

    /// The hops from `switch` on the shortest ways to `leaf`.
    fn exits(&self, switch: usize, leaf: usize) -> Vec<Hop> {
        let Switch { tier, up, down, .. } = &self.switches[switch];
        let down = down.get(&if *tier == 2 { self.switches[leaf].pod } else { leaf });
        let hops = down.unwrap_or(up).iter().map(|link| 2 * link + usize::from(down.is_some()));
        let is_unplugged = |link: &Link| link.defect == Some(LinkDefect::Unplugged);
        let has_unplugged = *self.has_unplugged.get_or_init(|| self.links.iter().any(is_unplugged));
        let leads_on = |hop: &Hop| self.end(*hop).0 == leaf || !self.exits(self.end(*hop).0, leaf).is_empty();
        hops.filter(|hop| !has_unplugged || !is_unplugged(&self.links[hop / 2]) && leads_on(hop)).collect()
    }

    /// The one that it chooses with `key`.
    pub fn exit(&self, switch: usize, leaf: usize, key: usize) -> Option<Hop> {
        let exits = self.exits(switch, leaf);
        exits.get(key % exits.len().max(1)).copied()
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
            hops.push(self.exit(switch, leaf, key(switch)).expect("the leaves are joined"));
            switch = self.end(hops[hops.len() - 1]).0;
        }
        hops
    }

    pub fn are_joined(&self, from: Place, to: Place) -> bool {
        let [from, to] = [from, to].map(|nic| self.socket(nic).0);
        from == to || !self.exits(from, to).is_empty()
    }

    fn all_paths(&self, switch: usize, leaf: usize) -> Vec<Vec<Hop>> {
        let onwards =
            |hop: Hop| self.all_paths(self.end(hop).0, leaf).into_iter().map(move |rest| [vec![hop], rest].concat());
        if switch == leaf { vec![Vec::new()] } else { self.exits(switch, leaf).into_iter().flat_map(onwards).collect() }
    }

    /// The hops that some flow between these two can take.
    pub fn paths_between(&self, from: Place, to: Place) -> Vec<Vec<Hop>> {
        match self.is_infiniband && !self.is_adaptive {
            true => vec![self.path(from, to, 0)],
            false => self.all_paths(self.socket(from).0, self.socket(to).0),
        }
    }

    pub fn path(&self, from: Place, to: Place, key: u32) -> Vec<Hop> {
        let hash = |switch: usize| {
            let fields = [from.0, from.1, to.0, to.1, key as usize, switch];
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

    pub fn tier_of(&self, link: usize) -> usize {
        self.switches[self.links[link].ends[0].0].tier
    }

    fn capacity(&self, hop: Hop) -> f64 {
        self.link_rates[self.tier_of(hop / 2)]
            * match self.links[hop / 2].defect {
                Some(LinkDefect::Slow(share) | LinkDefect::Lossy(share)) => share,
                Some(LinkDefect::SlowUpwards(share)) if hop.is_multiple_of(2) => share,
                Some(LinkDefect::HalfRate) => 0.5,
                Some(LinkDefect::Dead) => 0.0,
                _ => 1.0,
            }
    }

    /// The paths of a flow, and the ways back.
    fn paths(&self, Demand { from, to, keys, .. }: &Demand) -> (Vec<TakenPath>, Vec<Vec<Hop>>) {
        let back = keys.iter().map(|[_, back]| self.path(*to, *from, *back)).collect();
        if self.is_adaptive {
            let all = self.all_paths(self.socket(*from).0, self.socket(*to).0);
            let weight = keys.len() as f64 / all.len() as f64;
            return (all.into_iter().map(|path| (path, weight)).collect(), back);
        }
        let alike = keys.chunk_by(|a, b| a == b);
        (alike.map(|keys| (self.path(*from, *to, keys[0][0]), keys.len() as f64)).collect(), back)
    }

    fn delay_us(&self, hop: Hop) -> f64 {
        let link = &self.links[hop / 2];
        // Adaptive routing takes a lone packet round a queue.
        let is_filled = link.foreign > 0 && link.foreign.div_ceil(4) as f64 >= self.capacity(hop) && !self.is_adaptive;
        let late = if let Some(LinkDefect::Late(microseconds)) = link.defect { microseconds } else { 0.0 };
        HOP_MICROSECONDS + late + if is_filled { self.queue_us } else { 0.0 }
    }

    /// Raises the rates of all queue pairs together, and stops each when a link on its way or its NIC is full.
    pub fn carry(&self, demands: &[Demand]) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        let mut rising: Vec<(Option<usize>, Vec<usize>, f64)> = Vec::new();
        let mut room: Vec<f64> = (0..2 * self.links.len()).map(|hop| self.capacity(hop)).collect();
        let (mut crowds, mut receivers) = (HashMap::<Hop, BTreeSet<Place>>::new(), HashMap::new());
        let add = |room: &mut Vec<f64>, share: f64| (room.len(), room.push(share)).0;
        for (flow, demand) in demands.iter().enumerate() {
            let (paths, back) =
                if self.are_joined(demand.from, demand.to) { self.paths(demand) } else { Default::default() };
            let hops = || paths.iter().flat_map(|(path, _)| path.iter().copied());
            let first = paths.first().map(|(path, _)| path).into_iter().chain(back.first()).flatten();
            deliveries.push(Delivery {
                share: 0.0,
                is_lossy: hops().any(|hop| matches!(self.links[hop / 2].defect, Some(LinkDefect::Lossy(_)))),
                delay_us: first.map(|hop| self.delay_us(*hop)).sum(),
            });
            if hops().chain(back.concat()).any(|hop| self.is_dead(hop)) || demand.from == demand.to {
                deliveries[flow].share = f64::from(demand.from == demand.to);
                continue;
            }
            for hop in hops().filter(|hop| matches!(self.links[hop / 2].defect, Some(LinkDefect::Crowded(_)))) {
                crowds.entry(hop).or_default().insert(demand.from);
            }
            let sender = add(&mut room, demand.most.min(demand.most_of_one * demand.keys.len() as f64));
            let receiver = *receivers.entry(demand.to).or_insert_with(|| add(&mut room, 1.0));
            for (mut path, weight) in paths {
                path.extend([sender, receiver]);
                rising.push((Some(flow), path, weight));
            }
        }
        for hop in 0..2 * self.links.len() {
            let Link { defect, foreign, .. } = self.links[hop / 2];
            if foreign > 0 {
                rising.push((None, vec![hop, add(&mut room, foreign.div_ceil(4) as f64)], foreign as f64));
            }
            if let Some(LinkDefect::Crowded(share)) = defect
                && crowds.get(&hop).is_some_and(|senders| senders.len() + foreign > 1)
            {
                room[hop] *= share;
            }
        }
        let mut users = vec![0.0; room.len()];
        rising.iter().for_each(|(_, path, weight)| path.iter().for_each(|hop| users[*hop] += weight));
        let mut rate = 0.0;
        while !rising.is_empty() {
            // Steps under a thousandth of the rate so far are taken as one.
            let steps = rising.iter().flat_map(|(_, path, _)| path).map(|hop| room[*hop] / users[*hop]);
            let step = steps.fold(f64::INFINITY, f64::min).max(rate * 1e-3);
            rate += step;
            rising.iter().for_each(|(_, path, weight)| path.iter().for_each(|hop| room[*hop] -= step * weight));
            for (flow, path, weight) in rising.extract_if(.., |(_, path, _)| path.iter().any(|hop| room[*hop] < 1e-9)) {
                flow.into_iter().for_each(|flow| deliveries[flow].share += rate * weight);
                path.iter().for_each(|hop| users[*hop] -= weight);
            }
        }
        deliveries
    }
}
