//! Findings that open and close by themselves. A part has one at a time, however often it comes and goes.

use std::collections::BTreeSet;
use std::time::Duration;

use base::text::count;
use base::time::Timestamp;
use fabric::graph::End;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::symptoms::{SignKind, Symptom};
use crate::case::Case;
use crate::evidence::{Evidence, NicId, Side};
use crate::findings::finding;
use crate::fleet::Fleet;
use crate::limits::ClusterLimits;
use crate::proof::{Element, Ledger};
use crate::verdict::{Cause, Finding, Paths};
use crate::wiring::Wiring;

/// A part must be good for this long before its finding closes, and twice as long for each time that it has come back.
const HOLD: Duration = Duration::from_secs(20);
/// The same where only counters show the fault, which are quiet between its bouts.
const HOLD_OF_COUNTERS: Duration = Duration::from_secs(90);
/// It is also how soon after closing a finding opens again, in place of a new one.
const LONGEST_HOLD: Duration = Duration::from_secs(600);
const MOST_CLOSED: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct WatchFinding {
    #[serde(flatten)]
    pub finding: Finding,
    /// In RFC 3339.
    #[schemars(with = "String")]
    pub opened: Timestamp,
    /// Null while it is open.
    #[schemars(with = "Option<String>")]
    pub closed: Option<Timestamp>,
    /// How often its part has gone bad.
    pub times: u32,
    /// What must clear before it closes.
    pub signs: Vec<Sign>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sign {
    pub kind: SignKind,
    parts: Vec<PartName>,
    pub is_open: bool,
    /// The share of the probes that were lost, if that is its kind.
    pub lost_share: f64,
    /// The rate that it fell short of, if that is its kind. It clears against no lower one.
    pub expected_gbps: Option<f64>,
    /// What is said while it is the gravest that is open.
    finding: Finding,
    /// Its parts, as far as the present fabric has them.
    #[serde(skip)]
    pub elements: Vec<Element>,
    /// Since when it has not shown, and how much of a proof that is.
    #[serde(skip)]
    good: Option<(Timestamp, f64)>,
}

/// An element, by names that outlast a restart.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum PartName {
    Cable(NicId, Side),
    Link([End; 2]),
    Uplinks(End, Side),
    Rail(Option<String>),
}

pub enum Seen {
    Bad,
    /// It is good, and these add up to a proof at 1.
    Good(f64),
}

impl PartName {
    fn of(element: Element, fleet: &Fleet, wiring: &Wiring) -> Self {
        match element {
            Element::Cable(nic, side) => Self::Cable((*fleet.nics[nic].id).clone(), side),
            Element::Link(crossing) => Self::Link(wiring.graph.ends(crossing)),
            Element::Uplinks(leaf, side) => Self::Uplinks(wiring.graph.whole(leaf), side),
            Element::Rail(rail) => Self::Rail(Some(fleet.rails[rail].label.clone())),
            _ => Self::Rail(None),
        }
    }

    fn elements(&self, fleet: &Fleet, wiring: &Wiring) -> Vec<Element> {
        let (graph, switch) = (wiring.graph, wiring.switch_finder());
        match self {
            Self::Cable(id, side) => Vec::from_iter(fleet.find(id).map(|nic| Element::Cable(nic, *side))),
            Self::Uplinks(end, side) => Vec::from_iter(switch(end).map(|leaf| Element::Uplinks(leaf, *side))),
            Self::Rail(None) => vec![Element::BetweenRails],
            Self::Rail(Some(label)) => {
                Vec::from_iter(fleet.rails.iter().position(|it| it.label == *label).map(Element::Rail))
            }
            // A link that was known only by its switches may be any between them.
            Self::Link([near, far]) => {
                let [from, to] = [near, far].map(&switch);
                let is_it = |own: &End, other: End| own.address.is_none() && own.port.is_none() || own.matches(&other);
                let exits = graph.crossings().filter(|it| Some(graph.near(*it).switch) == from);
                let exits = exits.filter(|it| *far == End::default() || Some(graph.far(*it).switch) == to);
                let exits =
                    exits.filter(|it| is_it(near, graph.end(graph.near(*it))) && is_it(far, graph.end(graph.far(*it))));
                exits.map(Element::Link).collect()
            }
        }
    }
}

fn parts(elements: &[Element]) -> BTreeSet<Element> {
    elements.iter().map(|it| it.part()).collect()
}

impl WatchFinding {
    pub fn is_open(&self) -> bool {
        self.closed.is_none()
    }

    fn may_reopen(&self, now: Timestamp) -> bool {
        self.closed.is_none_or(|closed| now.since(closed) < LONGEST_HOLD)
    }
}

pub struct Episodes<'a> {
    evidence: &'a Evidence,
    fleet: &'a Fleet,
    wiring: &'a Wiring<'a>,
    /// In the order in which they opened.
    pub all: Vec<WatchFinding>,
    /// Those that have opened, closed or changed, until the caller takes them.
    pub changed: Vec<WatchFinding>,
}

