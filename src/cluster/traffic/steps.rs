//! The steps of a pattern: connect, stream, check, and time its rounds.

use std::time::Duration;

use anyhow::Result;

use super::Plan;
use super::links::Mesh;
use super::pattern::Exchange;
use super::result::{NicCounters, PlacedProbe, TrafficResult};
use crate::cluster::coordinator::ranks::Ranks;
use crate::cluster::evidence::{Code, Failure, NicId};
use crate::cluster::hosts;
use crate::cluster::settings::duration;
use crate::measure::mesh::Window;
use crate::plan::Verify;
use crate::session::mesh::{Answer, LinkPlan, Purpose, RankPlan, Step};
use crate::text::natural_key;
use crate::time::Timestamp;

const USUAL_INTERVAL: Duration = Duration::from_millis(100);
/// Unless a count is given, as many rounds are run as fit the duration, up to this.
const MOST_USUAL_ROUNDS: u32 = 1000;
/// A sender that lost its CPU for this share of the time may have let its queues drain.
const OFF_CPU_SHARE: f64 = 0.05;

pub struct Steps<'a> {
    pub ranks: Ranks<'a>,
    pub mesh: &'a Mesh<'a>,
    /// By rank.
    pub ids: &'a [&'a NicId],
    pub plan: &'a Plan,
    pub result: &'a mut TrafficResult,
}

/// By flow, what has been posted on each queue pair. One that failed has nothing.
type Posted = Vec<Option<Vec<u64>>>;

