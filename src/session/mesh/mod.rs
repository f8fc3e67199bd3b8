//! A rank: one NIC with flows to many peers, all on one thread. A coordinator carries what the ranks tell each other.

mod connect;
mod steps;

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::endpoint::Endpoint;
use super::monitor::PortMonitor;
use super::row::probe::Prober;
use crate::failure::{Failure, fail};
use crate::machine::cpus;
use crate::machine::pairing::PairMap;
use crate::measure::clock::Clock;
use crate::measure::mesh::rounds::{self, Amount, Barrier};
use crate::measure::mesh::{self, Pulse, Sender, Window};
use crate::measure::payload::Payload;
use crate::measure::stop::{LoopContext, StopSignal};
use crate::measure::verify::Counts;
use crate::measure::workers::Workers;
use crate::plan::{Role, RowPlan, Verify};
use crate::time::monotonic;
use crate::transport::rdma::RdmaQueues;
use connect::{Link, Opened, ended};
pub use steps::{Answer, Introduction, LinkPlan, Purpose, RankPlan, Step};

/// A quarter of the shortest timeout.
const HEARTBEAT: Duration = Duration::from_millis(250);

struct Rank<'a> {
    /// Of the flows that it posts to.
    senders: Vec<Sender<RdmaQueues>>,
    barrier: Barrier<RdmaQueues>,
    prober: Option<Prober<'a, RdmaQueues>>,
    /// The probe's own, so that its failure stops no flow.
    probe_stop: &'a StopSignal,
    /// The ends that only their NIC serves.
    _targets: Vec<RdmaQueues>,
    flows: Vec<FlowEnd>,
    endpoint: &'a Endpoint,
    monitor: PortMonitor,
}

struct FlowEnd {
    row: RowPlan,
    posts: bool,
    needs_flush: bool,
    payload: Payload,
    /// Until the last check.
    counts: Counts,
}

/// Answers each of `steps` until there are no more.
pub fn run(
    plan: RankPlan,
    pairs: &PairMap,
    steps: &Receiver<Step>,
    stop: &StopSignal,
    answer: &dyn Fn(Answer),
) -> Result<()> {
    let opened = Opened::new(&plan.placement, plan.options, pairs)?;
    let (offer, pkeys) = opened.offer()?;
    answer(Answer::Opened(Introduction { offer, pkeys }));
    let Ok(Step::Create(plans)) = steps.recv() else { return Ok(()) };
    let (endpoint, links) = opened.connect(plans, stop, |own| {
        answer(Answer::Created(own.into_iter().map(Into::into).collect()));
        let Ok(Step::Connect(theirs)) = steps.recv() else { return Err(ended()) };
        Ok(theirs.into_iter().map(Into::into).collect())
    })?;
    let probe_stop = StopSignal::default();
    let mut rank = Rank::new(&endpoint, links, &probe_stop);
    cpus::pin(endpoint.claim.cpus[0])?;
    answer(Answer::Connected { emulated: endpoint.end.emulated.clone(), warnings: endpoint.warnings.clone() });
    let mut beat = Instant::now();
    let mut pulse = || {
        if beat.elapsed() > HEARTBEAT {
            beat = Instant::now();
            answer(Answer::Working);
        }
        stop.check()
    };
    for step in steps {
        answer(rank.take(step, &mut pulse)?);
    }
    Ok(())
}

impl<'a> Rank<'a> {
    fn new(endpoint: &'a Endpoint, links: Vec<Link>, stop: &'a StopSignal) -> Self {
        let timeout = endpoint.options.timeout;
        let (mut senders, mut flows, mut targets, mut prober) = (Vec::new(), Vec::new(), Vec::new(), None);
        let (mut to_tell, mut to_hear) = (Vec::new(), Vec::new());
        for Link { purpose, role, row, needs_flush, payload, queues, granted } in links {
            match (purpose, role) {
                (Purpose::Barrier, Role::Client) => to_tell.push(queues),
                (Purpose::Barrier, Role::Server) => to_hear.push(queues),
                (Purpose::Probe, Role::Client) => {
                    let context = LoopContext { clock: Clock::get(), stop, timeout, shares_cpu: false, sleeps: false };
                    let cpus = &endpoint.claim.cpus;
                    let workers = Workers::new(vec![queues], row, &cpus[cpus.len() - 1..], context);
                    prober = Some(Prober::new(workers, payload, granted));
                }
                (Purpose::Probe, Role::Server) => targets.push(queues),
                (Purpose::Flow, _) => {
                    let posts = role == Role::Client;
                    if posts {
                        senders.push(Sender::new(queues, row, timeout))
                    } else {
                        targets.push(queues)
                    }
                    flows.push(FlowEnd { row, posts, needs_flush, payload, counts: Counts::none(&row) });
                }
            }
        }
        let barrier = Barrier::new(to_tell.into_iter().zip(to_hear).collect(), timeout);
        Self {
            senders,
            barrier,
            prober,
            probe_stop: stop,
            _targets: targets,
            flows,
            endpoint,
            monitor: PortMonitor::start(endpoint),
        }
    }

