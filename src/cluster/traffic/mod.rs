//! Many flows at once.
//!
//! A [`pattern`] gives a set of flows. Each NIC of it is a rank, which the coordinator takes through the same [`steps`].

mod links;
pub mod matrix;
pub mod moe;
pub mod pattern;
pub mod result;
mod shares;
mod steps;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;

use super::campaign::{Testbed, check_choice_of_rails};
use super::coordinator::Coordinator;
use super::coordinator::ranks::Ranks;
use super::discovery::{Asker, Discovery};
use super::evidence::{Code, Evidence, Failure, NicId};
use super::fleet::Fleet;
use super::journal::Journal;
use super::schedule::Flow;
use super::{hosts, job};
use crate::failure::fail;
use crate::measure::samples::Samples;
use crate::plan::{Class, Limits};
use crate::session::mesh::RankPlan;
use crate::statistics::distinct;
use crate::text::count;
use links::Mesh;
use pattern::{FlowSet, Pattern};
use result::{FlowRate, Missing, Rounds, TrafficResult};
use shares::Shape;
use steps::Steps;

/// With smaller messages, one thread may not fill a port.
const FILLING_SIZE: u64 = 64 << 10;

/// What `traffic` is asked for, beside the settings that it shares with `accept`.
pub struct Plan {
    pub pattern: Pattern,
    pub seed: u64,
    pub rate_gbps: Option<f64>,
    pub probe: Option<Class>,
    pub rounds: Option<u32>,
    pub limits: Limits,
    pub timeout: Duration,
}

/// Whatever goes wrong is in the result, beside what was measured until then.
pub fn run(mut coordinator: Coordinator, evidence: Evidence, discovery: &Discovery, plan: &Plan) -> TrafficResult {
    let mut result = TrafficResult {
        pattern: plan.pattern.name().into(),
        seconds: evidence.settings.seconds,
        settings: evidence.settings.clone(),
        seed: plan.seed,
        moe: if let Pattern::Moe(moe) = plan.pattern { Some(moe) } else { None },
        rate_gbps: plan.rate_gbps,
        hosts: evidence.hosts.iter().map(|host| host.name.clone()).collect(),
        limits: plan.limits,
        ..TrafficResult::default()
    };
    let mut journal = Journal::in_memory(evidence);
    let outcome = measure(&mut coordinator, &mut journal, discovery, plan, &mut result);
    let lost = journal.evidence().hosts.iter().filter_map(|host| Some((host.name.clone(), host.lost.clone()?)));
    result.missing.splice(..0, lost.map(|(host, reason)| Missing { host, nic: None, reason }));
    let checks = || result.flows.iter().map(|flow| flow.verified);
    result.verified =
        if checks().any(|verified| verified == Some(false)) { Some(false) } else { checks().min().flatten() };
    result.error = crate::interrupt::check()
        .and(outcome)
        .err()
        .map(|error| Failure::of(&error))
        .or(failure_of_flows(&result.flows));
    result.sum_up();
    result.judge();
    result
}

fn failure_of_flows(flows: &[FlowRate]) -> Option<Failure> {
    let failed = flows.iter().filter_map(|flow| Some((flow, flow.error.as_ref()?)));
    let (flow, error) = failed.clone().min_by_key(|(_, error)| error.code != Code::Mismatch)?;
    Some(Failure::new(
        error.code,
        format!("{} of {} flows failed; {}: {error}", failed.count(), flows.len(), flow.label()),
    ))
}

