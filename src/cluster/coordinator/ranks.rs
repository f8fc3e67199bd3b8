//! Taking many ranks through their steps together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Coordinator, INTERRUPT_TIMEOUT, START_TIMEOUT};
use crate::cluster::evidence::{Code, Failure};
use crate::cluster::journal::Journal;
use crate::cluster::protocol::{Order, Reply};
use crate::interrupt;
use crate::session::mesh::{Answer, RankPlan, Step};

/// Ranks are known by their places. When one fails, or the user interrupts, all are ended.
pub struct Ranks<'a> {
    coordinator: &'a mut Coordinator,
    journal: &'a mut Journal,
    /// By rank.
    hosts: Vec<usize>,
    pub failures: Vec<(usize, Failure)>,
    pub are_ended: bool,
}

/// By rank. After an end, those that had nothing to give have `None`.
pub type Answers = Vec<Option<Answer>>;

impl<'a> Ranks<'a> {
    pub fn new(coordinator: &'a mut Coordinator, journal: &'a mut Journal, hosts: Vec<usize>) -> Self {
        Self { coordinator, journal, hosts, failures: Vec::new(), are_ended: false }
    }

    pub fn announce(&self, title: &str) {
        self.coordinator.progress.begin(title);
    }

    pub fn open(&mut self, plans: impl Iterator<Item = RankPlan>) -> Result<Answers> {
        let orders = plans.enumerate().map(|(rank, plan)| Order::Open { rank, plan: Box::new(plan) });
        self.give(orders, START_TIMEOUT)
    }

    /// `steps` is by rank.
    pub fn take(&mut self, steps: impl IntoIterator<Item = Step>) -> Result<Answers> {
        let mut steps = steps.into_iter().peekable();
        let is_silent_work =
            matches!(steps.peek(), Some(Step::Create(_) | Step::Connect(_) | Step::Idle | Step::Check(_)));
        let orders = steps.enumerate().map(|(rank, step)| Order::Step { rank, step });
        self.give(orders, if is_silent_work { START_TIMEOUT } else { Duration::ZERO })
    }

    /// One moment, on the clock of each rank's host, by which all can have heard of it.
    pub fn start(&self) -> Vec<Duration> {
        let at = super::barrier_time(self.hosts.len());
        self.hosts.iter().map(|host| self.coordinator.clocks.on_host(*host, at)).collect()
    }

    /// A rank has failed when it is silent for the run's timeout and `allowance`.
    fn give(&mut self, orders: impl Iterator<Item = Order>, allowance: Duration) -> Result<Answers> {
        let mut answers: Answers = self.hosts.iter().map(|_| None).collect();
        if self.are_ended {
            return Ok(answers);
        }
        orders.zip(&self.hosts).for_each(|(order, host)| self.coordinator.links.send(*host, &order));
        let patience = self.coordinator.timeout + allowance;
        let mut heard: BTreeMap<usize, Instant> = (0..self.hosts.len()).map(|rank| (rank, Instant::now())).collect();
        self.coordinator.progress.expect(heard.len());
        while !heard.is_empty() {
            let now = Instant::now();
            for (_, reply) in self.coordinator.replies(self.journal)? {
                match reply {
                    Some(Reply::Answered { rank, answer: Answer::Working }) => {
                        heard.entry(rank).and_modify(|heard| *heard = now);
                    }
                    Some(Reply::Answered { rank, answer }) if heard.remove(&rank).is_some() => {
                        answers[rank] = Some(answer);
                        self.coordinator.progress.advance();
                    }
                    Some(Reply::Broken { flow, failure }) => self.failures.push((flow, failure)),
                    _ => {}
                }
            }
            let hung =
                Failure::new(Code::Other, format!("it hangs, and has said nothing for {} s", patience.as_secs()));
            let silent = heard.iter().filter(|(_, heard)| now.saturating_duration_since(**heard) > patience);
            self.failures.extend(silent.map(|(rank, _)| (*rank, hung.clone())));
            let is_lost = self.hosts.iter().any(|host| !self.coordinator.links.is_open(*host));
            if is_lost || !self.failures.is_empty() || interrupt::raised() {
                self.end(&mut answers)?;
                break;
            }
        }
        Ok(answers)
    }

    pub fn finish(&mut self) -> Result<()> {
        if self.are_ended { Ok(()) } else { self.end(&mut []) }
    }

    /// Takes what the ranks give as they stop. A host that has died is on record by the time that it returns.
    fn end(&mut self, answers: &mut [Option<Answer>]) -> Result<()> {
        self.are_ended = true;
        let links = &mut self.coordinator.links;
        let mut awaited: BTreeSet<usize> = self.hosts.iter().copied().filter(|host| links.is_open(*host)).collect();
        awaited.iter().for_each(|host| links.send(*host, &Order::End));
        let (began, patience) = (Instant::now(), START_TIMEOUT + self.coordinator.timeout);
        while !awaited.is_empty() && began.elapsed() < if interrupt::raised() { INTERRUPT_TIMEOUT } else { patience } {
            for (host, reply) in self.coordinator.replies(self.journal)? {
                match reply {
                    None | Some(Reply::Ended) => drop(awaited.remove(&host)),
                    Some(Reply::Answered { answer: Answer::Working, .. }) => {}
                    Some(Reply::Answered { rank, answer }) if rank < answers.len() => answers[rank] = Some(answer),
                    Some(Reply::Broken { flow, failure }) if !answers.is_empty() => self.failures.push((flow, failure)),
                    Some(_) => {}
                }
            }
        }
        Ok(())
    }
}
