//! What the judge and the planner ask of the proof.

use std::ops::Deref;

use super::margins::{CLEARLY_BETTER, noise};
use super::{Aspect, Element, Expectations, Graded, Ledger, Miss, Outcome, Standing, Suspect, Threshold, Trial, Way};
use crate::evidence::{LinkLayer, Side};
use crate::schedule::{self, Width};

/// Flows on unknown paths are assumed not to collide if there is at most one flow per this many NICs.
const NICS_FOR_A_QUIET_FLOW: usize = 256;

pub struct Proof<'l> {
    pub(super) ledger: &'l Ledger<'l>,
    pub expectations: Expectations,
    /// By aspect.
    pub(super) trials: Vec<Trial>,
    /// By element.
    pub(super) is_suspect: Vec<bool>,
    /// By rail: loopback is dead on all its hosts, and so says nothing of any of them.
    pub lacks_loopback: Vec<bool>,
}

impl<'l> Deref for Proof<'l> {
    type Target = Ledger<'l>;

    fn deref(&self) -> &Ledger<'l> {
        self.ledger
    }
}

impl<'l> Proof<'l> {
    pub fn bar(&self, aspect: Aspect, element: Element) -> Threshold {
        self.expectations.bar(self, aspect, element)
    }

    pub fn trial(&self, aspect: Aspect) -> &Trial {
        &self.trials[aspect as usize]
    }

    pub fn suspects(&self) -> impl Iterator<Item = &Suspect> {
        Aspect::ALL.into_iter().flat_map(|aspect| &self.trial(aspect).suspects)
    }

    /// Whether the element has met its limit.
    pub fn passes(&self, aspect: Aspect, element: Element) -> bool {
        let shown = self.shown(aspect, element);
        shown > 0.0 && shown >= self.bar(aspect, element).limit
    }

    /// Whether the element has met its limit with enough margin to need no further measurement.
    pub fn is_clear(&self, aspect: Aspect, element: Element) -> bool {
        let (shown, bar) = (self.shown(aspect, element), self.bar(aspect, element));
        shown > 0.0 && shown >= bar.limit && self.best(aspect, element) >= bar.clear
    }

    /// The aspects in which single flows must prove a part. Loss and stalls need no separate measurement.
    pub fn required(&self, element: Element) -> impl Iterator<Item = Aspect> + use<> {
        let settings = &self.evidence.settings;
        let is_near = match element {
            Element::Cable(..) => self.best(Aspect::Latency, element) > 0.0,
            _ => element.is_inside_a_host(),
        };
        let latency = if is_near { Aspect::Latency } else { Aspect::FarLatency };
        // Require a link's latency only if it was measured. That test is skipped where it would take another path.
        let was_timed = element.nic().is_some() || self.best(latency, element) > 0.0;
        let times_it = settings.tests.contains(&plan::Test::Lat) && was_timed;
        [Some(Aspect::Works), settings.measures_bandwidth().then_some(Aspect::Rate), times_it.then_some(latency)]
            .into_iter()
            .flatten()
    }

    /// Whether the element meets every limit that a single flow can test.
    pub fn is_proved(&self, element: Element) -> bool {
        self.required(element).all(|aspect| self.passes(aspect, element))
    }

    /// The suspects that it is a candidate of.
    pub fn suspicions(&self, element: Element) -> impl Iterator<Item = &Suspect> {
        let trials =
            if self.is_suspect.get(self.numbering.of(element)) == Some(&true) { &self.trials[..] } else { &[] };
        trials.iter().filter_map(move |trial| trial.of(element))
    }

    pub fn has_failed(&self, element: Element) -> bool {
        self.suspicions(element).any(|suspect| suspect.standing == Standing::Failed && !self.only_warns(suspect))
    }

    /// Whether the NIC's slot has failed, or its path to the memory that its flows to other hosts use.
    pub fn has_failed_inside(&self, nic: usize) -> bool {
        self.has_failed(Element::Slot(nic)) || self.has_failed(self.inner(nic))
    }

    /// Whether the element is healthy enough to be the reference when another part is tested.
    pub fn can_vouch(&self, element: Element) -> bool {
        self.is_proved(element)
            && !self.suspicions(element).any(|it| matches!(it.aspect, Aspect::Lossless | Aspect::Unstalled))
    }

    pub fn can_vouch_both_ways(&self, nic: usize) -> bool {
        Side::BOTH.into_iter().all(|side| self.can_vouch(Element::Cable(nic, side)))
    }

    /// Whether this soak flow is conclusive: it ran, and no descheduled thread can have hidden a dip.
    pub fn is_a_whole_soak(&self, flow: &Graded) -> bool {
        let limit =
            self.elements(flow, Aspect::Rate).map(|it| self.bar(Aspect::Rate, it).limit).fold(f64::INFINITY, f64::min);
        let is_short = |gbps: Option<f64>| gbps.is_some_and(|gbps| gbps < limit);
        let may_hide_a_dip = is_short(flow.doubtful_gbps.map(f64::from)) && !is_short(flow.gbps);
        flow.outcome != Outcome::BrokeOff && !may_hide_a_dip && !(flow.disturbed.is_some() && is_short(flow.gbps))
    }