fn measure(
    coordinator: &mut Coordinator,
    journal: &mut Journal,
    discovery: &Discovery,
    plan: &Plan,
    result: &mut TrafficResult,
) -> Result<()> {
    coordinator.survey(journal)?;
    journal.settle_op();
    check_choice_of_rails(journal)?;
    let settings = journal.evidence().settings.clone();
    result.settings = settings.clone();
    let fleet = Fleet::of(journal.evidence());
    let usable: Vec<bool> = fleet.nics.iter().map(|nic| nic.is_up() && coordinator.reaches(nic.host)).collect();
    result.missing = missing(&fleet, journal.evidence());
    let set = if usable.contains(&true) {
        plan.pattern.flows(&fleet, &usable, &settings, plan.seed)?
    } else {
        FlowSet::default()
    };
    if set.flows.is_empty() {
        fail!(NoDevice, "the NICs that can be used leave no flow of this pattern");
    }
    let mesh = Mesh::new(&set, plan, &settings)?;
    let routes = discovery.learn(Asker { testbed: coordinator, journal, fleet: &fleet })?.routes;
    let shape = Shape::new(&fleet, journal.evidence(), &routes, &set.flows);
    let id = |nic: usize| &*fleet.nics[nic].id;
    let unmeasured = |((place, flow), expected_gbps): ((usize, &Flow), _)| FlowRate {
        from: id(flow.from).clone(),
        to: id(flow.to).clone(),
        size: set.size(place, &settings),
        gbps: None,
        worst_interval_gbps: None,
        expected_gbps,
        verified: None,
        error: None,
    };
    result.flows = set.flows.iter().enumerate().zip(shape.gbps(&mesh.paces)).map(unmeasured).collect();
    result.notes = set.notes.clone();
    let alone = (0..usable.len()).filter(|nic| usable[*nic]).count() - mesh.nics.len();
    result.notes.extend(
        (alone > 0 && !plan.pattern.has_rounds())
            .then(|| format!("{} had no partner on their rails", count(alone, "NIC"))),
    );

    let on_hosts: Vec<usize> = mesh.nics.iter().map(|nic| fleet.nics[*nic].host).collect();
    let ids: Vec<&NicId> = mesh.nics.iter().map(|nic| id(*nic)).collect();
    let ranks = Ranks::new(coordinator, journal, on_hosts.clone());
    let mut steps = Steps { ranks, mesh: &mesh, ids: &ids, plan, result };
    let plans = mesh.nics.iter().map(|nic| RankPlan {
        placement: job::placement(&settings, &fleet, &Flow::new(*nic, *nic, settings.memory), *nic),
        options: settings.path_options(plan.timeout),
    });
    steps.ranks.announce(&format!(
        "connecting {} among {}",
        count(set.flows.len(), "flow"),
        count(mesh.nics.len(), "NIC")
    ));
    if steps.connect(plans)? {
        steps.ranks.announce(&format!("all flows at once, for {} s", settings.seconds));
        steps.stream()?;
        time_rounds(&mut steps, &set, &shape)?;
    }
    steps.ranks.finish()?;
    let failures = steps.ranks.failures;
    if matches!(plan.pattern, Pattern::Ring) {
        let whole = |flow: &FlowRate| flow.gbps.filter(|_| !result.cut_short && flow.error.is_none());
        result.bus_gbps = bus_gbps(&set, result.flows.iter().map(whole));
        result.expected_bus_gbps = bus_gbps(&set, result.flows.iter().map(|flow| flow.expected_gbps));
    }
    let caveats = caveats(result, &shape);
    result.notes.extend(caveats);
    cause_of_end(journal.evidence(), &on_hosts, &ids, failures).map_or(Ok(()), |failure| Err(failure.into()))
}

fn time_rounds(steps: &mut Steps, set: &FlowSet, shape: &Shape) -> Result<()> {
    let mut each: Vec<Vec<u64>> = Vec::new();
    for exchange in &set.exchanges {
        if steps.ranks.are_ended || steps.result.flows.iter().any(|flow| flow.error.is_some()) {
            return Ok(());
        }
        steps.ranks.announce(&format!("rounds of {}", exchange.name));
        let Some(times) = steps.time(exchange)? else { return Ok(()) };
        let bytes = || exchange.amounts.iter().map(|amount| amount.bytes());
        steps.result.rounds.extend(rounds(exchange.name, &times, bytes().sum(), shape.microseconds(bytes())));
        each.push(times);
    }
    if let ([out, back], [first, second]) = (&each[..], &steps.result.rounds[..]) {
        let times: Vec<u64> = out.iter().zip(back).map(|(out, back)| out + back).collect();
        let expected_us = first.expected_us.zip(second.expected_us).map(|(out, back)| out + back);
        let both = rounds("both", &times, first.bytes + second.bytes, expected_us);
        steps.result.rounds.extend(both);
    }
    Ok(())
}

