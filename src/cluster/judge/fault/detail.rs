//! The evidence for a fault.

use std::collections::BTreeMap;

use super::Fault;
use crate::checks::Check;
use crate::cluster::evidence::{Kind, Measurement, OpenFinding, PortState, Side, Survey};
use crate::cluster::fabric_record::PortRise;
use crate::cluster::judge::baseline::{Baseline, Miss};
use crate::cluster::judge::drift::Drift;
use crate::cluster::judge::measurement::{Symptom, losses};
use crate::cluster::judge::rules::incast::Collapse;
use crate::cluster::judge::rules::leaves::LeafLoad;
use crate::cluster::survey::{InUse, SurveyedGpu};
use crate::cluster::verdict::Cause;
use crate::fabric::cabling::PlannedCable;
use crate::fabric::graph::End;
use crate::fabric::sources::port_errors::LINK_DOWNED;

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
    /// So many links between switches were not crossed while some NICs were out of order.
    HiddenLinks(usize),
    Error(&'a str),
    NoGoodPartner,
    SoakCouldNotRun(&'a str),
    BrokeOff {
        measurements: usize,
        error: Option<&'a str>,
    },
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
    pub(super) fn cause(&self) -> Cause {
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

pub(super) fn cause_of(symptom: Symptom) -> Cause {
    match symptom {
        Symptom::Lossy => Cause::Lossy,
        Symptom::Late => Cause::Late,
        Symptom::Dip => Cause::Flapping,
        Symptom::Slow => Cause::Slow,
        Symptom::Dead => Cause::Dead,
        Symptom::Corrupt => Cause::Corrupt,
    }
}
