//! What a requirement finds, and the table that says which claim explains which.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use base::time::Timestamp;
use fabric::graph::End;

use crate::evidence::OpenFinding;
use crate::fleet::Fleet;
use crate::verdict::{Cause, ExpectedFrom, Grade, Identity, Part};

#[derive(Clone)]
pub struct Claim {
    pub place: Place,
    pub grade: Grade,
    pub part: Part,
    pub cause: Cause,
    pub basis: Basis,
    pub expected_from: Option<ExpectedFrom>,
    pub evidence: String,
    /// `None` is the usual one for its part.
    pub action: Option<String>,
    /// Between switches, the link or its candidates.
    pub links: Vec<[End; 2]>,
    /// The PCI address of the GPU that it concerns.
    pub gpu: Option<String>,
    /// The GPU at the other end of a link between two.
    pub peer_gpu: Option<String>,
    /// `None` is the time of its host's survey, or of the last measurement.
    pub time: Option<Timestamp>,
    /// What it is known by, where the fleet no longer has it: its name, its PCI address and its serials.
    pub gone: Option<(Option<String>, Option<String>, Identity)>,
    /// The cabling plan's own columns, where it is of one row.
    pub labels: Option<BTreeMap<String, String>>,
    /// The NIC whose cable is where this one's belongs, and the other way round.
    pub swapped_with: Option<usize>,
    pub planned: Option<End>,
    pub clearing: Clearing,
    /// It would be a failure in a whole run, so a retest must clear it like one.
    pub is_unconfirmed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Nic(usize),
    /// All its NICs take the claim's grade.
    Host(usize),
    /// It is of a host, and none of the NICs that were tested takes its grade.
    InHost(usize),
    /// Without a rail it is the whole fabric. `nics` take the claim's grade.
    Fabric {
        rail: Option<usize>,
        nics: Vec<usize>,
    },
}

/// What a claim rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// What a host or a switch says of itself, or a measurement inside a host.
    Own,
    /// It shows towards the switch, so the switch could be its cause.
    Outward,
    /// It shows only while the host's other NICs are busy.
    Load,
    /// Error counters, or an incast. No other fault makes those.
    Apart,
    /// Where a cable is plugged in.
    Wiring,
    /// Something is not as it was in the baseline.
    Change,
}

/// What a retest must show to clear a failure, beyond proving its parts good.
#[derive(Clone, Default)]
pub enum Clearing {
    #[default]
    Proof,
    /// It follows from the limits or the baseline, so a retest finds it again for as long as it holds.
    JudgedAnew,
    /// The switches' or FEC's counters must be read again.
    Counters,
    Incast,
    /// Its lower switch must have so many uplinks.
    Uplinks(usize),
    /// These flows must pass, since nothing names the part that they met.
    Flows(Vec<usize>),
    /// An earlier run found it.
    Carried(Box<OpenFinding>),
}

impl Place {
    pub const FABRIC: Self = Self::Fabric { rail: None, nics: Vec::new() };

    /// Those that take the grade of a claim here.
    pub fn nics(&self, fleet: &Fleet) -> Vec<usize> {
        match self {
            Self::Nic(nic) => vec![*nic],
            Self::Host(host) => fleet.by_host[*host].clone().collect(),
            Self::InHost(_) => Vec::new(),
            Self::Fabric { nics, .. } => nics.clone(),
        }
    }

    pub fn host(&self, fleet: &Fleet) -> Option<usize> {
        match self {
            Self::Nic(nic) => Some(fleet.nics[*nic].host),
            Self::Host(host) | Self::InHost(host) => Some(*host),
            Self::Fabric { .. } => None,
        }
    }
}

