//! What the rules find: what is wrong and where, as data. The words for it are in `wording`.

use std::collections::BTreeMap;

use super::baseline::{Baseline, Miss};
pub use super::drift::Drift;
use super::graded::Graded;
use super::measurement::{Symptom, losses};
use super::rules::incast::Collapse;
use super::rules::leaves::LeafLoad;
use crate::checks::{Check, CheckId};
use crate::cluster::evidence::{Kind, Measurement, OpenFinding, PortState, Side, Survey};
use crate::cluster::fabric_record::PortRise;
use crate::cluster::fleet::Fleet;
use crate::cluster::survey::{InUse, SurveyedGpu};
use crate::cluster::verdict::{Cause, Grade, Part};
use crate::fabric::cabling::PlannedCable;
use crate::fabric::graph::End;
use crate::fabric::sources::port_errors::LINK_DOWNED;
use crate::machine::counters::counts_flaps;

#[derive(Clone, Debug)]
pub struct Fault<'a> {
    pub place: Place,
    pub grade: Grade,
    pub part: Part,
    /// For a fault of a GPU path, which of its NIC's GPUs that leads to.
    pub gpu: usize,
    pub detail: Detail<'a>,
    pub basis: Basis,
    /// Checks of `doctor` that may be its cause.
    pub checks: Vec<&'a Check>,
    /// For a fault between switches, the link or its candidates.
    pub links: Vec<[End; 2]>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Nic(usize),
    /// All its NICs take the fault's grade.
    Host(usize),
    /// It is of a host, and none of the NICs that were tested takes its grade.
    InHost(usize),
    /// Without a rail it is the whole fabric. `nics` take the fault's grade.
    Fabric {
        rail: Option<usize>,
        nics: Vec<usize>,
    },
}

/// What a fault was concluded from, which decides what else it explains and what it may be a symptom of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// It can only be this NIC's.
    Own,
    /// Its loopback moved no data, so that no other test can.
    Unusable,
    /// It shows towards the switch, so the switch could be its cause.
    Outward,
    /// It shows only while the host's other NICs are busy.
    Load,
}

/// A symptom in one measurement, with what that was held against.
#[derive(Clone, Copy, Debug)]
pub struct Sighting<'a> {
    pub measurement: &'a Measurement,
    pub symptom: Symptom,
    pub baseline: Baseline,
}

