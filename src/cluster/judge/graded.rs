//! The evidence with each measurement graded, and the ways in which rules look it up.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::baseline::Baseline;
use super::company;
use super::expected::{self, Expected};
use super::fault::{Faults, Sighting};
use super::measurement::{Flaw, GradedMeasurement, Outcome, Symptom, outcome_of_error};
use super::placed::Placed;
use super::thin_links::ThinLinks;
use super::thresholds::{
    CLEARLY_BETTER, CORRECTED_ERRORS_A_SECOND, FEWEST_FOR_A_SHARE, LONG_PATHS_SHARE, LONGEST_DETOUR_US,
    LONGEST_EFA_DETOUR_US, reaches_share,
};
use crate::cluster::evidence::{Class, Counter, Evidence, Kind, LinkLayer, Measurement, Reading, Side, Stage};
use crate::cluster::fleet::{Fleet, Rail};
use crate::cluster::limits::ClusterLimits;
use crate::cluster::schedule::{self, Flow};
use crate::cluster::verdict::{Grade, Paths};
use crate::cluster::wiring::Wiring;
use crate::machine::counters::{CORRECTED_PCIE_ERRORS, counts_damaged_packets, counts_flaps};
use crate::machine::pairing::Distance;
use crate::statistics::{distinct, median};

/// Measurements that can be gone through more than once.
pub trait Measurements<'g, 'a: 'g>: Iterator<Item = &'g GradedMeasurement<'a>> + Clone {}
impl<'g, 'a: 'g, I: Iterator<Item = &'g GradedMeasurement<'a>> + Clone> Measurements<'g, 'a> for I {}

/// What makes loopbacks alike across rails: the card, its rate's bits, how far its GPU is, if it goes through one, and in
/// a check the bits of its narrowest link's rate. One node cannot tell a narrow slot from the one that the card is meant for.
type LoopbackKind<'a> = (Option<&'a String>, Option<u64>, Option<Distance>, Option<u64>);

pub struct Graded<'a> {
    pub fleet: &'a Fleet,
    pub evidence: &'a Evidence,
    pub limits: &'a ClusterLimits,
    pub wiring: Wiring<'a>,
    /// Those by which NICs are judged.
    pub measurements: Vec<GradedMeasurement<'a>>,
    /// Those by which links between switches are judged.
    pub on_links: Vec<GradedMeasurement<'a>>,
    pub placed: Placed,
    pub thin_links: ThinLinks,
    /// By NIC, the measurements that it took part in.
    by_nic: Vec<Vec<u32>>,
    /// By rail.
    pub expected: Vec<Expected>,
    /// By rail, between hosts.
    pub wire: Vec<Baseline>,
    /// By rail, on host memory and on the run's memory.
    loopback: Vec<[Baseline; 2]>,
    /// For a NIC that is alone on its rail, and for every GPU of a NIC but its first.
    like_loopbacks: BTreeMap<LoopbackKind<'a>, Baseline>,
    /// By NIC: it has sent well and received well, so it can vouch for a partner.
    pub is_reference: Vec<bool>,
}

