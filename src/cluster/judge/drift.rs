//! The evidence that comes from holding a run against its baseline.

use super::rules::slower::Fall;
use crate::cluster::drift::EarlierNic;
use crate::cluster::survey::{SurveyedGpu, SurveyedPort};
use crate::cluster::verdict::{Cause, Grade};
use crate::fabric::graph::End;

#[derive(Clone, Debug)]
pub enum Drift<'a> {
    Slower(Fall<'a>),
    /// Most of the `all` NICs that were compared.
    AllSlower {
        typical: Fall<'a>,
        all: usize,
    },
    LinksSlower {
        then: f64,
        now: f64,
    },
    /// `now` is its port, if that is still there and no longer taken for the fabric.
    NicGone {
        then: &'a EarlierNic,
        now: Option<&'a SurveyedPort>,
    },
    GpuGone {
        then: Option<&'a SurveyedGpu>,
        had: usize,
        has: usize,
    },
    NewHost,
    NewNic,
    NewGpus {
        had: usize,
        has: usize,
    },
    /// `what` is a serial or a GUID.
    Replaced {
        what: &'static str,
        then: &'a str,
        now: &'a str,
    },
    GpuReplaced {
        then: &'a SurveyedGpu,
        now: &'a SurveyedGpu,
    },
    /// From this port of a switch.
    Moved {
        switch: &'a str,
        port: &'a str,
    },
    /// This cable between switches is gone, or leads elsewhere.
    Recabled(&'a [End; 2]),
    /// A fact's name and its two values. The hosts and the count of NICs are given where it is of several.
    Changed {
        change: [String; 3],
        hosts: Vec<usize>,
        nics: usize,
    },
    /// The baseline had these flags, so nothing is compared.
    OtherSettings(Vec<String>),
    OtherHosts,
}

impl Drift<'_> {
    pub fn cause(&self, grade: Grade) -> Cause {
        match self {
            Drift::NicGone { now: Some(port), .. } if grade == Grade::Fail => {
                if port.link.is_active() {
                    Cause::Degraded
                } else {
                    Cause::Down
                }
            }
            Drift::NicGone { .. } | Drift::GpuGone { .. } => Cause::Missing,
            Drift::Recabled(_) if grade == Grade::Fail => Cause::Down,
            Drift::OtherSettings(_) | Drift::OtherHosts => Cause::Setting,
            _ => Cause::Changed,
        }
    }
}
