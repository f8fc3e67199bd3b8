//! A job: flows that are connected first, and then start each row at one barrier.

use std::time::Duration;

use anyhow::Result;

use super::fleet::Fleet;
use super::schedule::{Flow, Round};
use super::settings::{Settings, duration};
use crate::failure::fail;
use crate::plan::units::show_size;
use crate::plan::{Length, Limits, Memory, Op, PathOptions, Placement, Plan, Role, Sweep, Test, Tuning};

const LATENCY_BYTES: u64 = 8;
/// The same as a server allows by default.
const MAX_BUFFER_BYTES: u64 = 16 << 30;

/// What every flow of a job sends.
pub struct FlowTraffic {
    options: PathOptions,
    sweeps: Vec<Sweep>,
}

pub struct Job {
    traffic: FlowTraffic,
    pub flows: Vec<PlacedFlow>,
}

/// `from` posts the requests.
pub struct PlacedFlow {
    pub from: FlowEnd,
    pub to: FlowEnd,
}

pub struct FlowEnd {
    pub host: usize,
    pub placement: Placement,
}

impl FlowTraffic {
    pub fn new(settings: &Settings, round: &Round, timeout: Duration) -> Self {
        let length = Length::Time(duration(round.seconds));
        let sweep = |test: &Test| match test {
            Test::Lat => Sweep::single(Op::Read, Test::Lat, LATENCY_BYTES, length),
            Test::Bw | Test::Reg => Sweep {
                qps: settings.qps,
                tuning: Tuning { depth: settings.depth, ..Tuning::default() },
                ..Sweep::single(Op::Write, *test, settings.size, length)
            },
        };
        let options = PathOptions {
            traffic_class: settings.tclass,
            service_level: settings.sl,
            timeout,
            ..PathOptions::default()
        };
        Self { options, sweeps: round.tests.iter().map(sweep).collect() }
    }

    fn between(&self, local: &Placement, peer: &Placement) -> Plan {
        let Self { options, sweeps } = self;
        Plan {
            local: local.clone(),
            peer: peer.clone(),
            options: *options,
            sweeps: sweeps.clone(),
            limits: Limits::default(),
        }
    }
}

impl Job {
    /// Refuses what a run of `client` would refuse.
    pub fn new(settings: &Settings, round: &Round, fleet: &Fleet, timeout: Duration) -> Result<Self> {
        let end = |nic: usize, flow: &Flow| {
            let nic = &fleet.nics[nic];
            let choice = nic.port.as_ref().map(|port| port.choice());
            let placement = Placement { nic: choice, memory: Some(Memory::any(flow.memory)), ..Placement::default() };
            FlowEnd { host: nic.host, placement }
        };
        let flows = round.flows.iter().map(|flow| PlacedFlow { from: end(flow.from, flow), to: end(flow.to, flow) });
        let job = Self { traffic: FlowTraffic::new(settings, round, timeout), flows: flows.collect() };
        (0..job.flows.len()).try_for_each(|flow| check_plan(&job.plan(flow)))?;
        Ok(job)
    }

    /// The run that the sending end of a flow makes.
    pub fn plan(&self, flow: usize) -> Plan {
        self.traffic.between(&self.flows[flow].from.placement, &self.flows[flow].to.placement)
    }
}

/// Refuses settings that no job could run with, before any host is asked.
pub fn check(settings: &Settings, timeout: Duration) -> Result<()> {
    let traffic = FlowTraffic::new(settings, &Round::new(super::evidence::Stage::Pairs, settings, Vec::new()), timeout);
    let soak = settings
        .soak_seconds
        .map(|seconds| FlowTraffic::new(settings, &Round::of_soak(seconds, 1, Vec::new()), timeout));
    let end = Placement { memory: Some(Memory::any(settings.memory)), ..Placement::default() };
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