impl Steps<'_> {
    /// Says whether all ranks are connected.
    pub fn connect(&mut self, plans: impl Iterator<Item = RankPlan>) -> Result<bool> {
        let mesh = self.mesh;
        let opened = self.ranks.open(plans)?.into_iter().map(|answer| match answer {
            Some(Answer::Opened(introduction)) => Some(introduction),
            _ => None,
        });
        let Some(introductions) = opened.collect::<Option<Vec<_>>>() else { return Ok(false) };
        // Memory that is used again must not hold the pattern that this run expects.
        let seed = getrandom::u64()?;
        let side = |link: usize, rank: usize| usize::from(mesh.links[link].ends[1] == rank);
        let plan = |link: usize, rank: usize| LinkPlan {
            purpose: mesh.links[link].purpose,
            posts: side(link, rank) == 0,
            peer: introductions[mesh.links[link].ends[1 - side(link, rank)]].clone(),
            sweep: mesh.sweep(link),
            seed: seed.wrapping_add(2 * link as u64),
        };
        let by_rank = || mesh.of_rank.iter().enumerate();
        let created = self
            .ranks
            .take(by_rank().map(|(rank, links)| Step::Create(links.iter().map(|link| plan(*link, rank)).collect())))?;
        let mut addresses: Vec<[Option<_>; 2]> = mesh.links.iter().map(|_| [None, None]).collect();
        for ((rank, links), answer) in by_rank().zip(created) {
            let Some(Answer::Created(own)) = answer else { return Ok(false) };
            links.iter().zip(own).for_each(|(link, address)| addresses[*link][side(*link, rank)] = Some(address));
        }
        let theirs = |(rank, links): (usize, &Vec<usize>)| {
            Step::Connect(links.iter().filter_map(|link| addresses[*link][1 - side(*link, rank)].take()).collect())
        };
        for (id, answer) in self.ids.iter().zip(self.ranks.take(by_rank().map(theirs))?) {
            let Some(Answer::Connected { emulated, warnings }) = answer else { return Ok(false) };
            self.result.emulated = self.result.emulated.take().or(emulated);
            self.result.notes.extend(warnings.iter().map(|warning| format!("{id}: {warning}")));
        }
        if self.plan.probe.is_some() {
            self.ranks.take(by_rank().map(|_| Step::Idle))?;
        }
        Ok(!self.ranks.are_ended)
    }

    /// Gives the longest that a queue pair waited for a completion.
    fn warm_up(&mut self) -> Result<Duration> {
        let steps =
            self.ranks.start().into_iter().map(|at| Step::Stream { at, window: Window::WARM_UP, probes: false });
        let (mut all_posted, mut longest_wait) = (vec![None; self.result.flows.len()], Duration::ZERO);
        for (rank, answer) in self.ranks.take(steps)?.into_iter().enumerate() {
            let Some(Answer::Streamed { streamed, posted, .. }) = answer else { continue };
            for ((place, rate), posted) in self.mesh.posted_by(rank).zip(streamed.rates).zip(posted) {
                all_posted[place] = rate.error.is_none().then_some(posted);
                self.result.flows[place].error = rate.error;
            }
            longest_wait = longest_wait.max(streamed.longest_wait);
        }
        self.check(&all_posted).map(|()| longest_wait)
    }

    pub fn stream(&mut self) -> Result<()> {
        let longest_wait = self.warm_up()?;
        // Only damage is kept of the warm-up's check.
        self.result.flows.iter_mut().for_each(|flow| _ = flow.verified.take_if(|is_intact| *is_intact));
        let settings = &self.result.settings;
        let interval = settings.traffic.min_dip_seconds.map_or(USUAL_INTERVAL, duration);
        let window = Window::new(duration(settings.seconds), interval, longest_wait);
        self.result.flows_started = Some(Timestamp::now());
        let steps = self.ranks.start().into_iter().map(|at| Step::Stream { at, window, probes: true });
        let answers = self.ranks.take(steps)?;
        self.result.cut_short = self.ranks.are_ended;
        let mut all_posted: Posted = vec![None; self.result.flows.len()];
        let mut held_up = Vec::new();
        for (rank, answer) in answers.into_iter().enumerate() {
            let Some(Answer::Streamed { streamed, posted, probe, counters }) = answer else { continue };
            for ((place, rate), posted) in self.mesh.posted_by(rank).zip(streamed.rates).zip(posted) {
                all_posted[place] = rate.error.is_none().then_some(posted);
                let flow = &mut self.result.flows[place];
                (flow.gbps, flow.worst_interval_gbps) = (rate.gbps, rate.worst_interval_gbps);
                flow.error = flow.error.take().or(rate.error);
            }
            let nic = self.ids[rank].clone();
            held_up.extend((streamed.off_cpu_share > OFF_CPU_SHARE).then_some(&self.ids[rank].host[..]));
            let probed = self.mesh.of_rank[rank]
                .iter()
                .map(|link| &self.mesh.links[*link])
                .find(|link| link.purpose == Purpose::Probe && link.ends[0] == rank);
            let probe = probe.zip(probed).map(|(figures, link)| PlacedProbe {
                from: nic.clone(),
                to: self.ids[link.ends[1]].clone(),
                figures: *figures,
            });
            let ratio = |probe: &PlacedProbe| probe.figures.p50_ratio.unwrap_or(f64::INFINITY);
            self.result.probe =
                self.result.probe.take().into_iter().chain(probe).max_by(|a, b| ratio(a).total_cmp(&ratio(b)));
            self.result
                .counters
                .extend((!counters.rose.is_empty()).then_some(NicCounters { nic, rose: counters.rose }));
        }
        if !held_up.is_empty() {
            held_up.sort_by_cached_key(|host| natural_key(host));
            held_up.dedup();
            let hosts = hosts::compress(held_up);
            self.result
                .notes
                .push(format!("senders on {hosts} lost their CPUs at times, which may have lowered their flows"));
        }
        self.check(&all_posted)
    }

    fn check(&mut self, posted: &Posted) -> Result<()> {
        if self.result.settings.traffic.verify == Some(Verify::Off) || self.ranks.are_ended {
            return Ok(());
        }
        let mesh = self.mesh;
        let steps =
            (0..self.ids.len()).map(|rank| Step::Check(mesh.flows_of(rank).map(|flow| posted[flow].clone()).collect()));
        for (rank, answer) in self.ranks.take(steps)?.into_iter().enumerate() {
            let Some(Answer::Checked(mismatches)) = answer else { continue };
            for (place, mismatch) in mesh.flows_of(rank).zip(mismatches).filter(|(place, _)| posted[*place].is_some()) {
                let flow = &mut self.result.flows[place];
                if flow.to == *self.ids[rank] && flow.verified != Some(false) {
                    flow.verified = Some(mismatch.is_none());
                    flow.error = mismatch.map(|message| Failure::new(Code::Mismatch, message));
                }
            }
        }
        Ok(())
    }

    /// The slowest rank's nanoseconds for each round, unless the ranks were ended.
    pub fn time(&mut self, exchange: &Exchange) -> Result<Option<Vec<u64>>> {
        let Some((first, _)) = self.rounds(exchange, 1)? else { return Ok(None) };
        let fitting = (self.result.settings.seconds * 1e9 / first[0] as f64) as u32;
        let count = self.plan.rounds.unwrap_or(fitting.clamp(1, MOST_USUAL_ROUNDS));
        self.result.flows_started.get_or_insert(Timestamp::now());
        let Some((times, posted)) = self.rounds(exchange, count)? else { return Ok(None) };
        self.check(&posted).map(|()| Some(times))
    }

    fn rounds(&mut self, exchange: &Exchange, count: u32) -> Result<Option<(Vec<u64>, Posted)>> {
        let mesh = self.mesh;
        let amounts = |rank: usize| mesh.flows_of(rank).map(|flow| exchange.amounts[flow]).collect();
        let answers =
            self.ranks.take((0..self.ids.len()).map(|rank| Step::Rounds { amounts: amounts(rank), count }))?;
        let (mut slowest, mut all_posted) = (vec![0; count as usize], vec![None; exchange.amounts.len()]);
        for (rank, answer) in answers.into_iter().enumerate() {
            let Some(Answer::Timed { nanoseconds, posted }) = answer else { return Ok(None) };
            slowest.iter_mut().zip(nanoseconds).for_each(|(slowest, own)| *slowest = own.max(*slowest));
            mesh.posted_by(rank).zip(posted).for_each(|(flow, posted)| all_posted[flow] = Some(posted));
        }
        Ok(Some((slowest, all_posted)))
    }
}
