//! A cluster whose faults are known, as a testbed for the real schedule and judge. No process runs and no time passes.
#![allow(dead_code, reason = "the benchmark and the tests each use their own part")]

mod answers;
pub mod fat_tree;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use rdma_gpu_bench::cluster::campaign::{self, Testbed};
use rdma_gpu_bench::cluster::discovery::Discovery;
use rdma_gpu_bench::cluster::drift::SavedBaseline;
use rdma_gpu_bench::cluster::evidence::{
    Class, Code, Counter, Evidence, Kind, LinkLayer, Measurement, NicId, Port, PortState, Reading, Side, Stage, Survey,
    SurveyedPort, Times,
};
use rdma_gpu_bench::cluster::fleet::Fleet;
use rdma_gpu_bench::cluster::forecast::SURVEY_SECONDS;
use rdma_gpu_bench::cluster::journal::Journal;
use rdma_gpu_bench::cluster::judge::judge;
use rdma_gpu_bench::cluster::limits::ClusterLimits;
use rdma_gpu_bench::cluster::question::{Answer, Question};
use rdma_gpu_bench::cluster::resume::{Allowed, ResumeState};
use rdma_gpu_bench::cluster::schedule::{Flow, Round};
use rdma_gpu_bench::cluster::settings::Settings;
use rdma_gpu_bench::cluster::verdict::Acceptance;
use rdma_gpu_bench::fabric::cabling::PlannedCable;
use rdma_gpu_bench::plan::Test;
use rdma_gpu_bench::time::Timestamp;

use fat_tree::{Delivery, Demand, FatTree};

/// The payload of a 400 Gb/s RoCE port.
const HEALTHY_GBPS: f64 = 392.0;
const HEALTHY_MICROSECONDS: f64 = 5.0;

/// A number is the share of the healthy rate that is left, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    Cable(f64),
    /// One fibre.
    Sending(f64),
    Slot(f64),
    GpuPath(f64),
    /// Only while other NICs of the host are busy.
    Uplink(f64),
    /// Both ends count retransmits.
    Lossy(f64),
    /// Its own port counts them, and its partner's counts the damaged packets.
    SymbolErrors,
    /// Times the healthy latency.
    Late(f64),
    /// A soak's worst interval is nothing.
    Stalls,
    Corrupts,
    /// It is plugged into this rail, and rails are isolated.
    PluggedInto(usize),
    NoGpuMemory,
    Down,
    HalfRate,
    Missing,
}

/// A host and a rail.
pub type Place = (usize, usize);
/// The share of the rate that the fabric leaves between two NICs in a stage.
type Fabric = Box<dyn Fn(Place, Place, Stage) -> f64>;
/// Changes a reading after the fact. It is told the number of the round.
type Accident = Box<dyn Fn(Place, Place, Stage, usize, &mut Reading)>;

/// Changes what a host says of itself.
type SurveyChange = Box<dyn Fn(usize, &mut Survey)>;

pub struct Simulation {
    pub hosts: usize,
    pub rails: usize,
    pub settings: Settings,
    pub limits: ClusterLimits,
    /// The standard deviation of every figure, as a share of it.
    pub noise: f64,
    pub random: Random,
    pub fabric: Fabric,
    /// Without one, all NICs are as if on one switch that says nothing of itself.
    pub tree: Option<FatTree>,
    pub discovery: Discovery,
    pub cabling: Vec<PlannedCable>,
    pub baseline: Option<SavedBaseline>,
    pub accident: Accident,
    /// A host, and the round in which it dies.
    pub death: Option<(usize, usize)>,
    pub launcher_is_broken: bool,
    pub survey: SurveyChange,
    /// The hosts that have an agent, if not all do.
    started: Option<Vec<usize>>,
    /// As the product's own forecast counts them.
    pub scheduled_seconds: f64,
    /// The time that it has spent on being a cluster, which is not the product's.
    pub simulating: Duration,
    defects: Vec<Vec<Defect>>,
    rounds: usize,
}

pub fn host_name(host: usize) -> String {
    format!("gpu{:05}", host + 1)
}

