//! The results of `accept` and `check`, as they are saved.

use std::collections::{BTreeMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::evidence::Evidence;
use super::limits::ClusterLimits;
use super::survey::{SurveyedGpu, SurveyedPort};
use crate::fabric::graph::End;
use crate::time::Timestamp;
use crate::words::words;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Acceptance {
    pub verdict: Verdict,
    /// The repair list, the gravest first.
    pub findings: Vec<Finding>,
    /// Where some hosts are not like the rest.
    pub differences: Vec<Remark>,
    /// What `doctor` warns of, and what was seen once and not again.
    pub notes: Vec<Remark>,
    /// How many GPUs the hosts have that no measurement went through.
    #[serde(default)]
    pub untested_gpus: usize,
    /// How much of the fabric was judged. Null in the results of release 0.1.0.
    pub coverage: Option<Coverage>,
    pub limits: ClusterLimits,
    pub rails: Vec<RailSummary>,
    /// Every NIC that was expected.
    pub nics: Vec<NicVerdict>,
    #[serde(flatten)]
    pub evidence: Evidence,
    /// What follows `accept --retest` or `check` in a command that tests it again.
    #[serde(skip)]
    pub retest_words: Vec<String>,
}

words! {
    Verdict { Pass, Fail, Incomplete }

    /// A later one outranks an earlier one.
    Grade { Pass, Warn, Untested, Fail }

    Part {
        /// The cable, its optics or its switch port.
        Cable,
        /// The NIC or its PCIe path.
        Slot,
        GpuPath,
        Port,
        Host,
        Fabric,
        Undetermined,
    }

    /// What is wrong with the part.
    Cause {
        Slow,
        /// It moves no data.
        Dead,
        /// It loses packets or counts errors.
        Lossy,
        Late,
        /// It damages payloads.
        Corrupt,
        /// It works, and at times does not.
        Flapping,
        Down,
        /// Its link trained under its proper rate or width.
        Degraded,
        /// It is not there, or no measurement of it is.
        Missing,
        Miswired,
        Optics,
        /// It falls short only while others are busy.
        Congestion,
        Changed,
        Setting,
}
/// Whether flows keep to the paths that traces and forwarding tables give.
Paths {
Fixed,
/// They do not, as under adaptive routing.
Spread,
Unknown,
}
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Coverage {
    /// The known links between switches that the tested NICs' traffic may take.
    pub links: usize,
    /// Those that flows have crossed clean both ways, or have failed on.
    pub crossed: usize,
    /// The rest, by their indices in `fabric.links`.
    pub uncrossed: Vec<usize>,
    pub paths: Paths,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub status: Grade,
    /// Null when no one host is at fault.
    pub host: Option<String>,
    /// Without a host, the rail.
    pub nic: Option<String>,
    pub pci: Option<String>,
    /// The PCI address of the GPU whose path it concerns.
    pub gpu: Option<String>,
    pub part: Part,
    /// Null in a result that release 0.1.0 judged.
    pub cause: Option<Cause>,
    /// The cable, or every candidate where paths cannot tell them apart. The end nearer to the NICs comes first.
    #[serde(default)]
    pub links: Vec<[End; 2]>,
    /// The cabling plan's own columns for it.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub evidence: String,
    pub action: String,
    /// When it was seen, in RFC 3339. Null where release 0.1.0 measured it.
    #[schemars(with = "Option<String>")]
    pub time: Option<Timestamp>,
    /// Of its GPU if it names one, and else of its NIC.
    #[serde(flatten)]
    pub identity: Identity,
}

/// What a technician finds a part by. Null is unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    /// That of the port on InfiniBand, and elsewhere the NIC's.
    pub guid: Option<String>,
    /// Of the card. Only root can read a NIC's.
    pub serial: Option<String>,
    /// What the host's firmware calls the slot.
    pub slot: Option<String>,
    /// Of the transceiver or the cable in the port.
    pub cable_serial: Option<String>,
}

/// The result of `check`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeCheck {
    /// One line of at most 200 characters.
    pub reason: String,
    #[serde(flatten)]
    pub result: Acceptance,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Remark {
    pub text: String,
    pub hosts: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RailSummary {
    /// What most hosts call their NIC on it.
    pub name: String,
    /// What its ports should run at.
    pub port_gbps: Option<f64>,
    /// Payload: the ports' rate less line coding and headers, or what sound PCIe links allow.
    pub expected_gbps: Option<f64>,
    pub median_gbps: Option<f64>,
    pub median_latency_us: Option<f64>,
}

/// Its figures are medians over its partners, leaving out partners that were found at fault.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NicVerdict {
    pub host: String,
    pub nic: String,
    pub status: Grade,
    pub rail: String,
    pub pci: Option<String>,
    /// Its name, or else its GUID, chassis id or address.
    pub switch: Option<String>,
    pub switch_port: Option<String>,
    #[serde(flatten)]
    pub identity: Identity,
    /// The index of the finding that gave it its status.
    pub finding: Option<usize>,
    pub send_gbps: Option<f64>,
    pub receive_gbps: Option<f64>,
    pub latency_us: Option<f64>,
    pub host_loopback_gbps: Option<f64>,
    /// Through the slowest of its GPUs.
    pub gpu_loopback_gbps: Option<f64>,
    /// The PCI addresses of the GPUs that were measured through it.
    #[serde(default)]
    pub gpus: Vec<String>,
    /// Its figures come from an earlier run, wholly or in part.
    #[serde(default)]
    pub carried: bool,
    /// When the oldest of its measurements started, in RFC 3339.
    #[schemars(with = "Option<String>")]
    pub measured: Option<Timestamp>,
}

impl Acceptance {
    pub fn count(&self, status: Grade) -> usize {
        self.nics.iter().filter(|nic| nic.status == status).count()
    }

    pub fn finding_of(&self, nic: &NicVerdict) -> Option<&Finding> {
        self.findings.get(nic.finding?)
    }

    /// Those that give no NIC its status: of the fabric between NICs that pass, of a host without NICs, or a NIC's second.
    pub fn findings_of_no_nic(&self) -> impl Iterator<Item = &Finding> {
        let taken: HashSet<usize> = self.nics.iter().filter_map(|nic| nic.finding).collect();
        self.findings.iter().enumerate().filter(move |(index, _)| !taken.contains(index)).map(|(_, finding)| finding)
    }

    /// The hosts that jobs should avoid. A rail that fails everywhere makes no host worse than another.
    pub fn unfit_hosts(&self) -> Vec<&str> {
        let fit = self.nics.iter().filter(|nic| nic.status <= Grade::Warn);
        let working: HashSet<&str> = fit.map(|nic| nic.rail.as_str()).collect();
        let by_nic = self.nics.iter().filter(|nic| {
            nic.status == Grade::Untested || nic.status == Grade::Fail && working.contains(nic.rail.as_str())
        });
        let by_name = self.findings.iter().filter(|finding| finding.status > Grade::Warn);
        let unfit: HashSet<&String> =
            by_nic.map(|nic| &nic.host).chain(by_name.filter_map(|finding| finding.host.as_ref())).collect();
        self.evidence.hosts.iter().filter(|host| unfit.contains(&host.name)).map(|host| host.name.as_str()).collect()
    }
}

impl Identity {
    pub fn of_port(port: &SurveyedPort) -> Self {
        let SurveyedPort { serial, slot, cable_serial, .. } = port;
        Self {
            guid: port.guid().cloned(),
            serial: serial.clone(),
            slot: slot.clone(),
            cable_serial: cable_serial.clone(),
        }
    }

    pub fn of_gpu(gpu: &SurveyedGpu) -> Self {
        Self { serial: gpu.serial.clone(), slot: gpu.slot.clone(), ..Self::default() }
    }
}

impl NicVerdict {
    /// Its slower direction.
    pub fn gbps(&self) -> Option<f64> {
        self.send_gbps.into_iter().chain(self.receive_gbps).reduce(f64::min)
    }
}

impl Grade {
    pub const ALL: [Grade; 4] = [Grade::Pass, Grade::Warn, Grade::Fail, Grade::Untested];
}
