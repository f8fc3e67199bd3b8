//! The stages of `check`: one node's survey and its loopbacks.

use std::rc::Rc;

use anyhow::Result;

use super::{Campaign, Testbed, check_choice_of_rails};
use crate::cluster::evidence::{Kind, Stage};
use crate::cluster::fleet::Fleet;
use crate::cluster::job;
use crate::cluster::journal::Journal;
use crate::cluster::judge::measurement::Symptom;
use crate::cluster::judge::rules::node;
use crate::cluster::limits::ClusterLimits;
use crate::cluster::schedule::{self, Flow, Round};
use crate::cluster::verdict::Paths;
use crate::plan::Test;

pub fn check_node(testbed: &mut dyn Testbed, journal: &mut Journal, limits: &ClusterLimits) -> Result<()> {
    testbed.survey(journal)?;
    journal.settle_op();
    check_choice_of_rails(journal)?;
    let settings = journal.evidence().settings.clone();
    job::check(&settings, crate::plan::PathOptions::default().timeout)?;
    let fleet = Fleet::of(journal.evidence());
    let wanted = vec![true; fleet.nics.len()];
    Campaign {
        testbed,
        journal,
        limits,
        settings,
        fleet,
        wanted,
        routes: Rc::default(),
        paths: Paths::Unknown,
        round: 0,
    }
    .check()
}

/// A prolog or a pod may have fewer CPUs than NICs, and a flow that waits for one reads slow.
pub(super) fn with_a_cpu_each(turns: Vec<Vec<Flow>>) -> Vec<Vec<Flow>> {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    turns.iter().flat_map(|flows| flows.chunks(cpus).map(Vec::from)).collect()
}

impl Campaign<'_> {
    fn check(&mut self) -> Result<()> {
        let all =
            (0..self.fleet.nics.len()).flat_map(|nic| schedule::loopbacks(&self.fleet, nic, self.settings.memory));
        let (gentle, mut flows): (Vec<Flow>, Vec<Flow>) = all.partition(|flow| self.fleet.nics[flow.from].is_in_use());
        let few_bytes = Round { tests: vec![Test::Lat], ..Round::new(Stage::Loopback, &self.settings, gentle) };
        self.run_round(few_bytes, "loopback of a few bytes")?;
        for on_host_memory in [true, false] {
            let due = flows.iter().filter(|flow| (flow.memory == Kind::Host) == on_host_memory);
            self.run_loopbacks("loopback", due.copied().collect())?;
            self.leave_out_what_stops(&mut flows);
        }
        self.confirm_loopbacks(flows)?;
        self.run_alone("loopback far under its port", node::loopbacks_to_confirm(&self.analysis()))
    }

    /// Each further try of a path that is dead or hangs would cost a timeout.
    fn leave_out_what_stops(&self, flows: &mut Vec<Flow>) {
        let graded = self.analysis().graded;
        let stops = |nic, memory, gpu| {
            graded.loopbacks_through(nic, memory, gpu).any(|it| it.broke_off() || it.shows(Symptom::Dead))
        };
        flows.retain(|flow| !stops(flow.from, Kind::Host, 0) && !stops(flow.from, flow.memory, flow.gpu));
    }
}