impl Claim {
    pub fn new(place: Place, grade: Grade, part: Part, cause: Cause, evidence: impl Into<String>) -> Self {
        Self {
            place,
            grade,
            part,
            cause,
            basis: Basis::Own,
            expected_from: None,
            evidence: evidence.into(),
            action: None,
            links: Vec::new(),
            gpu: None,
            peer_gpu: None,
            time: None,
            gone: None,
            labels: None,
            swapped_with: None,
            planned: None,
            clearing: Clearing::Proof,
            is_unconfirmed: false,
        }
    }

    pub fn untested(place: Place, why: impl Into<String>) -> Self {
        Self::new(place, Grade::Untested, Part::Undetermined, Cause::Missing, why)
    }

    /// No NIC takes its grade.
    pub fn of_links(links: Vec<[End; 2]>, grade: Grade, cause: Cause, evidence: impl Into<String>) -> Self {
        Self { links, ..Self::new(Place::FABRIC, grade, Part::Fabric, cause, evidence) }
    }

    pub fn action(self, action: impl Into<String>) -> Self {
        Self { action: Some(action.into()), ..self }
    }

    pub fn basis(self, basis: Basis) -> Self {
        Self { basis, ..self }
    }

    pub fn against(self, source: ExpectedFrom) -> Self {
        Self { expected_from: Some(source), ..self }
    }

    pub fn clearing(self, clearing: Clearing) -> Self {
        Self { clearing, ..self }
    }

    /// Damage to a payload outranks any other failure, and knowing where a NIC is plugged in says more than that it
    /// reaches no partner.
    fn weight(&self) -> (Grade, bool, bool) {
        (self.grade, self.cause == Cause::Corrupt, self.basis == Basis::Wiring)
    }

    /// Whether `other`, which is of the same part and no graver, may be only another view of this claim.
    fn explains(&self, other: &Self) -> bool {
        use Basis::*;
        let is_alike = (self.part, self.cause) == (other.part, other.cause);
        match (self.basis, other.basis) {
            _ if other.cause == Cause::Corrupt => self.cause == Cause::Corrupt,
            // The baseline knows which part is gone.
            (Change, Own) => is_alike && self.cause == Cause::Missing,
            (Change, _) | (_, Change | Wiring) => false,
            (_, Apart) => is_alike,
            _ if other.grade == Grade::Untested || other.part == Part::Undetermined => true,
            // A cable in the wrong port may be bad as well.
            (Wiring, _) => matches!(other.cause, Cause::Dead | Cause::Miswired),
            _ if self.cause == Cause::Degraded
                && matches!(other.cause, Cause::Slow | Cause::Congestion | Cause::Changed) =>
            {
                true
            }
            _ => (self.part, &self.gpu) == (other.part, &other.gpu),
        }
    }
}

/// Leaves out the claims that others explain, and puts the gravest first. Of two that explain each other, the earlier
/// stands.
pub fn unexplained(mut claims: Vec<Claim>) -> Vec<Claim> {
    claims.sort_by_key(|claim| (Reverse(claim.weight()), claim.links.len()));
    let mut kept: Vec<Claim> = Vec::new();
    let mut by_nic: HashMap<usize, Vec<usize>> = HashMap::new();
    let mut blamed: HashSet<Vec<[End; 2]>> = HashSet::new();
    for claim in claims {
        let is_explained = match (&claim.place, &claim.links[..]) {
            (Place::Nic(nic), _) => by_nic.get(nic).into_iter().flatten().any(|known| kept[*known].explains(&claim)),
            // A link that has failed by itself is the one among any candidates, and a group fails once.
            (_, links) => {
                claim.grade != Grade::Untested
                    && claim.basis == Basis::Outward
                    && links.chunks(1).chain([links]).any(|it| blamed.contains(it))
            }
        };
        if is_explained {
            continue;
        }
        match (&claim.place, &claim.links[..]) {
            (Place::Nic(nic), _) => by_nic.entry(*nic).or_default().push(kept.len()),
            (_, links @ [_, ..]) if claim.grade != Grade::Untested => _ = blamed.insert(links.into()),
            _ => {}
        }
        kept.push(claim);
    }
    kept
}
