//! Small clusters drawn at random, as plain descriptions that can be made simpler step by step.

use plan::Op;

use super::fat_tree::{FatTree, Hashing, LinkDefect, Shape, Spines};
use super::{Defect, Place, Random, Simulation};

/// How the switches choose paths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    Hashed(Hashing),
    AdaptiveEthernet,
    ByDestination,
    AdaptiveInfiniBand,
}

/// What tells of the switches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sources {
    All,
    NoLldp,
    OneAddress,
    SilentSpines,
    None,
}

#[derive(Clone, Debug)]
pub struct Design {
    /// Of the noise, and of the hosts' places in the racks.
    pub seed: u64,
    pub hosts: usize,
    pub rails: usize,
    pub shape: Shape,
    pub link_rates: [f64; 2],
    pub older_rail: Option<usize>,
    pub empty_leaves: usize,
    pub has_storage: bool,
    pub routing: Routing,
    pub sources: Sources,
    pub one_queue_pair: f64,
    pub reads: bool,
    /// `--oversubscription` says how the fabric was built.
    pub is_ordered: bool,
    pub noise: f64,
    pub lost_cpus: f64,
    /// Links that other tenants use, each with the number of their queue pairs.
    pub foreign: Vec<(usize, usize)>,
    pub queue_us: f64,
    /// By place in the racks.
    pub nics: Vec<(Place, Defect)>,
    pub links: Vec<(usize, LinkDefect)>,
}

