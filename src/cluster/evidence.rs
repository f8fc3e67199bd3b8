//! Everything that a run learns, and nothing that it concludes.

use std::fmt;
use std::sync::Arc;

pub use backends::Kind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::drift::SavedBaseline;
use super::fabric_record::FabricRecord;
use super::fleet::Fleet;
use super::schedule::{Flow, Round};
use super::settings::{Settings, kind_name};
pub use super::survey::{Survey, SurveyedPort};
use super::verdict::Finding;
pub use crate::checks::Check;
use crate::fabric::cabling::PlannedCable;
use crate::fabric::graph::Path;
pub use crate::failure::{Code, Failure};
pub use crate::machine::counters::Class;
use crate::machine::counters::{Rise, show_rises};
pub use crate::machine::port::Port;
use crate::measure::dips::Dip;
use crate::plan::Op;
use crate::time::Timestamp;
pub use crate::verbs::{LinkLayer, PortState};
use crate::words::words;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    pub settings: Settings,
    /// Why the run ended before its schedule did.
    pub error: Option<Failure>,
    pub hosts: Vec<Host>,
    pub measurements: Vec<Measurement>,
    /// The flows that were run to judge the links between switches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub link_measurements: Vec<Measurement>,
    /// The flows of the incasts. Those of one round and one receiver belong together.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub incast_measurements: Vec<Measurement>,
    /// Null in the results of release 0.1.0.
    pub fabric: Option<FabricRecord>,
    /// The rows of `--cabling`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cabling: Vec<PlannedCable>,
    /// After `--retest`, what earlier runs measured among the NICs that were not tested again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_measurements: Vec<Measurement>,
    /// After `--retest`, the failures that it set out to clear. Those that stand are among the findings.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub open_findings: Vec<OpenFinding>,
    /// The dips of the soak's flows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dips: Vec<FlowDip>,
    /// The soak over time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub series: Vec<SoakPoint>,
    /// What `--baseline` held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<SavedBaseline>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FlowDip {
    pub from: Arc<NicId>,
    pub to: Arc<NicId>,
    /// That of its measurement.
    pub round: u32,
    #[serde(flatten)]
    pub dip: Dip,
    /// The error counters of `to` that rose within about a second of it.
    pub peer_counters: Vec<Rise>,
}

/// One interval of all the flows that ran in it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SoakPoint {
    /// When it began, in RFC 3339.
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub flows: usize,
    /// Their sum.
    pub gbps: f64,
    pub slowest_gbps: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Host {
    /// As the user gave it.
    pub name: String,
    /// Why it was not tested, or not to the end.
    pub lost: Option<String>,
    /// Set when its NICs are software, so that the figures are not those of hardware.
    pub emulated: Option<String>,
    pub survey: Option<Survey>,
    /// When it was surveyed or lost, in RFC 3339.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub time: Option<Timestamp>,
}

/// A failure that an earlier run found, or as `untested` the links that its bad NICs kept it from crossing.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct OpenFinding {
    pub finding: Finding,
    /// Those that failed by it.
    pub nics: Vec<NicId>,
    /// What must be repeated clean to clear it. None for what a survey showed.
    pub shown_by: Vec<Measurement>,
    /// Counters of the switches or of FEC showed it, and must be read again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_counters: bool,
    /// An incast showed it, and its NICs must receive another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_incast: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Endpoint")]
pub struct NicId {
    pub host: String,
    pub nic: String,
}

words! {
    Stage {
        Loopback,
        Pairs,
        CrossRail,
        Soak,
        /// With no other traffic on either host.
        Retest,
        /// Flows that are meant to share a link, which shows whether they keep to their paths.
        Sharing,
        /// Flows that share no link.
        Links,
        /// With no other traffic on the switches of its path.
        Alone,
        /// As many flows as a leaf's uplinks should carry.
        Load,
        LinkSoak,
        /// Several senders to one receiver.
        Incast,
        /// The same, or one of those senders, with no other traffic on their hosts or their paths.
        IncastAlone,
    }
}

/// One direction between two NICs, or one NIC in loopback. `from` posts the requests.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Measurement {
    pub stage: Stage,
    #[serde(with = "kind_name")]
    #[schemars(with = "String")]
    pub memory: Kind,
    pub from: Arc<NicId>,
    pub to: Arc<NicId>,
    /// The PCI address of the GPU at `from`. Null on host memory.
    pub gpu: Option<String>,
    /// The same at `to`, where that is another NIC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_gpu: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flow_label: Option<u32>,
    /// The links between switches that it took, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<Box<Path>>,
    /// The number of its round. Absent in the results of release 0.1.0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round: Option<u32>,
    /// How many flows that round had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_once: Option<usize>,
    /// Where no test was timed, they span the attempt. Absent in the results of release 0.1.0.
    #[serde(flatten)]
    pub times: Option<Times>,
    #[serde(flatten)]
    pub reading: Reading,
}