    fn take(&mut self, step: Step, pulse: Pulse) -> Result<Answer> {
        match step {
            Step::Idle => self.prober.as_mut().map_or(Ok(()), Prober::measure_idle).map(|()| Answer::Idled),
            Step::Stream { at, window, probes } => self.stream(at, window, probes, pulse),
            Step::Rounds { amounts, count } => self.time_rounds(&amounts, count, pulse),
            Step::Check(posted) => {
                let check = |(flow, posted): (&mut FlowEnd, _)| pulse().and_then(|()| flow.check(posted));
                self.flows.iter_mut().zip(posted).map(check).collect::<Result<_>>().map(Answer::Checked)
            }
            Step::Create(_) | Step::Connect(_) => fail!(Protocol, "it is connected already"),
        }
    }

    /// A stream that is stopped still gives what it has measured.
    fn stream(&mut self, at: Duration, window: Window, probes: bool, pulse: Pulse) -> Result<Answer> {
        std::thread::sleep(at.saturating_sub(monotonic()));
        let began = Instant::now() - monotonic().saturating_sub(at);
        let mut load = || {
            let outcome = mesh::stream(&mut self.senders, began, window, pulse);
            if began.elapsed() < window.until_end() {
                self.probe_stop.raise_alarm();
            }
            outcome
        };
        let (mut streamed, outcome) = match self.prober.as_mut().filter(|_| probes) {
            Some(prober) => prober.beside(window.until_end(), load),
            None => load(),
        };
        // A probe fails with the flow whose path it takes, and that flow tells of it.
        if pulse().is_ok() && streamed.rates.iter().all(|rate| rate.error.is_none()) {
            outcome?;
        }
        let posting = self.flows.iter().filter(|flow| flow.posts);
        for ((sender, rate), flow) in self.senders.iter_mut().zip(&mut streamed.rates).zip(posting) {
            if flow.needs_flush && rate.error.is_none() && pulse().is_ok() {
                rate.error = sender.flush(pulse).err().map(|error| Failure::of(&error));
            }
        }
        Ok(Answer::Streamed {
            streamed,
            posted: self.senders.iter().map(Sender::posted).collect(),
            probe: self.prober.as_ref().filter(|_| probes).and_then(Prober::figures).map(Box::new),
            counters: self.monitor.diagnostics(self.endpoint, false).counters.unwrap_or_default(),
        })
    }

    fn time_rounds(&mut self, amounts: &[Amount], count: u32, pulse: Pulse) -> Result<Answer> {
        self.flows.iter_mut().zip(amounts).for_each(|(flow, amount)| flow.payload.restart(amount.size, 0));
        let (flows, own): (Vec<_>, Vec<Amount>) = self.flows.iter().zip(amounts).filter(|(flow, _)| flow.posts).unzip();
        let nanoseconds = rounds::time(&mut self.senders, &own, &mut self.barrier, count, pulse)?;
        for (sender, _) in self.senders.iter_mut().zip(flows).filter(|(_, flow)| flow.needs_flush) {
            sender.flush(pulse)?;
        }
        Ok(Answer::Timed { nanoseconds, posted: self.senders.iter().map(Sender::posted).collect() })
    }
}

impl FlowEnd {
    /// Compares what has landed here since the last check, and poisons it for the next.
    fn check(&mut self, posted: Option<Vec<u64>>) -> Result<Option<String>> {
        let Some(posted) = posted.filter(|_| self.row.verify != Verify::Off) else { return Ok(None) };
        let after = Counts { own: posted.clone(), peers: posted, received: None };
        let checked = self.payload.check(&self.counts, &after)?;
        self.payload.poison(&after.own)?;
        self.counts = after;
        Ok(checked.mismatch)
    }
}
