//! A job: flows that are connected first, and then start each row at one barrier.

use std::time::Duration;

use anyhow::Result;
use backends::Kind;

use super::evidence::{LinkLayer, Stage};
use super::fleet::Fleet;
use super::schedule::{Flow, Round};
use super::settings::{Settings, duration};
use crate::failure::fail;
use crate::plan::units::{show_duration, show_size};
use crate::plan::{
    Accelerator, Length, Limits, Memory, PathOptions, Placement, Plan, QpType, Role, SHORTEST_INTERVAL, Sweep, Test,
    Verify,
};

const LATENCY_BYTES: u64 = 8;
/// A bond hashes each queue pair to one member, and with this many for each it is all but sure to use them all.
const QPS_OF_A_MEMBER: u32 = 8;
/// With so many, a RoCE flow that loads a leaf is hashed to every uplink. On InfiniBand they would all go one way.
const QPS_OF_A_LOAD: u32 = 16;
const MOST_SOAK_POINTS: f64 = 100_000.0;
/// The same as a server allows by default.
pub(super) const MAX_BUFFER_BYTES: u64 = 16 << 30;

/// What every flow of a job sends.
pub struct FlowTraffic {
    options: PathOptions,
    sweeps: Vec<Sweep>,
}

pub struct Job {
    traffic: FlowTraffic,
    pub flows: Vec<PlacedFlow>,
    /// Its flows tell of their rates and their dips as they run.
    pub is_watched: bool,
}

/// `from` posts the requests.
pub struct PlacedFlow {
    pub from: FlowEnd,
    pub to: FlowEnd,
    label: Option<u32>,
    fewest_qps: Option<u32>,
}

pub struct FlowEnd {
    pub host: usize,
    pub placement: Placement,
    bond_members: Option<u32>,
}

impl FlowTraffic {
    pub fn new(settings: &Settings, round: &Round, timeout: Duration) -> Self {
        let length = Length::Time(duration(round.seconds));
        let interval = round.interval.filter(|interval| *interval >= SHORTEST_INTERVAL);
        let sweep = |test: &Test| match test {
            Test::Lat => Sweep::single(settings.latency_op(), Test::Lat, LATENCY_BYTES, length),
            Test::Bw | Test::Reg | Test::Transfer => Sweep { interval, ..settings.bandwidth_sweep(length) },
        };
        Self { options: settings.path_options(timeout), sweeps: round.tests.iter().map(sweep).collect() }
    }

    fn between(&self, local: &Placement, peer: &Placement) -> Plan {
        let Self { options, sweeps } = self;
        Plan {
            local: local.clone(),
            peer: peer.clone(),
            options: options.clone(),
            sweeps: sweeps.clone(),
            limits: Limits::default(),
        }
    }
}

impl Job {
    /// Refuses what a run of `client` would refuse.
    pub fn new(settings: &Settings, round: &Round, fleet: &Fleet, timeout: Duration) -> Result<Self> {
        let end = |nic: usize, flow: &Flow| {
            let (placement, nic) = (placement(settings, fleet, flow, nic), &fleet.nics[nic]);
            FlowEnd { host: nic.host, placement, bond_members: nic.port.as_ref().and_then(|port| port.bond_members) }
        };
        let is_hashed = |flow: &Flow| fleet.rails[fleet.nics[flow.from].rail].link_layer != Some(LinkLayer::InfiniBand);
        let flows = round.flows.iter().map(|flow| PlacedFlow {
            from: end(flow.from, flow),
            to: end(flow.to, flow),
            label: flow.label,
            fewest_qps: (round.stage == Stage::Load && is_hashed(flow)).then_some(QPS_OF_A_LOAD),
        });
        let job = Self {
            traffic: FlowTraffic::new(settings, round, timeout),
            flows: flows.collect(),
            is_watched: round.interval.is_some(),
        };
        (0..job.flows.len()).try_for_each(|flow| check_plan(&job.plan(flow)))?;
        Ok(job)
    }

    /// The run that the sending end of a flow makes.
    pub fn plan(&self, flow: usize) -> Plan {
        let PlacedFlow { from, to, label, fewest_qps } = &self.flows[flow];
        let mut plan = self.traffic.between(&from.placement, &to.placement);
        if let Some(label) = label {
            plan.options.flow_labels = vec![*label];
        }
        let of_a_bond = from.bond_members.max(to.bond_members).map(|members| members * QPS_OF_A_MEMBER);
        for sweep in plan.sweeps.iter_mut().filter(|sweep| sweep.tests == [Test::Bw]) {
            let dealt = |qps: Option<u32>| qps?.checked_next_multiple_of(sweep.threads);
            sweep.qps = sweep.qps.or(dealt(of_a_bond)).max(dealt(*fewest_qps));
        }
        plan
    }
}

/// Of the end of `flow` at `nic`.
pub fn placement(settings: &Settings, fleet: &Fleet, flow: &Flow, nic: usize) -> Placement {
    let accelerator = flow.gpu_at(fleet, nic).map(|gpu| Accelerator::Index(gpu.index));
    let nic = fleet.nics[nic].port.as_ref().map(|port| port.choice());
    Placement { nic, ..settings.placement(Memory { kind: flow.memory, accelerator }) }
}

/// Refuses settings that no job could run with, before any host is asked.
pub fn check(settings: &Settings, timeout: Duration) -> Result<()> {
    let traffic = FlowTraffic::new(settings, &Round::new(Stage::Pairs, settings, Vec::new()), timeout);
    let soak = settings
        .soak_seconds
        .map(|seconds| FlowTraffic::new(settings, &Round::of_soak(seconds, 1, Vec::new()), timeout));
    let end = settings.placement(Memory::any(settings.memory));
    if settings.traffic.verify == Some(Verify::Every) && soak.is_some() {
        fail!(Usage, "--soak judges the worst interval, and --verify every has no intervals");
    }
    if let Some(interval) = settings.interval_seconds {
        let least = (settings.soak_seconds.unwrap_or_default() / MOST_SOAK_POINTS).max(SHORTEST_INTERVAL.as_secs_f64());
        if settings.soak_interval(interval).is_none() {
            fail!(Usage, "--interval concerns a --soak over RC or SRD");
        } else if interval < least {
            fail!(Usage, "--interval is too short for this soak; give {} or more", show_duration(duration(least)));
        }
    }
    if settings.memory == Kind::Host && settings.traffic.pool.is_some() {
        fail!(Usage, "--pool concerns device memory, and this is host memory; add --mem");
    }
    let largest_mtu = PathOptions::MTUS[PathOptions::MTUS.len() - 1];
    if settings.traffic.qp_type == Some(QpType::Ud)
        && settings.measures_bandwidth()
        && settings.size > largest_mtu.into()
    {
        fail!(Usage, "a send over UD is one packet; give a --size of at most the MTU, as in 4K");
    }
    let on_host = settings.placement(Memory::any(Kind::Host));
    check_plan(&traffic.between(&on_host, &on_host))?;
    [traffic].iter().chain(&soak).try_for_each(|traffic| check_plan(&traffic.between(&end, &end)))
}

fn check_plan(plan: &Plan) -> Result<()> {
    plan.check()?;
    let bytes = plan.buffer_bytes(Role::Server);
    if bytes > MAX_BUFFER_BYTES {
        let (bytes, most) = (show_size(bytes), show_size(MAX_BUFFER_BYTES));
        fail!(Usage, "each NIC would need {bytes} of buffers, and the limit is {most}; lower --size or --qps");
    }
    Ok(())
}
