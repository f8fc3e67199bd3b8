//! What the rules find: what is wrong and where, as data. The words for it are in `wording`.

mod detail;
mod faults;

use detail::cause_of;
pub use detail::{Absence, Clue, Detail, Gap, LinkDetail, RailClue, Shortfall, Sighting, Standing, Way};
pub use faults::Faults;

use super::baseline::Miss;
pub use super::drift::Drift;
use super::graded::Graded;
use super::measurement::Symptom;
use crate::checks::{Check, CheckId};
use crate::cluster::evidence::Measurement;
use crate::cluster::fleet::Fleet;
use crate::cluster::verdict::{Cause, Grade, Part};
use crate::fabric::graph::End;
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
}