/// The place of a host's NIC on a rail, by their names.
pub fn place(host: &str, rail: &str) -> Place {
    (host[3..].parse::<usize>().unwrap() - 1, rail["mlx5_".len()..].parse().unwrap())
}

impl Simulation {
    pub fn new(hosts: usize, rails: usize, seed: u64) -> Self {
        Self {
            hosts,
            rails,
            settings: Settings { memory: Kind::Rocm, ..Settings::default() },
            limits: ClusterLimits::default(),
            noise: 0.02,
            random: Random(seed),
            fabric: Box::new(|_, _, _| 1.0),
            tree: None,
            discovery: Discovery::default(),
            cabling: Vec::new(),
            baseline: None,
            simulating: Duration::ZERO,
            accident: Box::new(|_, _, _, _, _| {}),
            death: None,
            launcher_is_broken: false,
            survey: Box::new(|_, _| {}),
            started: None,
            scheduled_seconds: SURVEY_SECONDS,
            defects: vec![Vec::new(); hosts * rails],
            rounds: 0,
        }
    }

    pub fn plant(&mut self, (host, rail): Place, defect: Defect) {
        self.defects[host * self.rails + rail].push(defect);
    }

    pub fn defects(&self, (host, rail): Place) -> &[Defect] {
        &self.defects[host * self.rails + rail]
    }

    pub fn accept(&mut self) -> Acceptance {
        let names: Vec<String> = (0..self.hosts).map(host_name).collect();
        self.resume(
            Evidence {
                cabling: self.cabling.clone(),
                baseline: self.baseline.clone(),
                ..Evidence::new(self.settings.clone(), &names)
            },
            &HashSet::new(),
        )
    }

    pub fn retest(&mut self, earlier: &Acceptance, allowed: &Allowed) -> Acceptance {
        let ResumeState { evidence, hosts, passed } =
            ResumeState::after(earlier.evidence.clone(), earlier.limits, allowed);
        self.started = Some(hosts);
        self.resume(evidence, &passed)
    }

    fn is_started(&self, host: usize) -> bool {
        self.started.as_ref().is_none_or(|started| started.contains(&host))
    }

    pub fn resume(&mut self, evidence: Evidence, passed: &HashSet<NicId>) -> Acceptance {
        let (mut journal, limits) = (Journal::in_memory(evidence), self.limits);
        let discovery = std::mem::take(&mut self.discovery);
        campaign::run(self, &mut journal, &limits, &discovery, passed).unwrap();
        self.discovery = discovery;
        judge(journal.end(None), limits)
    }

    fn ports(&self, host: usize) -> Vec<SurveyedPort> {
        let has = |rail: usize, defect| self.defects((host, rail)).contains(&defect);
        // As the kernel does, it numbers the NICs that are there.
        let present = (0..self.rails).filter(|rail| !has(*rail, Defect::Missing)).zip(0..);
        let port = |(rail, number): (usize, usize)| SurveyedPort {
            nic: format!("mlx5_{number}"),
            pci: Some(format!("0000:{:02x}:00.0", 0x10 * rail + 0x0c)),
            place: Some(rail.to_string()),
            usable: true,
            link: Port {
                number: 1,
                state: Some(if has(rail, Defect::Down) { PortState::Down } else { PortState::Active }),
                link_layer: Some(LinkLayer::Ethernet),
                rate_gbps: Some(if has(rail, Defect::HalfRate) { 200.0 } else { 400.0 }),
                ..Port::default()
            },
            ..SurveyedPort::default()
        };
        let addressed = |(rail, number)| {
            let mut port = port((rail, number));
            self.tree.iter().for_each(|tree| tree.address_port((host, rail), &mut port));
            port
        };
        present.map(addressed).collect()
    }