impl Random {
    pub fn below(&mut self, count: usize) -> usize {
        self.between(0.0, count as f64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// What a part has left of its rate. One in five is near the limit.
    fn share(&mut self) -> f64 {
        let (low, high) = if self.one_in(5) { (0.8, 0.99) } else { (0.1, 0.8) };
        (self.between(low, high) * 100.0).round() / 100.0
    }

    fn defect(&mut self) -> Defect {
        use Defect::*;
        let (share, late) = (self.share(), self.between(2.6, 40.0).round());
        let slow =
            [Cable(share), Cable(share), Sending(share), Slot(share), GpuPath(share), Lossy(share), Crowded(share)];
        self.pick(
            &[&slow[..], &[Cable(0.0), SymbolErrors, Late(late), Corrupts, NoGpuMemory, Down, HalfRate, Missing]]
                .concat(),
        )
    }

    fn link_defect(&mut self) -> LinkDefect {
        use LinkDefect::*;
        let (share, late) = (self.share(), self.between(50.0, 300.0).round());
        self.pick(&[
            Slow(share),
            Slow(share),
            SlowUpwards(share),
            Dead,
            Lossy(share),
            HalfRate,
            Unplugged,
            Crowded(share),
            Late(late),
        ])
    }
}

impl Design {
    pub fn draw(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let (tiers, rails, per_leaf) =
            (random.pick(&[1, 2, 2, 2, 2, 3]), random.pick(&[1, 1, 2, 2, 4]), random.pick(&[2, 4, 4, 4, 6, 8]));
        let groups = if tiers == 1 { 1 } else { tiers + random.below(3) };
        let hosts = (groups * per_leaf - random.pick(&[0, 0, 0, 1, 2])).max(2).max((groups - 1) * per_leaf + 1);
        let rails = rails.min(48 / hosts).max(1);
        let spines = if tiers == 1 { 0 } else { random.pick(&[1, 2, 2, 2, 4]) };
        let link_rates: [f64; 2] = [(); 2].map(|()| random.pick(&[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 0.5]));
        let thinning = random.pick(&[1.0, 1.0, 1.0, 2.0]) * link_rates[0].max(1.0);
        let cables = ((per_leaf as f64 / thinning) as usize).div_ceil(spines.max(1)).max(1);
        let (leaves_of_a_pod, cores) = if tiers == 3 { (2 * rails, random.pick(&[1, 2])) } else { (64, 0) };
        let core_cables = (leaves_of_a_pod * cables / cores.max(1) / random.pick(&[1, 1, 2])).clamp(1, 4);
        let hashed = [Hashing::Labels, Hashing::Labels, Hashing::Labels, Hashing::ToldPorts, Hashing::QueuePairs]
            .map(Routing::Hashed);
        let others =
            [Routing::ByDestination, Routing::ByDestination, Routing::AdaptiveEthernet, Routing::AdaptiveInfiniBand];
        let partial = [Sources::NoLldp, Sources::OneAddress, Sources::SilentSpines, Sources::None];
        let mut design = Self {
            seed,
            hosts,
            rails,
            shape: Shape { per_leaf, spines, cables, leaves_of_a_pod, cores, core_cables },
            link_rates,
            routing: random.pick(&[&hashed[..], &others].concat()),
            older_rail: (rails > 1 && random.one_in(6)).then_some(rails - 1),
            empty_leaves: usize::from(tiers > 1 && random.one_in(6)),
            has_storage: random.one_in(4),
            sources: if random.one_in(3) { random.pick(&partial) } else { Sources::All },
            one_queue_pair: random.pick(&[1.0, 1.0, 1.0, 1.0, 1.0, 0.6]),
            reads: random.one_in(8),
            is_ordered: random.one_in(2),
            noise: random.pick(&[0.002, 0.01, 0.02, 0.03]),
            lost_cpus: random.pick(&[0.0, 0.0, 0.0, 0.03, 0.15]),
            foreign: Vec::new(),
            queue_us: random.pick(&[0.0, 50.0]),
            nics: Vec::new(),
            links: Vec::new(),
        };
        design.older_rail.take_if(|_| matches!(design.routing, Routing::ByDestination | Routing::AdaptiveInfiniBand));
        // Only the user can say that links are meant to be slower than NICs where there is no source, or where every flow
        // between leaves has the same host at one end.
        design.is_ordered |= (design.sources == Sources::None || hosts == per_leaf + 1) && link_rates.contains(&0.5);
        design.spoil(random);
        design
    }

    fn spoil(&mut self, random: &mut Random) {
        let tree = self.tree();
        let links = tree.links.len();
        let any_nic = |random: &mut Random| (random.below(self.hosts), random.below(self.rails));
        for _ in 0..random.pick(&[0, 0, 0, 1, 1, 2, 4]) {
            self.nics.push((any_nic(random), random.defect()));
        }
        for _ in 0..random.pick(&[0, 0, 0, 1, 1, 2, 4]).min(links) {
            self.links.push((random.below(links), random.link_defect()));
        }
        match random.below(14) {
            0 if links > 0 => {
                let (switch, defect) = (tree.links[random.below(links)].ends[random.below(2)].0, random.link_defect());
                let its = (0..links).filter(|link| tree.links[*link].ends.iter().any(|end| end.0 == switch));
                self.links.extend(its.map(|link| (link, defect)));
            }
            1 => {
                let (rail, defect) = (random.below(self.rails), random.defect());
                self.nics.extend((0..self.hosts * 2 / 3).map(|host| ((host, rail), defect)));
            }
            2 | 3 if links > 0 => {
                self.foreign =
                    (0..1 + random.below(6)).map(|_| (random.below(links), random.pick(&[2, 4, 8]))).collect();
            }
            4 => self.nics.push((any_nic(random), Defect::BusyCpu(random.share().min(0.97)))),
            5 => self.nics.push((any_nic(random), Defect::Job(random.share()))),
            _ => {}
        }
        // The first cable of each switch keeps the leaves joined.
        let is_first = |link: usize| {
            let first = tree.links.iter().position(|other| other.ends[0].0 == tree.links[link].ends[0].0);
            first == Some(link)
        };
        self.links.retain(|(link, defect)| *defect != LinkDefect::Unplugged || !is_first(*link));
        self.links.sort_by_key(|(link, _)| *link);
        self.links.dedup_by_key(|(link, _)| *link);
        self.nics.sort_by_key(|(nic, _)| *nic);
        self.nics.dedup_by_key(|(nic, _)| *nic);
    }

    pub fn tree(&self) -> FatTree {
        let mut tree = FatTree::with_empty_leaves(self.hosts, self.rails, self.shape, self.empty_leaves);
        tree.is_infiniband = matches!(self.routing, Routing::ByDestination | Routing::AdaptiveInfiniBand);
        tree.is_adaptive = matches!(self.routing, Routing::AdaptiveEthernet | Routing::AdaptiveInfiniBand);
        tree.hashing = if let Routing::Hashed(hashing) = self.routing { hashing } else { Hashing::Labels };
        (tree.link_rates, tree.queue_us, tree.has_lldp) =
            (self.link_rates, self.queue_us, self.sources != Sources::NoLldp);
        tree.spines = match self.sources {
            Sources::OneAddress => Spines::AnswerFromOneAddress,
            Sources::SilentSpines => Spines::AreSilent,
            _ => Spines::AnswerByPort,
        };
        let beside_storage = |switch: &usize| self.has_storage && tree.switches[*switch].tier == self.seed as usize % 2;
        tree.storage = (0..tree.switches.len()).filter(beside_storage).take(2).collect();
        self.links.iter().for_each(|(link, defect)| tree.links[*link].defect = Some(*defect));
        self.foreign.iter().for_each(|(link, queue_pairs)| tree.links[*link].foreign = *queue_pairs);
        tree
    }

    /// The most that any tier takes in from below, over what it can send up, or that a NIC is faster than a link.
    pub fn oversubscription(&self) -> f64 {
        let Shape { per_leaf, spines, cables, leaves_of_a_pod, cores, core_cables } = self.shape;
        let [lower, upper] = self.link_rates;
        let leaves = (spines > 0).then(|| (per_leaf as f64 / (spines * cables) as f64).max(1.0) / lower);
        let spines = (cores > 0)
            .then(|| (lower * (leaves_of_a_pod * cables) as f64 / (cores * core_cables) as f64).max(1.0) / upper);
        leaves.into_iter().chain(spines).fold(1.0, f64::max)
    }

    /// With another `order`, the hosts have other names and the figures other noise.
    pub fn build(&self, order: u64) -> Simulation {
        let (mut cluster, mut tree) = (Simulation::new(self.hosts, self.rails, self.seed ^ order << 32), self.tree());
        tree.shuffle(&mut cluster.random);
        for &((slot, rail), defect) in &self.nics {
            cluster.plant((tree.slots.iter().position(|own| *own == slot).unwrap(), rail), defect);
        }
        (cluster.noise, cluster.lost_cpus) = (self.noise, self.lost_cpus);
        (cluster.one_queue_pair, cluster.older_rail) = (self.one_queue_pair, self.older_rail);
        cluster.settings.traffic.op = self.reads.then_some(Op::Read);
        cluster.limits.oversubscription = self.is_ordered.then(|| self.oversubscription());
        (cluster.discovery.is_off, cluster.tree) = (self.sources == Sources::None, Some(tree));
        cluster
    }

    /// With every part repaired, and the cluster to itself.
    pub fn repaired(&self) -> Self {
        Self { nics: Vec::new(), links: Vec::new(), foreign: Vec::new(), lost_cpus: 0.0, ..self.clone() }
    }

    /// Each differs from it in one thing, which it lacks.
    pub fn simpler(&self) -> Vec<Self> {
        let changes: [fn(&mut Self); 12] = [
            |it| it.noise = 0.002,
            |it| it.lost_cpus = 0.0,
            |it| it.foreign.clear(),
            |it| it.nics.clear(),
            |it| it.links.clear(),
            |it| it.has_storage = false,
            |it| it.older_rail = None,
            |it| it.one_queue_pair = 1.0,
            |it| it.reads = false,
            |it| it.link_rates = [1.0; 2],
            |it| it.sources = Sources::All,
            |it| it.is_ordered &= it.link_rates.contains(&0.5),
        ];
        let changed = |change: &dyn Fn(&mut Self)| {
            let mut other = self.clone();
            change(&mut other);
            other
        };
        let mut all = Vec::from_iter(changes.iter().map(|change| changed(change)));
        all.extend((0..self.nics.len()).map(|place| changed(&|it| _ = it.nics.remove(place))));
        all.extend((0..self.links.len()).map(|place| changed(&|it| _ = it.links.remove(place))));
        all.extend((0..self.foreign.len()).map(|place| changed(&|it| _ = it.foreign.remove(place))));
        all.retain(|other| format!("{other:?}") != format!("{self:?}"));
        all
    }
}