fn rounds(name: &str, nanoseconds: &[u64], bytes: u64, expected_us: Option<f64>) -> Option<Rounds> {
    let mut samples = Samples::default();
    nanoseconds.iter().for_each(|time| samples.record(*time));
    Some(Rounds {
        name: name.into(),
        count: samples.count(),
        bytes,
        round_us: samples.distribution(1e-3)?,
        expected_us,
    })
}

/// A ring runs at its slowest flow. With `--bidir` a rail has two.
fn bus_gbps(set: &FlowSet, rates: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let group_of: HashMap<usize, usize> =
        set.groups.iter().zip(0..).flat_map(|(nics, group)| nics.iter().map(move |nic| (*nic, group))).collect();
    let mut rings = vec![(f64::INFINITY, 0.0); set.groups.len()];
    for (flow, gbps) in set.flows.iter().zip(rates) {
        let (slowest, flows) = &mut rings[group_of[&flow.from]];
        (*slowest, *flows) = (slowest.min(gbps?), *flows + 1.0);
    }
    Some(rings.iter().zip(&set.groups).map(|((slowest, flows), nics)| slowest * flows / nics.len() as f64).sum())
}

/// Of the hosts that were surveyed.
fn missing(fleet: &Fleet, evidence: &Evidence) -> Vec<Missing> {
    let surveyed = evidence.hosts.iter().zip(&fleet.by_host).filter(|(host, _)| host.survey.is_some());
    let mut missing = Vec::new();
    for (host, nics) in surveyed {
        let of = |nic: Option<&String>, reason: &str| Missing {
            host: host.name.clone(),
            nic: nic.cloned(),
            reason: reason.into(),
        };
        missing.extend(nics.is_empty().then(|| of(None, "it has no NIC of the fabric; run `doctor` there")));
        missing.extend(fleet.nics[nics.clone()].iter().filter(|nic| !nic.is_up()).map(|nic| match &nic.port {
            None => of(Some(&nic.id.nic), "the other hosts have this NIC, and this one has not"),
            Some(port) if port.usable => {
                of(Some(&nic.id.nic), "its port is not active; if it is unused, leave it out with --exclude-nic")
            }
            Some(_) => of(Some(&nic.id.nic), "libibverbs cannot use it; run `doctor` there"),
        }));
    }
    missing
}

/// Why flows may be slow on a sound fabric.
fn caveats(result: &TrafficResult, shape: &Shape) -> Vec<String> {
    let slow = || result.flows.iter().filter(|flow| flow.is_slow() && flow.error.is_none() && !result.cut_short);
    let collide = (shape.unplaced > 0 && slow().next().is_some()).then(|| {
        format!("the paths of {} are unknown, and sound flows may collide between switches; `accept` tells that from a bad link", count(shape.unplaced, "flow"))
    });
    let small = slow()
        .any(|flow| flow.size < FILLING_SIZE)
        .then(|| "the shares are of the ports' rates, which one thread may not fill with messages under 64K".into());
    collide.into_iter().chain(small).collect()
}

/// A host that was lost, or else the rank that failed by itself, before those that failed by it.
fn cause_of_end(
    evidence: &Evidence,
    hosts: &[usize],
    ids: &[&NicId],
    failures: Vec<(usize, Failure)>,
) -> Option<Failure> {
    let lost: Vec<&str> = distinct(hosts.iter().copied())
        .into_iter()
        .map(|host| &evidence.hosts[host])
        .filter(|host| host.lost.is_some())
        .map(|host| host.name.as_str())
        .collect();
    if !lost.is_empty() {
        return Some(Failure::new(
            Code::PeerLost,
            format!("{} fell away, and the others were stopped", hosts::compress(lost)),
        ));
    }
    let follows =
        |failure: &Failure| (failure.code == Code::PeerLost, matches!(failure.code, Code::Completion | Code::Timeout));
    let (rank, failure) = failures.into_iter().min_by_key(|(_, failure)| follows(failure))?;
    Some(failure.of_peer(&format!("rank of {}", ids.get(rank)?)))
}
