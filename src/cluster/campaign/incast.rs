//! The stage in which several senders meet at one receiver, which no pair of hosts can stand in for.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::Campaign;
use crate::cluster::evidence::Stage;
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::rules::incast;
use crate::cluster::schedule::{self, Flow, INCAST_GROUP, Round, even_groups};
use crate::cluster::uplinks;
use crate::plan::Op;

/// A receiver and two senders.
const SMALLEST_GROUP: usize = 3;
/// If flow control is wrong everywhere, a sample shows it.
const MOST_REPEATS: usize = 6;

#[derive(Clone)]
struct Incast {
    receiver: usize,
    senders: Vec<usize>,
}

/// `nics` in groups, and those that make up none.
fn grouped(nics: &[usize]) -> (Vec<Vec<usize>>, &[usize]) {
    match nics.len() {
        ..SMALLEST_GROUP => (Vec::new(), nics),
        count if count < 2 * SMALLEST_GROUP => (vec![nics.into()], &[]),
        _ => (even_groups(nics, INCAST_GROUP).map(Vec::from).collect(), &[]),
    }
}

/// Rounds of disjoint groups, in which each of a rail's `nics` receives once. Groups keep to one leaf where they can.
fn rounds_of_rail(graded: &Graded, nics: &[usize]) -> Vec<Vec<Incast>> {
    let mut by_leaf: BTreeMap<Option<usize>, Vec<usize>> = BTreeMap::new();
    nics.iter().for_each(|nic| by_leaf.entry(graded.wiring.leaf(*nic)).or_default().push(*nic));
    let (mut groups, mut scattered) = (Vec::new(), Vec::new());
    for (whole, rest) in by_leaf.values().map(|nics| grouped(nics)) {
        groups.extend(whole);
        scattered.extend(rest);
    }
    let (whole, rest) = grouped(&scattered);
    groups.extend(whole);
    let turn = |group: &[usize], place: usize| {
        let receiver = *group.get(place)?;
        Some(Incast { receiver, senders: group.iter().copied().filter(|nic| *nic != receiver).collect() })
    };
    let most = groups.iter().map(Vec::len).max().unwrap_or(0);
    let mut rounds: Vec<Vec<Incast>> =
        (0..most).map(|place| groups.iter().filter_map(|group| turn(group, place)).collect()).collect();
    rounds.extend(groups.first().into_iter().flat_map(|group| {
        rest.iter().map(|nic| vec![Incast { receiver: *nic, senders: group[..SMALLEST_GROUP].into() }])
    }));
    rounds
}

impl Campaign<'_> {
    pub(super) fn incast(&mut self) -> Result<()> {
        if !self.settings.has_incast() {
            return Ok(());
        }
        let analysis = self.analysis();
        let sound = self.sound_nics(&analysis);
        let mut rounds: Vec<Vec<Incast>> = Vec::new();
        for rail in &self.fleet.rails {
            let own =
                rounds_of_rail(&analysis.graded, &Vec::from_iter(rail.nics.iter().copied().filter(|nic| sound[*nic])));
            rounds.resize(rounds.len().max(own.len()), Vec::new());
            rounds
                .iter_mut()
                .zip(own)
                .for_each(|(round, own)| round.extend(own.into_iter().filter(|it| self.wanted[it.receiver])));
        }
        let planned: HashMap<usize, Incast> = rounds.iter().flatten().map(|it| (it.receiver, it.clone())).collect();
        let rounds: Vec<_> = rounds.iter().flat_map(|round| self.in_turns(round)).collect();
        for (round, number) in rounds.iter().zip(1..) {
            self.run_incasts(Stage::Incast, round, &format!("incast, round {number} of {}", rounds.len()))?;
        }

        let graded = self.analysis().graded;
        let suspects =
            incast::suspects(&graded).into_iter().filter_map(|(receiver, _)| planned.get(&receiver).cloned());
        // A group that may cross links between switches has the whole fabric to itself.
        let (near, far): (Vec<_>, Vec<_>) =
            suspects.partition(|it| it.senders.iter().all(|nic| graded.wiring.share_no_link(*nic, it.receiver)));
        let near = schedule::pack(near, |it| {
            Vec::from_iter(it.senders.iter().chain([&it.receiver]).map(|nic| graded.host_of(*nic)))
        });
        let repeats: Vec<_> =
            near.into_iter().take(MOST_REPEATS).chain(far.into_iter().take(MOST_REPEATS).map(|it| vec![it])).collect();
        for repeat in repeats {
            self.run_incasts(Stage::IncastAlone, &repeat, "incasts that fell short, with nothing else on their paths")?;
            // If one sender's own path is thin or dead, it is as slow by itself, and the receiver is cleared.
            let still: HashMap<usize, usize> = incast::suspects(&self.analysis().graded).into_iter().collect();
            let single =
                repeat.iter().filter_map(|it| Some(Incast { senders: vec![*still.get(&it.receiver)?], ..*it }));
            self.run_incasts(Stage::IncastAlone, &single.collect::<Vec<_>>(), "the same receivers with one sender")?;
        }
        Ok(())
    }

    /// Receivers that would fill a PCIe link that they share take turns.
    fn in_turns(&self, round: &[Incast]) -> Vec<Vec<Incast>> {
        let by_receiver: HashMap<usize, &Incast> = round.iter().map(|it| (it.receiver, it)).collect();
        let flows = round.iter().map(|it| Flow::new(it.senders[0], it.receiver, self.settings.memory)).collect();
        let turns = uplinks::in_turns(&self.fleet, flows, self.settings.traffic.bidir);
        turns.iter().map(|flows| flows.iter().map(|flow| by_receiver[&flow.to].clone()).collect()).collect()
    }

    fn run_incasts(&mut self, stage: Stage, incasts: &[Incast], title: &str) -> Result<()> {
        let flow = |sender: usize, receiver: usize| match self.settings.op() {
            Op::Read => Flow::new(receiver, sender, self.settings.memory),
            _ => Flow::new(sender, receiver, self.settings.memory),
        };
        let is_whole = |it: &&Incast| it.senders.iter().chain([&it.receiver]).all(|nic| self.is_available(*nic));
        let flows: Vec<Flow> = incasts
            .iter()
            .filter(is_whole)
            .flat_map(|it| it.senders.iter().map(|sender| flow(*sender, it.receiver)))
            .collect();
        if flows.is_empty() {
            return Ok(());
        }
        self.round += 1;
        let round = Round {
            paths: vec![None; flows.len()],
            number: self.round,
            ..Round::of_incast(stage, &self.settings, flows)
        };
        self.testbed.run(&self.fleet, &round, title, self.journal)
    }
}