    /// What one end leaves of the rate.
    fn share(&self, nic: Place, side: Side, flow: &Flow, stage: Stage) -> f64 {
        let on_wire = flow.from != flow.to;
        let share = |defect: &Defect| match *defect {
            Defect::Cable(share) | Defect::Lossy(share) if on_wire => share,
            Defect::Sending(share) if on_wire && side == Side::From => share,
            Defect::GpuPath(share) if flow.memory != Kind::Host => share,
            Defect::Uplink(share) if stage != Stage::Retest => share,
            Defect::Slot(share) => share,
            Defect::HalfRate => 0.5,
            _ => 1.0,
        };
        self.defects(nic).iter().map(share).fold(1.0, f64::min)
    }

    fn plug(&self, nic: Place) -> Option<usize> {
        self.defects(nic)
            .iter()
            .find_map(|defect| if let Defect::PluggedInto(rail) = defect { Some(*rail) } else { None })
    }

    fn measure(&mut self, from: Place, to: Place, flow: &Flow, round: &Round, delivery: Option<Delivery>) -> Reading {
        let mut defects = [self.defects(from), self.defects(to)].concat();
        defects.extend(delivery.filter(|it| it.is_lossy).map(|_| Defect::Lossy(1.0)));
        let mut share =
            self.share(from, Side::From, flow, round.stage).min(self.share(to, Side::To, flow, round.stage));
        let plugs = (self.plug(from), self.plug(to));
        if from != to {
            let is_apart = plugs != (None, None) && plugs.0.unwrap_or(from.1) != plugs.1.unwrap_or(to.1);
            share = if is_apart {
                0.0
            } else {
                share.min((self.fabric)(from, to, round.stage)).min(delivery.map_or(1.0, |it| it.share))
            };
        }
        if defects.contains(&Defect::NoGpuMemory) && flow.memory != Kind::Host {
            return Reading::failed(Code::Registration, "cannot register");
        } else if share == 0.0 || !self.reaches(from.0) || !self.reaches(to.0) {
            return Reading::failed(Code::Completion, "retries exceeded");
        } else if defects.contains(&Defect::Corrupts) {
            return Reading { verified: Some(false), ..Reading::failed(Code::Mismatch, "a byte differs") };
        }
        let late =
            defects.iter().filter_map(|defect| if let Defect::Late(times) = defect { Some(*times) } else { None });
        let microseconds = HEALTHY_MICROSECONDS * if from == to { 0.4 } else { late.fold(1.0, f64::max) };
        let mut figure = |test, healthy: f64| {
            round.tests.contains(&test).then(|| healthy * (1.0 + self.noise * self.random.normal()))
        };
        let (gbps, latency_us) = (figure(Test::Bw, HEALTHY_GBPS * share), figure(Test::Lat, microseconds));
        let stalls = round.stage == Stage::Soak && defects.contains(&Defect::Stalls);
        let worst_interval_gbps = gbps.map(|gbps| if stalls { 0.0 } else { gbps });
        Reading {
            gbps,
            worst_interval_gbps,
            latency_us,
            verified: Some(true),
            counters: counters(&defects, from != to),
            ..Reading::default()
        }
    }
}

fn counters(defects: &[Defect], on_wire: bool) -> Vec<Counter> {
    let rise = |defect: &Defect| match defect {
        Defect::Lossy(_) if on_wire => Some(("packet_seq_err", Class::Retransmit)),
        Defect::SymbolErrors if on_wire => Some(("port_rcv_errors", Class::Link)),
        _ => None,
    };
    let at_both =
        |(name, class): (&str, Class)| Side::BOTH.map(|at| Counter { at, name: name.into(), class, by: 57, of: None });
    defects.iter().filter_map(rise).flat_map(at_both).collect()
}

/// Senders that would bring more than a receiver's port carries get less.
fn share_receivers(flows: &[Flow], readings: &mut [Reading]) {
    let mut offered: HashMap<usize, f64> = HashMap::new();
    for (flow, reading) in flows.iter().zip(&*readings) {
        *offered.entry(flow.to).or_default() += reading.gbps.unwrap_or(0.0);
    }
    for (flow, reading) in flows.iter().zip(readings) {
        reading.gbps.iter_mut().for_each(|gbps| *gbps *= (HEALTHY_GBPS / offered[&flow.to]).min(1.0));
    }
}