/// When a measurement's first test was timed, by the coordinator's clock, in RFC 3339.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Times {
    /// When it was told to start. Measurements that were meant to run together have the same.
    #[schemars(with = "String")]
    pub barrier: Timestamp,
    #[schemars(with = "String")]
    pub started: Timestamp,
    #[schemars(with = "String")]
    pub ended: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Reading {
    /// Without the time that `off_cpu_share` gives.
    pub gbps: Option<f64>,
    /// The share of the test in which the queues stood empty because the sending thread had lost its CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub off_cpu_share: Option<f64>,
    /// An interruption ended it early. Its figures are those until then.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut_short: bool,
    pub worst_interval_gbps: Option<f64>,
    /// An RDMA read's round trip at p50, or over UC and UD that of a send and its answer.
    pub latency_us: Option<f64>,
    /// Null when the payload was not checked.
    pub verified: Option<bool>,
    /// The counters that rose.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub counters: Vec<Counter>,
    /// The counters of link and PCIe errors that were unreadable, at their maximum, or reset meanwhile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unread_counters: Vec<UnreadCounter>,
    pub error: Option<Box<Failure>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Counter {
    pub at: Side,
    pub name: String,
    pub class: Class,
    pub by: u64,
    /// For SRD's resends: the packets that were sent meanwhile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub of: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnreadCounter {
    pub at: Side,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    From,
    To,
}

impl Stage {
    /// Its measurements are among `link_measurements`.
    pub fn is_of_links(self) -> bool {
        matches!(self, Stage::Sharing | Stage::Links | Stage::Alone | Stage::Load | Stage::LinkSoak)
    }

    pub fn is_soak(self) -> bool {
        matches!(self, Stage::Soak | Stage::LinkSoak)
    }
}

impl Side {
    pub const BOTH: [Side; 2] = [Side::From, Side::To];

    pub fn other(self) -> Self {
        if self == Side::From { Side::To } else { Side::From }
    }
}

impl Evidence {
    pub fn new(settings: Settings, hosts: &[String]) -> Self {
        let hosts = hosts.iter().map(|name| Host { name: name.clone(), ..Host::default() }).collect();
        Self { settings, hosts, ..Self::default() }
    }

    pub fn add(&mut self, measurement: Measurement) {
        match measurement.stage {
            Stage::Incast | Stage::IncastAlone => self.incast_measurements.push(measurement),
            stage if stage.is_of_links() => self.link_measurements.push(measurement),
            _ => self.measurements.push(measurement),
        }
    }

    /// The hosts with a NIC of the fabric that cannot write.
    pub fn hosts_without_writes(&self) -> Vec<usize> {
        let lacks = |port: &SurveyedPort| port.lacks_writes && port.link.left_out.is_none();
        let ports = |host: usize| self.hosts[host].survey.iter().flat_map(|survey| &survey.ports);
        (0..self.hosts.len()).filter(|host| ports(*host).any(lacks)).collect()
    }

    /// Once the hosts are surveyed: unless an operation was asked for, all read where any cannot write, so that their
    /// figures can be compared.
    pub fn settle_op(&mut self) {
        if self.settings.traffic.op.is_none()
            && self.settings.op() == Op::Write
            && !self.hosts_without_writes().is_empty()
        {
            self.settings.traffic.op = Some(Op::Read);
        }
    }

    pub fn dips_of<'e>(&'e self, measurement: &'e Measurement) -> impl Iterator<Item = &'e FlowDip> {
        let dips = if measurement.stage.is_soak() { &self.dips[..] } else { &[] };
        dips.iter()
            .filter(|it| (Some(it.round), &it.from, &it.to) == (measurement.round, &measurement.from, &measurement.to))
    }

    pub fn worst_dip_of<'e>(&'e self, measurement: &'e Measurement) -> Option<&'e FlowDip> {
        self.dips_of(measurement).max_by(|a, b| a.dip.cost().total_cmp(&b.dip.cost()))
    }

    /// Those by which NICs are judged.
    pub fn all_measurements(&self) -> impl Iterator<Item = &Measurement> {
        self.earlier_measurements.iter().chain(&self.measurements)
    }
}

impl Measurement {
    /// Of the flow at place `index` of its round.
    pub fn new(fleet: &Fleet, round: &Round, index: usize, times: Option<Times>, reading: Reading) -> Self {
        let flow = &round.flows[index];
        let [from, to] = [flow.from, flow.to].map(|nic| fleet.nics[nic].id.clone());
        let gpu_of = |nic: usize| Some(flow.gpu_at(fleet, nic)?.pci.clone());
        let peer_gpu = gpu_of(flow.to).filter(|_| flow.from != flow.to);
        Self {
            stage: round.stage,
            memory: flow.memory,
            from,
            to,
            gpu: gpu_of(flow.from),
            peer_gpu,
            flow_label: flow.label,
            path: round.paths[index].clone().map(Box::new),
            round: Some(round.number),
            at_once: Some(round.flows.len()),
            times,
            reading,
        }
    }

    /// Its times, if they are those of a test that ran.
    pub fn timed(&self) -> Option<Times> {
        self.times.filter(|_| self.reading.gbps.or(self.reading.latency_us).is_some())
    }

    pub fn end(&self, side: Side) -> &NicId {
        if side == Side::From { &self.from } else { &self.to }
    }

    /// The flow that would repeat it, if the fleet still has its ends.
    pub fn flow(&self, fleet: &Fleet) -> Option<Flow> {
        let (from, to) = fleet.find(&self.from).zip(fleet.find(&self.to))?;
        let gpu = if from == to { fleet.nics[from].place_of_gpu(self.gpu.as_ref()) } else { 0 };
        Some(Flow { from, to, memory: self.memory, gpu, label: self.flow_label })
    }
}

impl Reading {
    pub fn failed(code: Code, message: impl Into<String>) -> Self {
        Self { error: Some(Box::new(Failure::new(code, message))), ..Self::default() }
    }

    pub fn code(&self) -> Option<Code> {
        self.error.as_ref().map(|error| error.code)
    }
}

impl fmt::Display for FlowDip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.dip)?;
        if self.peer_counters.is_empty() {
            Ok(())
        } else {
            write!(f, ", and on {} {}", self.to, show_rises(&self.peer_counters))
        }
    }
}

impl fmt::Display for NicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.host, self.nic)
    }
}
