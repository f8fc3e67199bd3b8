//! The faults that have been found, of which no two are views of the same thing.

use crate::cluster::fleet::Fleet;
use crate::cluster::judge::drift::Drift;
use crate::cluster::verdict::{Cause, Grade, Part};
use crate::fabric::graph::End;

use super::{Basis, Detail, Fault, LinkDetail, Place};

/// The faults that have been found, any number for each NIC.
pub struct Faults<'a> {
    /// Each NIC's, the gravest first.
    pub(in crate::cluster::judge) by_nic: Vec<Vec<Fault<'a>>>,
    /// Those of hosts and of the fabric.
    pub(in crate::cluster::judge) shared: Vec<Fault<'a>>,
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

    pub(in crate::cluster::judge) fn into_all(self) -> impl Iterator<Item = Fault<'a>> {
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

impl Fault<'_> {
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