impl Testbed for Simulation {
    fn survey(&mut self, journal: &mut Journal) -> Result<()> {
        for host in (0..self.hosts).filter(|host| self.is_started(*host)) {
            if self.launcher_is_broken {
                journal.update_host(host, |record| record.lost = Some("its agent did not start".into()));
                continue;
            }
            let mut survey = Survey { ports: self.ports(host), ..Survey::default() };
            (self.survey)(host, &mut survey);
            journal.update_host(host, |record| {
                (record.survey, record.emulated) = (Some(survey), Some("simulated".into()))
            });
        }
        Ok(())
    }

    fn reaches(&self, host: usize) -> bool {
        self.is_started(host)
            && !self.launcher_is_broken
            && self.death.is_none_or(|(dead, round)| host != dead || self.rounds < round)
    }

    fn ask(&mut self, _: &str, questions: Vec<(usize, Question)>, _: &mut Journal) -> Result<Vec<(usize, Answer)>> {
        let Some(tree) = &self.tree else { return Ok(Vec::new()) };
        let (began, now) = (Instant::now(), self.scheduled_seconds);
        let answer = |(host, question): (usize, Question)| {
            let (answer, seconds) = tree.answer(host, &question, now);
            self.scheduled_seconds = self.scheduled_seconds.max(now + seconds);
            (host, answer)
        };
        let answers = questions.into_iter().map(answer).collect();
        self.simulating += began.elapsed();
        Ok(answers)
    }

    fn run(&mut self, fleet: &Fleet, round: &Round, _: &str, journal: &mut Journal) -> Result<()> {
        self.rounds += 1;
        let [started, ended] = [0.0, round.seconds]
            .map(|seconds| Timestamp::from_unix(Duration::from_secs_f64(self.scheduled_seconds + seconds)));
        self.scheduled_seconds += round.expected_seconds();
        let ends = |flow: &Flow| [flow.from, flow.to].map(|nic| (fleet.nics[nic].host, fleet.nics[nic].rail));
        let queue_pairs = if round.stage == Stage::Load { 16 } else { 4 };
        let demand = |flow: &Flow| Demand { from: ends(flow)[0], to: ends(flow)[1], label: flow.label, queue_pairs };
        let began = Instant::now();
        let noise = Random(self.random.0);
        let deliveries = self
            .tree
            .as_ref()
            .map(|tree| tree.carry(&round.flows.iter().map(demand).collect::<Vec<_>>(), &mut self.random));
        self.simulating += began.elapsed();
        let measure = |(index, flow): (usize, &Flow)| {
            let [from, to] = ends(flow);
            self.measure(from, to, flow, round, deliveries.as_ref().map(|all| all[index]))
        };
        let mut readings: Vec<Reading> = round.flows.iter().enumerate().map(measure).collect();
        if matches!(round.stage, Stage::Incast | Stage::IncastAlone) {
            share_receivers(&round.flows, &mut readings);
            // What a seed gives after a run does not depend on whether that had incasts.
            self.random = noise;
        }
        for ((index, flow), mut reading) in round.flows.iter().enumerate().zip(readings) {
            let [from, to] = ends(flow);
            (self.accident)(from, to, round.stage, self.rounds, &mut reading);
            let times = reading.error.is_none().then_some(Times { barrier: started, started, ended });
            journal.record(Measurement::new(fleet, round, index, times, reading));
        }
        if let Some((host, _)) = self.death.filter(|(_, round)| *round == self.rounds) {
            journal.update_host(host, |record| record.lost = Some("it died".into()));
        }
        Ok(())
    }
}

/// SplitMix64, so that a seed gives the same cluster everywhere.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)]
            .iter()
            .fold(self.0, |bits, (shift, factor)| (bits ^ (bits >> shift)).wrapping_mul(*factor))
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    fn normal(&mut self) -> f64 {
        (-2.0 * self.between(1.0, 0.0).ln()).sqrt() * self.between(0.0, std::f64::consts::TAU).cos()
    }
}
