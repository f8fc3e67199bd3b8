//! What is held against a part: the measurements that missed their limits, and what they prove.

use std::collections::{HashMap, HashSet};

use super::element::Element;
use super::expectations::Bar;
use super::graded::Aspect;
use crate::evidence::Disturbance;

/// A flow, or a sum of flows, that fell short.
#[derive(Clone)]
pub struct Miss {
    /// The slowest flow of a sum comes first.
    pub flows: Vec<usize>,
    pub figure: f64,
    pub bar: Bar,
    pub candidates: Vec<Element>,
    /// Nothing but its parts can be the cause.
    pub is_valid: bool,
    pub disturbed: Option<Disturbance>,
    /// The flows over its links show that others share them.
    pub is_beside_traffic: bool,
    /// It repeated an earlier one with nothing in its way.
    pub is_a_repeat: bool,
    /// It did so in as little company as another repeat could have.
    pub is_final: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Its misses prove nothing yet.
    Open,
    /// Other traffic crosses it.
    Shared,
    /// It is slow each time, on paths that cannot be followed, and NICs that are not in the run may be why.
    MayBeShared,
    /// It meets its limit, and is under its like.
    Marginal,
    Failed,
}

/// One part that fell short, or several that the measurements do not tell apart.
pub struct Suspect {
    pub aspect: Aspect,
    pub candidates: Vec<Element>,
    pub misses: Vec<Miss>,
    pub standing: Standing,
    /// Another repeat would not change its standing.
    pub is_settled: bool,
}

/// All that is known against any part in one aspect.
#[derive(Default)]
pub struct Trial {
    pub suspects: Vec<Suspect>,
    pub(super) by_element: HashMap<Element, usize>,
    /// The flows that other traffic held back.
    pub beside_traffic: Vec<usize>,
    /// The rails on which flows on unknown paths fall short between NICs that are fine.
    pub uneven_rails: HashSet<usize>,
}

impl Trial {
    pub fn of(&self, element: Element) -> Option<&Suspect> {
        self.by_element.get(&element).map(|index| &self.suspects[*index])
    }
}

impl Miss {
    pub fn fails(&self) -> bool {
        self.figure < self.bar.limit
    }
}

impl Suspect {
    /// The valid miss in the middle, or any if none is valid.
    pub fn typical(&self) -> &Miss {
        let has_valid = self.misses.iter().any(|miss| miss.is_valid);
        let mut misses = Vec::from_iter(self.misses.iter().filter(|miss| miss.is_valid == has_valid));
        misses.sort_by(|a, b| a.figure.total_cmp(&b.figure));
        misses[(misses.len() - 1) / 2]
    }
}