    /// Whether a bad link could explain this suspect NIC. InfiniBand routes by destination, so one bad link can affect
    /// everything that other leaves send to one NIC.
    pub fn may_be_its_route(&self, suspect: &Suspect) -> bool {
        let [Element::Cable(nic, side)] = suspect.candidates[..] else { return false };
        let is_one_way = self.passes(suspect.aspect, Element::Cable(nic, side.other()));
        let is_inbound = is_one_way && (side == self.receiving_side() || suspect.aspect.is_of_round_trips());
        self.fleet.link_layer(nic) == Some(LinkLayer::InfiniBand)
            && self.wiring.leaf(nic).is_none()
            && (is_inbound
                || suspect.aspect.is_of_round_trips()
                    && self.trial(suspect.aspect).uneven_rails.contains(&self.rail_of(nic)))
    }

    /// Whether the suspect gets a warning instead of a failure. A NIC's retransmits can be caused anywhere on its
    /// paths. A leaf whose uplinks are unknown may carry less than others because its flows cross a slower tier.
    pub fn only_warns(&self, suspect: &Suspect) -> bool {
        let is_blind =
            |it: &Element| matches!(it, Element::Uplinks(leaf, _) if self.wiring.capacity_in_nics(*leaf).is_none());
        match suspect.aspect {
            _ if suspect.standing == Standing::Marginal => true,
            Aspect::Lossless => suspect.candidates.iter().any(|it| it.nic().is_some()),
            Aspect::Load => suspect.candidates.iter().any(is_blind),
            _ => false,
        }
    }

    /// Whether the miss was on an unknown path, and the ordered oversubscription would explain its rate.
    pub fn may_be_thin(&self, aspect: Aspect, miss: &Miss) -> bool {
        let is_enough = |ratio: f64| miss.figure * ratio >= miss.bar.limit;
        let is_unknown = |flow: &usize| match aspect {
            Aspect::Rate => self.flows[*flow].way == Way::Unknown,
            _ => aspect == Aspect::Shared && self.flows[*flow].is_unplaced(),
        };
        miss.flows.iter().all(is_unknown) && self.limits.oversubscription.is_some_and(is_enough)
    }

    /// The number of flows on unknown paths that can run at once and be assumed not to collide.
    pub fn quiet(&self) -> usize {
        (self.fleet.nics.len() / NICS_FOR_A_QUIET_FLOW).max(1)
    }

    /// Whether a flow on an unknown path of this rail was dead, slow or had high latency, although both its NICs are
    /// healthy and the fabric was quiet.
    pub fn has_poor_paths(&self, rail: usize) -> bool {
        let is_poor = |flow: &Graded, aspect: Aspect| {
            let Some(figure) = flow.figure(aspect) else { return false };
            let does_better = |end| self.passes(aspect, end) && figure * noise(aspect) < self.bar(aspect, end).limit;
            (aspect != Aspect::Rate || flow.flow.width != Width::One)
                && self.elements(flow, aspect).take(2).all(does_better)
        };
        let sent = self.fleet.rails[rail].nics.iter().flat_map(|nic| self.of_end(*nic, Side::From)).map(|(_, it)| it);
        sent.filter(|it| it.is_unplaced() && it.at_once as usize <= self.quiet() && it.disturbed.is_none())
            .filter(|it| !it.is_earlier && !self.crosses_rails(it))
            .any(|it| [Aspect::Works, Aspect::Rate, Aspect::FarLatency].into_iter().any(|aspect| is_poor(it, aspect)))
    }

    /// Whether the ordered oversubscription would explain the suspect's rate, and its rail has shown slow paths.
    pub fn may_be_behind_thin_links(&self, suspect: &Suspect) -> bool {
        let mut valid = suspect.misses.iter().filter(|miss| miss.is_valid);
        valid.all(|miss| self.may_be_thin(suspect.aspect, miss))
            && suspect.candidates[0].nic().is_some_and(|nic| self.has_poor_paths(self.rail_of(nic)))
    }

    /// Whether the NIC passed an incast whose senders were behind slower links, and so could not fill its port.
    pub fn incast_did_not_fill_port(&self, nic: usize) -> bool {
        let receiver = Element::Cable(nic, self.receiving_side());
        self.passes(Aspect::Shared, receiver)
            && self.best(Aspect::Shared, receiver) * CLEARLY_BETTER < self.bar(Aspect::Rate, receiver).limit
    }

    /// One queue pair has been seen to carry what this NIC should.
    pub fn one_queue_pair_fills(&self, nic: usize) -> bool {
        let rail = &self.expectations.rails[self.rail_of(nic)];
        rail.one_queue_pair[0] >= Some(rail.rate.clear)
    }

    /// Its slot, and its paths to its GPUs in a run on those.
    pub fn loopbacks(&self, nic: usize) -> impl Iterator<Item = Element> + use<> {
        schedule::loopbacks(self.fleet, nic, self.memory()).map(|flow| flow.element())
    }

    /// The path inside the host, to host memory or to a GPU, that the NIC's flows to other hosts use.
    pub fn inner(&self, nic: usize) -> Element {
        schedule::Flow::new(nic, nic, self.memory()).element()
    }

    /// Whether a flow to another host could tell anything of the NIC or of its partner.
    pub fn moves_data(&self, nic: usize) -> bool {
        let own = || self.of_nic(nic).map(|(_, flow)| flow).filter(|it| it.way == Way::Loopback && it.flow.gpu == 0);
        let works = |element| self.best(Aspect::Works, element) > 0.0;
        !self.is_unfit[nic]
            && (works(self.inner(nic)) || own().next().is_none() || self.lacks_loopback[self.rail_of(nic)])
    }
}
