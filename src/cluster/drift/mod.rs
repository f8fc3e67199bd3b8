//! `--baseline`: what an earlier result says of each part, to hold a later run against.

pub mod matching;

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::evidence::{Evidence, Host, Stage, SurveyedPort};
use super::fabric_record::{FabricRecord, SourceKind};
use super::settings::Settings;
use super::survey::{OWN_VERSION, SurveyedGpu};
use super::verdict::{Acceptance, NicVerdict, Verdict};
use crate::fabric::graph::End;
use crate::plan::units::show_size;
use crate::statistics::median;
use crate::words::words;

/// The name of that fact.
pub const PORT_RATE: &str = "port rate";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SavedBaseline {
    /// As the user named it.
    pub file: String,
    /// When its run started.
    pub started: String,
    pub verdict: Verdict,
    pub settings: Settings,
    /// Those that were surveyed.
    pub hosts: Vec<EarlierHost>,
    /// By rail, the medians over its NICs.
    pub rails: BTreeMap<String, BTreeMap<Figure, f64>>,
    /// The cables between switches, if the subnet listed them all.
    pub links: Vec<[End; 2]>,
    /// The median of the flows that were placed on links.
    pub link_gbps: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EarlierHost {
    pub name: String,
    pub facts: BTreeMap<String, String>,
    pub gpu_count: usize,
    /// Release 0.1.0 named none.
    pub gpus: Vec<SurveyedGpu>,
    pub nics: Vec<EarlierNic>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EarlierNic {
    #[serde(flatten)]
    pub verdict: NicVerdict,
    pub place: Option<String>,
    pub was_up: bool,
    pub facts: BTreeMap<String, String>,
}

words! {
    /// What is compared of a NIC, from its slot outwards.
    Figure { HostLoopback, GpuLoopback, Send, Receive, Latency }
}

impl Figure {
    pub const ALL: [Figure; 5] = [Self::HostLoopback, Self::GpuLoopback, Self::Send, Self::Receive, Self::Latency];

    /// Gb/s, or for latency microseconds.
    pub fn of(self, nic: &NicVerdict) -> Option<f64> {
        let value = match self {
            Self::HostLoopback => nic.host_loopback_gbps,
            Self::GpuLoopback => nic.gpu_loopback_gbps,
            Self::Send => nic.send_gbps,
            Self::Receive => nic.receive_gbps,
            Self::Latency => nic.latency_us,
        };
        value.filter(|value| *value > 0.0)
    }
}

impl SavedBaseline {
    pub fn of(result: &Acceptance, file: String, started: String) -> Self {
        let mut by_host: HashMap<&str, Vec<&NicVerdict>> = HashMap::new();
        let mut by_rail: BTreeMap<&str, Vec<&NicVerdict>> = BTreeMap::new();
        for nic in &result.nics {
            by_host.entry(&nic.host).or_default().push(nic);
            by_rail.entry(&nic.rail).or_default().push(nic);
        }
        let medians = |nics: &[&NicVerdict]| {
            let of = |figure: Figure| Some((figure, median(nics.iter().filter_map(|nic| figure.of(nic)))?));
            Figure::ALL.into_iter().filter_map(of).collect()
        };
        let evidence = &result.evidence;
        let host = |host: &Host| EarlierHost::of(host, by_host.get(&*host.name).map_or(&[], Vec::as_slice));
        Self {
            file,
            started,
            verdict: result.verdict,
            settings: evidence.settings.clone(),
            hosts: evidence.hosts.iter().filter_map(host).collect(),
            rails: by_rail.iter().map(|(rail, nics)| (rail.to_string(), medians(nics))).collect(),
            links: listed_links(evidence),
            link_gbps: link_gbps(evidence),
        }
    }

    /// The flags that shape a figure and that `settings` have otherwise, as the baseline had them.
    pub fn flags_unlike(&self, settings: &Settings) -> Vec<String> {
        let spell = |(flag, value): (String, serde_json::Value)| match value {
            serde_json::Value::Bool(true) => format!("--{flag}"),
            serde_json::Value::String(word) => format!("--{flag} {word}"),
            serde_json::Value::Number(bytes) if ["size", "span"].contains(&&*flag) => {
                format!("--{flag} {}", show_size(bytes.as_u64().unwrap_or_default()))
            }
            serde_json::Value::Number(number) => format!("--{flag} {number}"),
            serde_json::Value::Array(list) if !list.is_empty() => format!("another --{flag}"),
            _ => format!("no --{flag}"),
        };
        // Naming the usual operation changes nothing.
        let spelled = |settings: &Settings| {
            let mut settings = settings.clone();
            settings.traffic.op = Some(settings.op());
            settings
        };
        let settings = spelled(settings);
        settings.with_flows_of(&spelled(&self.settings)).flags_unlike(&settings).into_iter().map(spell).collect()
    }
}

impl EarlierHost {
    fn of(host: &Host, nics: &[&NicVerdict]) -> Option<Self> {
        let survey = host.survey.as_ref()?;
        let nic = |verdict: &&NicVerdict| {
            let port = survey.ports.iter().find(|port| port.nic == verdict.nic)?;
            let verdict = NicVerdict { finding: None, ..(*verdict).clone() };
            Some(EarlierNic {
                verdict,
                place: port.place.clone(),
                was_up: port.link.is_active(),
                facts: facts_of(port),
            })
        };
        let mut facts = survey.facts.clone();
        facts.remove(OWN_VERSION);
        Some(Self {
            name: host.name.clone(),
            facts,
            gpu_count: survey.gpus_present(),
            gpus: survey.gpus.iter().filter(|gpu| !gpu.is_off_the_bus).cloned().collect(),
            nics: nics.iter().filter_map(nic).collect(),
        })
    }
}

/// What stays the same on a port unless somebody changes it.
pub fn facts_of(port: &SurveyedPort) -> BTreeMap<String, String> {
    let rate = port.link.rate_gbps.filter(|_| port.link.is_active()).map(|gbps| format!("{gbps} Gb/s"));
    let further = [(PORT_RATE, rate), ("link layer", port.link.link_layer.map(|layer| layer.to_string()))];
    port.facts
        .clone()
        .into_iter()
        .chain(further.into_iter().filter_map(|(name, value)| Some((name.into(), value?))))
        .collect()
}

/// Traces find only some links, so only a subnet's own list can show that one is gone.
pub fn listed_links(evidence: &Evidence) -> Vec<[End; 2]> {
    let is_listed = |fabric: &&FabricRecord| {
        fabric.sources.iter().any(|source| source.used && source.kind == SourceKind::Ibnetdiscover)
    };
    let Some(fabric) = evidence.fabric.as_ref().filter(is_listed) else { return Vec::new() };
    let links = (0..fabric.graph.links.len()).map(|link| fabric.graph.link_ends(link));
    links.filter(|ends| ends.iter().all(|end| end.port.is_some())).collect()
}

pub fn link_gbps(evidence: &Evidence) -> Option<f64> {
    let placed = evidence.link_measurements.iter().filter(|measurement| measurement.stage == Stage::Links);
    median(placed.filter_map(|measurement| measurement.reading.gbps))
}