impl<'a> Episodes<'a> {
    /// It carries on with `earlier` findings. That of a host which is no longer watched could never close, and is dropped.
    pub fn new(
        (evidence, fleet, wiring): (&'a Evidence, &'a Fleet, &'a Wiring<'a>),
        mut earlier: Vec<WatchFinding>,
        now: Timestamp,
    ) -> Self {
        earlier.retain(|it| {
            it.finding.host.as_ref().is_none_or(|name| evidence.hosts.iter().any(|host| host.name == *name))
        });
        for episode in &mut earlier {
            let is_current = episode.may_reopen(now);
            for sign in &mut episode.signs {
                let named = sign.parts.iter().filter(|_| is_current);
                (sign.elements, sign.good) = (named.flat_map(|it| it.elements(fleet, wiring)).collect(), None);
            }
        }
        Self { evidence, fleet, wiring, all: earlier, changed: Vec::new() }
    }

    pub fn open_signs(&self) -> impl Iterator<Item = &Sign> {
        self.all.iter().filter(|it| it.is_open()).flat_map(|it| &it.signs).filter(|sign| sign.is_open)
    }

    /// Each symptom is proved to be of one of its elements.
    pub fn raise(&mut self, now: Timestamp, symptoms: Vec<(Vec<Element>, Symptom)>) {
        if symptoms.is_empty() {
            return;
        }
        let limits = ClusterLimits::default();
        let ledger = Ledger::new(self.fleet, self.evidence, &limits, Paths::Fixed);
        let case = Case::of(&ledger, Vec::new());
        symptoms.into_iter().for_each(|(elements, symptom)| self.raise_one(&case, now, elements, &symptom));
    }

    fn raise_one(&mut self, case: &Case, now: Timestamp, elements: Vec<Element>, symptom: &Symptom) {
        let (kind, own) = (symptom.kind(), parts(&elements));
        let is_of_it =
            |it: &WatchFinding| it.may_reopen(now) && it.signs.iter().any(|sign| parts(&sign.elements) == own);
        let known = self.all.iter().rposition(is_of_it);
        let open = || known.iter().flat_map(|place| &self.all[*place].signs).filter(|sign| sign.is_open);
        let is_both_ways = open().any(|sign| sign.kind == kind && sign.elements != elements);
        let is_the_gravest = open().all(|sign| sign.kind >= kind);
        let mut found = Finding { time: Some(now), ..finding(case, &symptom.claim(case, &elements, is_both_ways)) };
        let place = known.unwrap_or_else(|| {
            self.all.push(WatchFinding {
                finding: found.clone(),
                opened: now,
                closed: None,
                times: 1,
                signs: Vec::new(),
            });
            self.all.len() - 1
        });
        let episode = &mut self.all[place];
        episode.times += u32::from(episode.closed.take().is_some());
        if episode.times > 1 {
            found.cause = Some(Cause::Flapping);
            found.evidence += &format!("; it has gone bad {}", count(episode.times as usize, "time"));
        }
        episode.signs.retain(|sign| (sign.kind, &sign.elements) != (kind, &elements));
        episode.signs.push(Sign {
            kind,
            parts: elements.iter().map(|it| PartName::of(*it, self.fleet, self.wiring)).collect(),
            is_open: true,
            lost_share: if let Symptom::Loss(losses, _) = symptom { losses.share() } else { 0.0 },
            expected_gbps: match symptom {
                Symptom::Slow { expected, .. } | Symptom::Degraded { usual: expected, .. } => Some(*expected),
                _ => None,
            },
            finding: found.clone(),
            elements,
            good: None,
        });
        if is_the_gravest {
            episode.finding = found;
            self.changed.retain(|it| {
                (it.opened, it.times, parts(&it.signs[0].elements)) != (episode.opened, episode.times, own.clone())
            });
            self.changed.push(episode.clone());
        }
    }

    /// Takes in what has been seen of each open sign, and closes the findings that have none left. It says whether a sign
    /// has cleared.
    pub fn observe(&mut self, now: Timestamp, mut seen: impl FnMut(&Sign) -> Option<Seen>) -> bool {
        let mut has_cleared = false;
        for episode in self.all.iter_mut().filter(|it| it.is_open()) {
            for sign in episode.signs.iter_mut().filter(|sign| sign.is_open) {
                let Some(seen) = seen(sign) else { continue };
                let (since, proof) = sign.good.unwrap_or((now, 0.0));
                sign.good = if let Seen::Good(more) = seen { Some((since, proof + more)) } else { None };
                let hold =
                    if matches!(sign.kind, SignKind::Flaps | SignKind::LinkErrors) { HOLD_OF_COUNTERS } else { HOLD };
                let hold = LONGEST_HOLD.min(hold * (1 << episode.times.clamp(1, 8)) / 2);
                sign.is_open = !sign.good.is_some_and(|(since, proof)| proof >= 1.0 && now.since(since) >= hold);
                has_cleared |= !sign.is_open;
            }
            match episode.signs.iter().rev().filter(|sign| sign.is_open).min_by_key(|sign| sign.kind) {
                Some(gravest) if gravest.finding == episode.finding => continue,
                Some(gravest) => episode.finding = gravest.finding.clone(),
                None => episode.closed = Some(now),
            }
            self.changed.push(episode.clone());
        }
        let mut excess = if has_cleared {
            self.all.iter().filter(|it| !it.is_open()).count().saturating_sub(MOST_CLOSED)
        } else {
            0
        };
        self.all.retain(|it| it.is_open() || excess.checked_sub(1).map(|left| excess = left).is_none());
        has_cleared
    }
}