impl<'a> Graded<'a> {
    /// Every measurement is void until it has been graded.
    pub fn new(fleet: &'a Fleet, evidence: &'a Evidence, limits: &'a ClusterLimits) -> Self {
        let wiring = Wiring::of(fleet, evidence);
        let of_fleet = |measurement: &'a Measurement, is_earlier: bool| {
            let path = measurement.path.as_deref().filter(|path| wiring.graph.holds(path));
            Some(GradedMeasurement {
                path,
                ..GradedMeasurement::new(measurement, measurement.flow(fleet)?, is_earlier)
            })
        };
        let all = evidence.all_measurements().enumerate();
        let mut measurements: Vec<_> =
            all.filter_map(|(index, it)| of_fleet(it, index < evidence.earlier_measurements.len())).collect();
        let on_links: Vec<_> = evidence.link_measurements.iter().filter_map(|it| of_fleet(it, false)).collect();
        let of_nics = on_links.iter().filter(|measured| tells_of_its_nics(measured));
        measurements
            .extend(of_nics.map(|measured| GradedMeasurement::new(measured.measurement, measured.flow(), false)));
        company::note(fleet, &mut measurements);
        let mut by_nic = vec![Vec::new(); fleet.nics.len()];
        for (graded, index) in measurements.iter().zip(0..) {
            for nic in graded.ends() {
                by_nic[nic].push(index);
            }
        }
        Self {
            fleet,
            evidence,
            limits,
            expected: expected::of_rails(fleet, evidence, &measurements),
            wiring,
            on_links,
            placed: Placed::default(),
            thin_links: ThinLinks::default(),
            measurements,
            by_nic,
            wire: Vec::new(),
            loopback: Vec::new(),
            like_loopbacks: BTreeMap::new(),
            is_reference: Vec::new(),
        }
    }

    pub(super) fn grade_loopbacks(&mut self, faults: &Faults) {
        let readings = |flow: &Flow| -> Vec<&Reading> {
            let scheduled =
                self.loopbacks_through(flow.from, flow.memory, flow.gpu).filter(|graded| !graded.is_retest());
            scheduled.filter(|_| faults.is_clear(flow.from)).map(GradedMeasurement::reading).collect()
        };
        let mut kinds: BTreeMap<LoopbackKind, (usize, Vec<Vec<&Reading>>)> = BTreeMap::new();
        for flow in self.nics().flat_map(|nic| schedule::loopbacks(self.fleet, nic, self.memory())) {
            kinds.entry(self.kind_of(&flow)).or_insert((self.rail_of(flow.from), Vec::new())).1.push(readings(&flow));
        }
        let of_kind = |(kind, (rail, readings)): (_, (usize, Vec<_>))| {
            (kind, Baseline::for_like_loopbacks(&readings, self.expected_gbps(rail), self.limits))
        };
        let like_loopbacks: BTreeMap<_, _> = kinds.into_iter().map(of_kind).collect();
        let of_rail = |rail: &Rail, memory| {
            let flows: Vec<Flow> = rail.nics.iter().map(|&nic| Flow::new(nic, nic, memory)).collect();
            match &flows[..] {
                [only] => like_loopbacks.get(&self.kind_of(only)).copied().unwrap_or_default(),
                _ => Baseline::for_loopback(&flows.iter().map(readings).collect::<Vec<_>>(), self.limits),
            }
        };
        self.loopback =
            self.fleet.rails.iter().map(|rail| [Kind::Host, self.memory()].map(|kind| of_rail(rail, kind))).collect();
        self.like_loopbacks = like_loopbacks;
        self.grade(GradedMeasurement::is_loopback);
    }

    fn kind_of(&self, loopback: &Flow) -> LoopbackKind<'a> {
        let nic = &self.fleet.nics[loopback.from];
        let distance = loopback.gpu_at(self.fleet, loopback.from).map_or(Distance::Unknown, |gpu| gpu.distance);
        let rate = self.fleet.rails[nic.rail].rate_gbps.map(f64::to_bits);
        (
            nic.port.as_ref().and_then(|port| port.model().0),
            rate,
            Some(distance).filter(|_| loopback.memory != Kind::Host),
            self.evidence.settings.is_a_check.then(|| self.narrowest_gbps(loopback).to_bits()),
        )
    }

    /// What the narrowest PCIe link on a loopback's way is made for.
    pub fn narrowest_gbps(&self, loopback: &Flow) -> f64 {
        let nic = &self.fleet.nics[loopback.from];
        let rate = self.fleet.rails[nic.rail].rate_gbps;
        nic.port.as_ref().map_or(f64::INFINITY, |port| port.narrowest_gbps(loopback.memory, loopback.gpu, rate))
    }

    pub fn expected_gbps(&self, rail: usize) -> Option<f64> {
        self.limits.expect_gbps.or(self.expected[rail].gbps())
    }

    pub(super) fn grade_wire(&mut self, faults: &Faults) {
        let readings = |&nic: &usize| -> Vec<&Reading> {
            let scheduled = self.along_rail(nic).filter(|graded| graded.measurement.stage == Stage::Pairs);
            let sound = scheduled
                .filter(|graded| graded.ends().all(|end| faults.is_clear(end)) && graded.reading().error.is_none());
            // What a NIC does under its own leaf is its own.
            let is_near = |graded: &&GradedMeasurement| !self.wiring.are_apart(graded.from, graded.to);
            let has_near = sound.clone().any(|graded| is_near(&graded));
            let telling = sound
                .filter(|graded| if has_near { is_near(graded) } else { self.thin_links.share(self, graded) == 1.0 });
            telling.map(GradedMeasurement::reading).collect()
        };
        let baseline = |(index, rail): (usize, &Rail)| {
            let readings: Vec<_> = rail.nics.iter().map(readings).collect();
            let baseline = Baseline::for_wire(&readings, self.expected_gbps(index), self.limits);
            let baseline = self
                .gbps_without_collisions(index, &baseline)
                .map_or(baseline, |gbps| baseline.of_retests(gbps, self.limits));
            if rail.link_layer == Some(LinkLayer::Efa) {
                return baseline.with_detour(LONGEST_EFA_DETOUR_US);
            }
            let far = baseline.median_us.and_then(|median| self.far_latency(rail, median));
            far.map_or(baseline, |far| baseline.for_long_paths(far, self.limits))
        };
        self.wire = self.fleet.rails.iter().enumerate().map(baseline).collect();
        self.thin_links = ThinLinks::of(self);
        self.grade(|graded| !graded.is_loopback());
    }

    /// What pairs reach alone, on a rail that misses its limit only while flows that may share links all run.
    fn gbps_without_collisions(&self, rail: usize, baseline: &Baseline) -> Option<f64> {
        let usual = baseline.median_gbps.filter(|gbps| !baseline.allows(*gbps))?;
        let is_better = |gbps: &f64| baseline.allows(*gbps) && *gbps > usual * CLEARLY_BETTER;
        let sent = || self.fleet.rails[rail].nics.iter().flat_map(|nic| self.direction(*nic, Side::From));
        let may_collide = sent()
            .filter(|it| it.measurement.stage == Stage::Pairs)
            .all(|it| it.measurement.round.is_some() && !self.wiring.share_no_link(it.from, it.to));
        // Loopbacks that are as slow while all of a host's run show that the hosts hold the flows back.
        let inside = self.loopback_baseline(rail, self.memory()).median_gbps;
        let has_one_nic = self.fleet.rails.len() == 1;
        let alone = sent().filter(|it| it.is_alone()).filter_map(|it| it.reading().gbps).filter(is_better);
        median(alone)
            .filter(|_| may_collide && (has_one_nic || inside.is_none_or(|gbps| gbps > usual * CLEARLY_BETTER)))
    }

    /// Grades the flows on links, finds the links that they point at, and voids the NICs' flaws that those account for.
    pub(super) fn place_flows(&mut self, faults: &Faults) {
        for index in 0..self.on_links.len() {
            let measured = &self.on_links[index];
            // A cut-through switch passes on what a link has damaged.
            let is_damaged = Side::BOTH
                .iter()
                .flat_map(|side| measured.rises(measured.end(*side), Class::Link))
                .any(|it| counts_damaged_packets(&it.name));
            self.on_links[index].outcome = match self.outcome(measured) {
                Outcome::Clean if is_damaged => Outcome::Flawed(Flaw::warn(Symptom::Lossy)),
                outcome => outcome,
            };
        }
        self.placed =
            Placed::of(self, faults, &[Stage::Pairs, Stage::CrossRail, Stage::Retest, Stage::Links, Stage::Alone]);
        for place in self.placed.excuses(self) {
            self.measurements[place].outcome = Outcome::Void;
        }
    }

    /// It ran with other flows, over links that nothing kept those off.
    pub fn may_have_collided(&self, measured: &GradedMeasurement) -> bool {
        let is_placed = measured.path().is_some() && self.placed.paths != Paths::Spread;
        !measured.had_the_fabric()
            && !is_placed
            && !measured.is_loopback()
            && !self.wiring.share_no_link(measured.from, measured.to)
    }

    /// Flows do collide on the rail: before any soak, some fell short that had none of the NICs in question at an end.
    pub fn has_collisions(&self, rail: usize, is_in_question: impl Fn(usize) -> bool) -> bool {
        let sent = self.fleet.rails[rail].nics.iter().flat_map(|nic| self.direction(*nic, Side::From));
        let mut others = sent.filter(|it| !it.is_of_soak() && !it.ends().any(&is_in_question));
        others.any(|it| {
            it.flaw().is_some_and(|flaw| flaw.grade == Grade::Fail)
                && it.ends().all(|nic| self.is_reference[nic])
                && self.may_have_collided(it)
        })
    }

    pub(super) fn choose_references(&mut self, faults: &Faults) {
        let is_proven = |nic| Side::BOTH.iter().all(|side| self.direction(nic, *side).any(GradedMeasurement::is_clean));
        self.is_reference = self.nics().map(|nic| faults.is_clear(nic) && is_proven(nic)).collect();
    }

    fn grade(&mut self, is_due: impl Fn(&GradedMeasurement<'a>) -> bool) {
        for index in 0..self.measurements.len() {
            if is_due(&self.measurements[index]) {
                self.measurements[index].outcome = self.outcome(&self.measurements[index]);
            }
        }
    }

    fn outcome(&self, graded: &GradedMeasurement) -> Outcome {
        match self.baseline(graded).grade(graded) {
            // A host that is dying makes its last measurements slow or dead. It does not damage their payload.
            Outcome::Flawed(flaw) if flaw.symptom != Symptom::Corrupt && graded.ends().any(|nic| self.is_lost(nic)) => {
                Outcome::Void
            }
            // The few bytes beside a job's traffic show only that the NIC works.
            Outcome::Flawed(Flaw { symptom: Symptom::Late, .. }) if self.fleet.nics[graded.from].is_in_use() => {
                Outcome::Clean
            }
            outcome => outcome,
        }
    }

    /// The latency of the rail's long paths, as across a fabric's tiers: those that are late by no more than a tier
    /// explains, if they are common even without the NICs that are late with everyone.
    fn far_latency(&self, rail: &Rail, median_us: f64) -> Option<f64> {
        let ceiling = median_us * self.limits.latency_factor;
        let scheduled = |nic, side| self.direction(nic, side).filter(|graded| !graded.is_retest());
        let latencies = |nic, side| scheduled(nic, side).filter_map(|graded| graded.reading().latency_us);
        let is_late =
            |nic: &usize| Side::BOTH.iter().any(|side| latencies(*nic, *side).all(|latency| latency > ceiling));
        let late: HashSet<usize> = rail.nics.iter().copied().filter(is_late).collect();
        let all = rail.nics.iter().flat_map(|nic| scheduled(*nic, Side::From));
        let rest = all.filter(|graded| !graded.ends().any(|nic| late.contains(&nic)));
        let rest = rest.filter_map(|graded| graded.reading().latency_us);
        let (far, near): (Vec<f64>, Vec<f64>) =
            rest.partition(|latency| *latency > ceiling && *latency <= median_us + LONGEST_DETOUR_US);
        let is_common =
            far.len() >= FEWEST_FOR_A_SHARE && reaches_share(far.len(), far.len() + near.len(), LONG_PATHS_SHARE);
        median(far).filter(|_| is_common)
    }

    /// What the measurement is held against.
    pub fn baseline(&self, graded: &GradedMeasurement) -> Baseline {
        if graded.gpu > 0 {
            let flow = Flow { gpu: graded.gpu, ..Flow::new(graded.from, graded.to, graded.measurement.memory) };
            return self.like_loopbacks.get(&self.kind_of(&flow)).copied().unwrap_or_default();
        }
        if graded.is_loopback() {
            return *self.loopback_baseline(self.rail_of(graded.from), graded.measurement.memory);
        }
        let (here, there) = (&self.wire[self.rail_of(graded.from)], &self.wire[self.rail_of(graded.to)]);
        let usual = if self.crosses_rails(graded) { here.across(there) } else { *here };
        if self.wiring.are_apart(graded.from, graded.to) {
            usual.between_leaves(self.thin_links.share(self, graded))
        } else {
            usual
        }
    }

    pub fn loopback_baseline(&self, rail: usize, memory: Kind) -> &Baseline {
        &self.loopback[rail][usize::from(memory != Kind::Host)]
    }

    pub fn sighting(&self, graded: &GradedMeasurement<'a>, flaw: Flaw) -> Sighting<'a> {
        Sighting { measurement: graded.measurement, symptom: flaw.symptom, baseline: self.baseline(graded) }
    }

    pub fn nics(&self) -> Range<usize> {
        0..self.fleet.nics.len()
    }

    pub fn rails(&self) -> Range<usize> {
        0..self.fleet.rails.len()
    }

    pub fn rail_of(&self, nic: usize) -> usize {
        self.fleet.nics[nic].rail
    }

    pub fn host_of(&self, nic: usize) -> usize {
        self.fleet.nics[nic].host
    }

    pub fn is_lost(&self, nic: usize) -> bool {
        self.evidence.hosts[self.host_of(nic)].lost.is_some()
    }

    /// The run's.
    pub fn memory(&self) -> Kind {
        self.evidence.settings.memory
    }

    pub fn crosses_rails(&self, graded: &GradedMeasurement) -> bool {
        self.rail_of(graded.from) != self.rail_of(graded.to)
    }

    /// The hosts that take part in `measurements`, in the order of the list.
    pub fn hosts_of(&self, measurements: &[&GradedMeasurement]) -> Vec<usize> {
        distinct(measurements.iter().flat_map(|graded| graded.ends()).map(|nic| self.host_of(nic)))
    }

    pub fn of_nic(&self, nic: usize) -> impl Measurements<'_, 'a> {
        self.by_nic[nic].iter().map(|&index| &self.measurements[index as usize])
    }

    /// On host memory, or through the GPU that the NIC uses between hosts.
    pub fn loopbacks(&self, nic: usize, memory: Kind) -> impl Measurements<'_, 'a> {
        self.loopbacks_through(nic, memory, 0)
    }

    pub fn loopbacks_through(&self, nic: usize, memory: Kind, gpu: usize) -> impl Measurements<'_, 'a> {
        self.of_nic(nic)
            .filter(move |graded| graded.is_loopback() && (graded.measurement.memory, graded.gpu) == (memory, gpu))
    }

    /// The places of the GPUs that the NIC was to be measured through.
    pub fn gpus(&self, nic: usize) -> impl Iterator<Item = usize> + use<> {
        schedule::loopbacks(self.fleet, nic, self.memory())
            .filter(|flow| flow.memory != Kind::Host)
            .map(|flow| flow.gpu)
    }

    /// The addresses of those that a measurement went through.
    pub fn measured_gpus(&self, nic: usize) -> impl Iterator<Item = &'a String> {
        let was_measured = move |gpu: usize| {
            self.of_nic(nic)
                .any(|graded| graded.measurement.memory != Kind::Host && graded.gpu == gpu && !graded.is_void())
        };
        self.fleet.nics[nic]
            .gpus()
            .iter()
            .enumerate()
            .filter(move |(place, _)| was_measured(*place))
            .map(|(_, gpu)| &gpu.pci)
    }

    pub fn loopback_gbps(&self, nic: usize, memory: Kind, gpu: usize) -> Option<f64> {
        median(self.loopbacks_through(nic, memory, gpu).filter_map(|graded| graded.reading().gbps))
    }

    /// The measurements by which NICs are compared: along the rail, in the run's memory, and of the run's duration.
    pub fn along_rail(&self, nic: usize) -> impl Measurements<'_, 'a> {
        self.of_nic(nic).filter(move |graded| {
            let comparable = graded.measurement.memory == self.memory() && !graded.is_of_soak();
            comparable && !graded.is_loopback() && !self.crosses_rails(graded)
        })
    }

    /// Those of them in which the NIC sends, or in which it receives.
    pub fn direction(&self, nic: usize, side: Side) -> impl Measurements<'_, 'a> {
        self.along_rail(nic).filter(move |graded| graded.end(side) == nic)
    }

    /// Those of one direction that a reference peer vouches for.
    pub fn with_references(&self, nic: usize, side: Side) -> impl Measurements<'_, 'a> {
        self.direction(nic, side).filter(move |graded| !graded.is_void() && self.is_reference[graded.partner(nic)])
    }

    /// Retests of one direction on host memory, in a run on accelerator memory.
    pub fn on_host_memory(&self, nic: usize, side: Side) -> impl Measurements<'_, 'a> {
        self.of_nic(nic).filter(move |graded| {
            graded.measurement.memory != self.memory() && !graded.is_loopback() && graded.end(side) == nic
        })
    }

    /// Those in which the NIC's own counters of `class` rose.
    pub fn with_rises(&self, nic: usize, class: Class) -> impl Measurements<'_, 'a> {
        self.of_nic(nic).filter(move |graded| self.has_rises(graded, nic, class))
    }

    /// A sound PCIe link corrects an error now and then, so those count only at a rate.
    pub fn has_rises(&self, graded: &GradedMeasurement, nic: usize, class: Class) -> bool {
        if !graded.has_counters {
            return false;
        }
        let settings = &self.evidence.settings;
        let seconds = match graded.measurement.times {
            Some(times) if graded.is_of_soak() => times.ended.since(times.started).as_secs_f64(),
            _ => settings.seconds * settings.tests.len() as f64,
        };
        let counts = |rise: &Counter| {
            rise.name != CORRECTED_PCIE_ERRORS || rise.by as f64 >= CORRECTED_ERRORS_A_SECOND * seconds.max(1.0)
        };
        !graded.is_void() && graded.rises(nic, class).any(counts)
    }

    /// The rail's scheduled measurements that no fault bears on.
    pub fn scheduled<'g>(&'g self, rail: usize, faults: &'g Faults) -> impl Measurements<'g, 'a> {
        let sent = self.fleet.rails[rail].nics.iter().flat_map(|nic| self.direction(*nic, Side::From));
        sent.filter(|graded| !graded.is_retest() && !graded.is_void() && graded.ends().all(|nic| faults.is_clear(nic)))
    }

    /// A clean retest of the same flow, or else the last.
    pub fn repeat_of(&self, first: &GradedMeasurement) -> Option<&GradedMeasurement<'a>> {
        let flow = Flow { memory: self.memory(), ..first.flow() };
        let repeats = self.of_nic(first.from).filter(|other| other.is_retest() && other.flow() == flow);
        repeats.clone().find(|repeat| repeat.is_clean()).or_else(|| repeats.last())
    }
}

/// No link between switches damages a payload, or takes a NIC's port down.
fn tells_of_its_nics(measured: &GradedMeasurement) -> bool {
    let reading = measured.reading();
    outcome_of_error(reading) == Some(Outcome::Flawed(Flaw::fail(Symptom::Corrupt)))
        || reading.counters.iter().any(|it| counts_flaps(&it.name))
}