/// The evidence for a fault.
#[derive(Clone, Debug)]
pub enum Detail<'a> {
    HostAbsent(Absence<'a>),
    FewerAccelerators {
        has: usize,
        usual: usize,
    },
    /// Against `--expect-nics` or `--expect-gpus`.
    OtherCount {
        noun: &'static str,
        has: usize,
        expected: usize,
    },
    GpuOffTheBus(&'a SurveyedGpu),
    NicMissing(&'a Survey),
    NicWithoutVerbs,
    HiddenGpus(&'a [String]),
    RailDownEverywhere,
    PortNotActive(Option<PortState>),
    PortUnderLimit(Shortfall),
    PortUnderItsRail {
        gbps: f64,
        rail_gbps: f64,
    },
    FailedCheck(&'a Check),
    /// It failed, and the path that it concerns measured clean.
    OverruledCheck(&'a Check),

    /// `memory` is `None` where the kind of memory is not what matters.
    InLoopback {
        seen: Sighting<'a>,
        memory: Option<Kind>,
        also_alone: bool,
    },
    InLoopbackUnderLoad {
        seen: Sighting<'a>,
        memory: Kind,
    },
    HoldsTheWireBack {
        seen: Sighting<'a>,
        memory: Option<Kind>,
    },
    LoopbackUnmeasured {
        memory: Kind,
        error: Option<&'a str>,
    },
    LoopbackWorksNowhere,

    CountersRose {
        measurements: usize,
        totals: BTreeMap<&'a str, u64>,
    },
    ReceiversCountDamage {
        receivers: usize,
    },

    /// `side` is `None` for both directions.
    WithReferences {
        seen: Sighting<'a>,
        side: Option<Side>,
        partners: usize,
        partners_alone: usize,
        clue: Clue,
    },
    AcrossRails {
        seen: Sighting<'a>,
        partners: usize,
    },
    AlwaysStalls {
        seen: Sighting<'a>,
        partners: usize,
    },
    ReachesOtherRail(usize),
    ComesAndGoes {
        seen: Sighting<'a>,
        partners: usize,
    },
    SeenOnce(Sighting<'a>),
    OneOfTwo(Sighting<'a>),
    SlowUnderLoad(Sighting<'a>),
    Incast(Collapse<'a>),
    NotMeasured(Gap<'a>),

    RailMissesLimit {
        miss: Miss,
        baseline: Baseline,
        hosts: usize,
        clue: RailClue,
    },
    RailLosesPackets,
    BadPaths {
        seen: Sighting<'a>,
        paths: usize,
        hosts: Vec<usize>,
    },
    Congested {
        seen: Sighting<'a>,
        short: usize,
        all: usize,
    },

    Link(LinkDetail<'a>),
    Drift(Drift<'a>),
    /// The same fault on several NICs of one rail, which has `on_rail`.
    AlikeOnRail {
        first: Box<Fault<'a>>,
        on_rail: usize,
    },
    AlikeOnHost {
        first: Box<Fault<'a>>,
        nics: usize,
    },
    AlikeEverywhere(Box<Fault<'a>>),
    /// The run ended before this could be confirmed or cleared.
    Unconfirmed(Box<Fault<'a>>),
    /// An earlier run found it.
    Carried {
        open: &'a OpenFinding,
        why: Standing,
    },
}

/// The evidence that comes from the switches, or from flows whose paths are known.
#[derive(Clone, Debug)]
pub enum LinkDetail<'a> {
    Crossed { seen: Sighting<'a>, flows: usize, way: Way },
    AlikeOnSwitch { first: Box<Fault<'a>>, switch: End },
    BadRoutes { seen: Sighting<'a>, routes: usize },
    InSoak { seen: Sighting<'a>, flows: usize },
    LeafCarriesLess(Vec<LeafLoad>),
    TrainedLow { gbps: f64, usual_gbps: f64 },
    Missing { uplinks: usize, usual: usize, may_be_design: bool },
    CountsErrors(Vec<&'a PortRise>),
    BitErrors { raw_ber: Option<f64>, uncorrected: u64 },
    NotAsPlanned(&'a PlannedCable),
    PlannedNicMissing(&'a PlannedCable),
    OnAnotherRailsSwitch { rail: usize, its_nics: usize },
}

/// The direction in which a link is bad. Up is away from the NICs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Up,
    Down,
    Both,
    Unknown,
}

/// Why an earlier run's failure is not cleared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    NotRepeated,
    StillShort,
}

/// Why none of a host's NICs can have a verdict.
#[derive(Clone, Copy, Debug)]
pub enum Absence<'a> {
    Lost(&'a str),
    NeverAnswered,
    NoUsableNic(Option<&'a str>),
}

/// A port's rate at which no measurement can meet `--expect-gbps`.
#[derive(Clone, Copy, Debug)]
pub struct Shortfall {
    pub gbps: f64,
    pub expected_gbps: f64,
}

/// Why a flaw between hosts is laid at one part of the NIC.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clue {
    HostMemoryIsFine,
    PassedChecksums,
    PartnersReachOthers,
    LinkCountsErrors,
    PcieCountsErrors,
    LoopbackIsFine,
    /// Loopback has a fault too, but a milder one.
    LoopbackIsBetter,
    LoopbackIsLowToo,
    LoopbackCannotTell,
    /// Its flawed flows all took one link that no other flow has cleared.
    SharesALink,
    /// InfiniBand routes by destination, and its routes are unknown.
    MayBeItsRoute,
}

/// What is known of why a whole rail misses a limit.
#[derive(Clone, Copy, Debug)]
pub enum RailClue {
    PortsTooSlow(Shortfall),
    FineAlone {
        gbps: f64,
    },
    /// The same, in virtual machines whose loopbacks on host memory fall short together too.
    UnseenUplinks {
        gbps: f64,
    },
    OnlyTwoHosts,
    HostsAndOtherRailsAreFine,
    None,
}

/// What is missing from a NIC's evidence.
#[derive(Clone, Copy, Debug)]
pub enum Gap<'a> {
    RunEndedEarly,
    InUse(InUse),
    /// Its loopback was slow, and a job may be the cause.
    BesideAJob,
    Error(&'a str),
    NoGoodPartner,
    SoakCouldNotRun(&'a str),
    BrokeOff {
        measurements: usize,
        error: Option<&'a str>,
    },
}

impl Place {
    /// Those that take the grade of a fault here.
    pub fn nics(&self, fleet: &Fleet) -> Vec<usize> {
        match self {
            Place::Nic(nic) => vec![*nic],
            Place::Host(host) => fleet.by_host[*host].clone().collect(),
            Place::InHost(_) => Vec::new(),
            Place::Fabric { nics, .. } => nics.clone(),
        }
    }
}

impl Detail<'_> {
    /// No measurement is needed to show it.
    pub fn is_of_the_survey(&self) -> bool {
        use Detail::*;
        matches!(
            self,
            FewerAccelerators { .. }
                | NicMissing(_)
                | PortNotActive(_)
                | PortUnderLimit(_)
                | PortUnderItsRail { .. }
                | FailedCheck(_)
        )
    }
}

impl LinkDetail<'_> {
    fn cause(&self) -> Cause {
        use LinkDetail::*;
        match self {
            InSoak { seen, .. } if seen.symptom == Symptom::Dead => Cause::Flapping,
            Crossed { seen, .. } | BadRoutes { seen, .. } | InSoak { seen, .. } => match seen.symptom {
                Symptom::Slow if losses(&seen.measurement.reading).next().is_some() => Cause::Lossy,
                symptom => cause_of(symptom),
            },
            AlikeOnSwitch { first, .. } => first.cause(),
            LeafCarriesLess(_) => Cause::Slow,
            TrainedLow { .. } => Cause::Degraded,
            Missing { .. } => Cause::Down,
            CountsErrors(rises) if rises.iter().any(|rise| rise.counter == LINK_DOWNED && rise.by.is_some()) => {
                Cause::Flapping
            }
            CountsErrors(_) | BitErrors { .. } => Cause::Lossy,
            NotAsPlanned(_) | OnAnotherRailsSwitch { .. } => Cause::Miswired,
            PlannedNicMissing(_) => Cause::Missing,
        }
    }
}

impl<'a> Fault<'a> {
    pub fn new(place: Place, grade: Grade, part: Part, detail: Detail<'a>) -> Self {
        Self { place, grade, part, gpu: 0, detail, basis: Basis::Own, checks: Vec::new(), links: Vec::new() }
    }

    pub fn of_nic(nic: usize, grade: Grade, part: Part, detail: Detail<'a>) -> Self {
        Self::new(Place::Nic(nic), grade, part, detail)
    }

    /// No NIC takes its grade.
    pub fn of_links(links: Vec<[End; 2]>, grade: Grade, detail: LinkDetail<'a>) -> Self {
        let place = Place::Fabric { rail: None, nics: Vec::new() };
        Self { links, ..Self::new(place, grade, Part::Fabric, Detail::Link(detail)) }
    }

    /// The same, as something that further measurements could have cleared.
    pub fn unconfirmed(self) -> Self {
        let (place, links) = (self.place.clone(), self.links.clone());
        Self { links, ..Self::new(place, Grade::Untested, Part::Undetermined, Detail::Unconfirmed(Box::new(self))) }
    }

    pub fn basis(self, basis: Basis) -> Self {
        Self { basis, ..self }
    }

    /// Itself, or the first of the like faults that it stands for.
    pub fn first(&self) -> &Self {
        match &self.detail {
            Detail::AlikeOnRail { first, .. } | Detail::AlikeOnHost { first, .. } | Detail::AlikeEverywhere(first) => {
                first
            }
            _ => self,
        }
    }

    /// The cable of its NIC, if that may be at fault and its switch is known.
    pub fn nics_cable(&self, graded: &Graded) -> Option<[End; 2]> {
        match (&self.place, self.part) {
            (Place::Nic(nic), Part::Cable | Part::Port | Part::Undetermined) if self.grade != Grade::Untested => {
                graded.wiring.cable(*nic)
            }
            _ => None,
        }
    }

    pub fn is_of_the_fabric(&self) -> bool {
        matches!(self.place, Place::Fabric { .. })
    }

    pub fn cause(&self) -> Cause {
        match &self.detail {
            Detail::OtherCount { has, expected, .. } if has > expected => Cause::Changed,
            Detail::Drift(drift) => drift.cause(self.grade),
            Detail::HostAbsent(_)
            | Detail::OtherCount { .. }
            | Detail::GpuOffTheBus(_)
            | Detail::FewerAccelerators { .. }
            | Detail::NicMissing(_)
            | Detail::Unconfirmed(_)
            | Detail::NotMeasured(_) => Cause::Missing,
            Detail::NicWithoutVerbs
            | Detail::HiddenGpus(_)
            | Detail::OverruledCheck(_)
            | Detail::LoopbackWorksNowhere => Cause::Setting,
            Detail::LoopbackUnmeasured { .. } if self.grade == Grade::Fail => Cause::Dead,
            Detail::LoopbackUnmeasured { .. } => Cause::Setting,
            Detail::PortNotActive(_) | Detail::RailDownEverywhere => Cause::Down,
            Detail::Carried { open, .. } => open.finding.cause.unwrap_or(Cause::Setting),
            Detail::PortUnderLimit(_)
            | Detail::PortUnderItsRail { .. }
            | Detail::RailMissesLimit { clue: RailClue::PortsTooSlow(_), .. } => Cause::Degraded,
            Detail::FailedCheck(check) => match check.id {
                _ if check.saw_damage => Cause::Corrupt,
                CheckId::Port | CheckId::Bond => Cause::Down,
                CheckId::PcieLink => Cause::Degraded,
                CheckId::Optics => Cause::Optics,
                CheckId::BitErrors => Cause::Lossy,
                CheckId::Registration => Cause::Dead,
                _ => Cause::Setting,
            },
            Detail::CountersRose { totals, .. } if totals.keys().any(|name| counts_flaps(name)) => Cause::Flapping,
            Detail::CountersRose { .. } | Detail::ReceiversCountDamage { .. } | Detail::RailLosesPackets => {
                Cause::Lossy
            }
            Detail::ReachesOtherRail(_) => Cause::Miswired,
            Detail::Link(found) => found.cause(),
            Detail::ComesAndGoes { seen, .. } | Detail::SeenOnce(seen) if seen.symptom == Symptom::Dead => {
                Cause::Flapping
            }
            Detail::InLoopback { seen, .. }
            | Detail::HoldsTheWireBack { seen, .. }
            | Detail::AcrossRails { seen, .. }
            | Detail::AlwaysStalls { seen, .. }
            | Detail::WithReferences { seen, .. }
            | Detail::ComesAndGoes { seen, .. }
            | Detail::SeenOnce(seen)
            | Detail::OneOfTwo(seen)
            | Detail::BadPaths { seen, .. } => cause_of(seen.symptom),
            Detail::InLoopbackUnderLoad { .. }
            | Detail::SlowUnderLoad(_)
            | Detail::Incast(_)
            | Detail::Congested { .. }
            | Detail::RailMissesLimit { clue: RailClue::FineAlone { .. } | RailClue::UnseenUplinks { .. }, .. } => {
                Cause::Congestion
            }
            Detail::RailMissesLimit { miss: Miss::Slow { .. }, .. } => Cause::Slow,
            Detail::RailMissesLimit { miss: Miss::Late { .. }, .. } => Cause::Late,
            Detail::AlikeOnRail { .. } | Detail::AlikeOnHost { .. } | Detail::AlikeEverywhere(_) => {
                self.first().cause()
            }
        }
    }

    /// Something is not as it was, which neither explains a fault nor follows from one.
    pub fn is_a_change(&self) -> bool {
        matches!(&self.detail, Detail::Drift(drift) if !matches!(drift, Drift::Slower(_)))
    }

    /// It follows from the limits or the baseline, so that a retest finds it again for as long as it holds.
    pub fn is_judged_anew(&self) -> bool {
        match self.first().detail {
            // A retest may not see the switches, or run no flow between them.
            Detail::Drift(Drift::Recabled(_) | Drift::LinksSlower { .. }) => false,
            Detail::Drift(_) => true,
            _ => matches!(self.place, Place::InHost(_)),
        }
    }

    /// The measurement that stands for it, if one does.
    pub fn measurement(&self) -> Option<&'a Measurement> {
        use LinkDetail::{BadRoutes, Crossed, InSoak};
        match &self.first().detail {
            Detail::InLoopback { seen, .. }
            | Detail::InLoopbackUnderLoad { seen, .. }
            | Detail::HoldsTheWireBack { seen, .. }
            | Detail::WithReferences { seen, .. }
            | Detail::AcrossRails { seen, .. }
            | Detail::AlwaysStalls { seen, .. }
            | Detail::ComesAndGoes { seen, .. }
            | Detail::SeenOnce(seen)
            | Detail::OneOfTwo(seen)
            | Detail::SlowUnderLoad(seen)
            | Detail::BadPaths { seen, .. }
            | Detail::Congested { seen, .. }
            | Detail::Link(Crossed { seen, .. } | BadRoutes { seen, .. } | InSoak { seen, .. }) => {
                Some(seen.measurement)
            }
            Detail::Drift(Drift::Slower(fall) | Drift::AllSlower { typical: fall, .. }) => Some(fall.best),
            Detail::Unconfirmed(first) | Detail::Link(LinkDetail::AlikeOnSwitch { first, .. }) => first.measurement(),
            _ => None,
        }
    }

    pub fn is_damage(&self) -> bool {
        self.cause() == Cause::Corrupt
    }

    /// Damage to a payload outranks any other failure.
    pub fn weight(&self) -> (Grade, bool) {
        (self.grade, self.is_damage())
    }

    /// Knowing where a NIC is plugged in says more than that it reaches no partner.
    fn supersedes(&self, other: &Fault) -> bool {
        let is_a_guess = matches!(other.detail, Detail::ReachesOtherRail(_));
        match self.detail {
            Detail::Link(LinkDetail::OnAnotherRailsSwitch { .. }) => {
                is_a_guess || other.cause() == Cause::Dead && other.basis == Basis::Outward
            }
            Detail::Link(LinkDetail::NotAsPlanned(_)) => is_a_guess,
            // The baseline knows which part it was.
            Detail::Drift(Drift::NicGone { .. }) => matches!(other.detail, Detail::NicMissing(_)),
            Detail::Drift(Drift::Recabled(then)) if self.grade == Grade::Fail => {
                let is_its_leaf = |link: &[End; 2]| then.iter().any(|end| end.switch_id == link[0].switch_id);
                matches!(other.detail, Detail::Link(LinkDetail::Missing { .. })) && other.links.iter().any(is_its_leaf)
            }
            Detail::Drift(Drift::GpuGone { .. }) | Detail::GpuOffTheBus(_) => {
                matches!(other.detail, Detail::FewerAccelerators { .. })
                    && matches!((&self.place, &other.place), (Place::InHost(own), Place::Host(its)) if own == its)
            }
            _ => false,
        }
    }

    /// Flows point at it, and `known` has named one of its candidates.
    fn is_named_by(&self, known: &Fault) -> bool {
        use LinkDetail::*;
        let is_of_flows = matches!(
            self.detail,
            Detail::Link(Crossed { .. } | BadRoutes { .. } | InSoak { .. } | LeafCarriesLess(_))
                | Detail::BadPaths { .. }
                | Detail::Unconfirmed(_)
        );
        is_of_flows && known.grade == Grade::Fail && matches!(&known.links[..], [link] if self.links.contains(link))
    }

    /// Whether `other`, of the same NIC, may be only another view of this fault.
    fn accounts_for(&self, other: &Fault) -> bool {
        match other.detail {
            _ if other.is_damage() => self.is_damage(),
            _ if self.is_a_change() || other.is_a_change() => false,
            Detail::Link(LinkDetail::NotAsPlanned(_) | LinkDetail::OnAnotherRailsSwitch { .. }) => false,
            // Counters are evidence of their own, which no measurement explains.
            Detail::CountersRose { .. } | Detail::Link(_) | Detail::Incast(_) => {
                self.part == other.part && self.cause() == other.cause()
            }
            _ if other.grade == Grade::Untested || other.part == Part::Undetermined => true,
            // A cable in the wrong port may be bad as well.
            _ if matches!(self.detail, Detail::Link(_)) && self.cause() == Cause::Miswired => false,
            _ => {
                self.part == other.part && self.gpu == other.gpu
                    || self.cause() == Cause::Degraded && matches!(other.cause(), Cause::Slow | Cause::Congestion)
            }
        }
    }
}

fn cause_of(symptom: Symptom) -> Cause {
    match symptom {
        Symptom::Lossy => Cause::Lossy,
        Symptom::Late => Cause::Late,
        Symptom::Dip => Cause::Flapping,
        Symptom::Slow => Cause::Slow,
        Symptom::Dead => Cause::Dead,
        Symptom::Corrupt => Cause::Corrupt,
    }
}

/// The faults that have been found, any number for each NIC.
pub struct Faults<'a> {
    /// Each NIC's, the gravest first.
    pub(super) by_nic: Vec<Vec<Fault<'a>>>,
    /// Those of hosts and of the fabric.
    pub(super) shared: Vec<Fault<'a>>,
}

impl<'a> Faults<'a> {
    pub fn none(fleet: &Fleet) -> Self {
        Self { by_nic: vec![Vec::new(); fleet.nics.len()], shared: Vec::new() }
    }

    /// Of two faults of which one accounts for the other, the graver stands, or else the earlier.
    pub fn add(&mut self, fault: Fault<'a>) {
        let Place::Nic(nic) = fault.place else {
            if !self.shared.iter().any(|known| fault.is_named_by(known)) {
                self.shared.retain(|known| !fault.supersedes(known));
                self.shared
                    .retain(|known| !(matches!(known.detail, Detail::BadPaths { .. }) && known.is_named_by(&fault)));
                self.shared.push(fault);
            }
            return;
        };
        let own = &mut self.by_nic[nic];
        own.retain(|known| !fault.supersedes(known));
        if !own.iter().any(|known| known.weight() >= fault.weight() && known.accounts_for(&fault)) {
            own.retain(|known| !(fault.weight() > known.weight() && fault.accounts_for(known)));
            own.insert(own.partition_point(|known| known.weight() >= fault.weight()), fault);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Fault<'a>> {
        self.by_nic.iter().flatten().chain(&self.shared)
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Fault<'a>> {
        self.by_nic.into_iter().flatten().chain(self.shared)
    }

    pub fn of(&self, nic: usize) -> &[Fault<'a>] {
        &self.by_nic[nic]
    }

    pub fn is_clear(&self, nic: usize) -> bool {
        self.on_wire(nic).next().is_none()
    }

    /// The faults that bear on what the NIC does between hosts, which those of its further GPUs do not.
    pub fn on_wire(&self, nic: usize) -> impl Iterator<Item = &Fault<'a>> {
        self.of(nic).iter().filter(|fault| fault.gpu == 0)
    }

    pub fn has_failed(&self, nic: usize) -> bool {
        self.on_wire(nic).any(|fault| fault.grade == Grade::Fail)
    }

    /// It has failed by the inventory, by loopback or by its own counters, and seems to have no second fault.
    pub fn is_settled(&self, nic: usize) -> bool {
        self.has_failed(nic) && self.on_wire(nic).all(|fault| fault.basis != Basis::Outward)
    }

    /// Whether a test between hosts could tell anything about the NIC or its partner.
    pub fn moves_data(&self, nic: usize) -> bool {
        !self.on_wire(nic).any(|fault| fault.basis == Basis::Unusable || fault.is_damage())
    }
}
