//! What the coordinator and an agent say to each other: a line of JSON at a time, behind a mark.
//!
//! The two are one release. A job goes `Listen`, `Listening`, `Connect`, then `Ready` and `Start` for each row,
//! `Measured`, and last `End` and `Ended`. The ranks of a pattern get `Open` and then each `Step`, and end alike.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::evidence::{Failure, Kind, Reading, Survey};
use super::question::Question;
use super::secret::Secret;
use super::settings::kind_name;
use crate::machine::counters::Rise;
use crate::measure::dips::Dip;
use crate::plan::{Placement, Plan};
use crate::session::mesh::{Answer, RankPlan, Step};

pub const VERSION: u32 = 4;
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// What is not behind this mark is a login banner or the like.
const MARK: &str = "@rdma-gpu-bench@";
/// How long a host's survey may take. A GPU runtime can need most of a minute to start.
pub const SURVEY_TIMEOUT: Duration = Duration::from_secs(240);

/// No two flows of a run have the same.
pub type FlowId = usize;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    Survey {
        /// The secret that a flow's two ends prove to each other, under the pad of the agent's hello.
        secret: Secret,
        /// All agents are on one machine, and keep to its loopback.
        local: bool,
        scope: SurveyScope,
    },
    /// About the fabric. The answer comes in parts that carry the same number.
    Ask {
        number: usize,
        question: Question,
    },
    /// Be the receiving end of a flow.
    Listen {
        flow: FlowId,
        placement: Placement,
        /// Tell of each rise of the port's error counters.
        watches_counters: bool,
    },
    /// Be the sending end. Without a peer the flow is a loopback, and both ends are here.
    Connect {
        flow: FlowId,
        plan: Box<Plan>,
        peer: Option<SocketAddr>,
    },
    /// Every flow that is ready starts its row at this time of the host's monotonic clock.
    Start {
        at: Duration,
    },
    /// Be a rank of a pattern. It counts as a flow.
    Open {
        rank: FlowId,
        plan: Box<RankPlan>,
    },
    Step {
        rank: FlowId,
        step: Step,
    },
    /// Stop whatever is left of the job.
    End,
    /// The user has ended the run: every flow gives what it has measured so far.
    Interrupt,
    Alive,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Hello(AgentHello),
    Surveyed(Box<Survey>, #[serde(with = "kind_name")] Kind),
    /// Together, the parts are the answer's JSON.
    Answer {
        number: usize,
        part: String,
        is_last: bool,
    },
    Listening {
        flow: FlowId,
        address: SocketAddr,
    },
    /// The flow's next row is connected and warm, and waits for `Start`.
    Ready {
        flow: FlowId,
        so_far: FlowResult,
    },
    /// While a flow of a soak runs.
    Live {
        flow: FlowId,
        news: News,
    },
    Measured {
        flow: FlowId,
        result: FlowResult,
    },
    Answered {
        rank: FlowId,
        answer: Answer,
    },
    /// One end of the flow crashed or could not start.
    Broken {
        flow: FlowId,
        failure: Failure,
    },
    Ended,
    /// The last line of an agent that cannot go on.
    Failed(String),
    /// With the time of the host's monotonic clock.
    Alive(Duration),
}

/// Times are on the monotonic clock of the host that tells it.
#[derive(Serialize, Deserialize)]
pub enum News {
    /// The flow's interval of this number.
    Rate {
        number: u64,
        at: Duration,
        gbps: f64,
    },
    Dip {
        at: Duration,
        dip: Dip,
    },
    /// At the receiving end.
    Counted {
        during: Range<Duration>,
        rises: Vec<Rise>,
    },
}

/// What a host's checks are held against.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SurveyScope {
    #[serde(with = "kind_name")]
    pub memory: Kind,
    /// The host's own accelerators take the place of `memory`, if it has any.
    pub finds_memory: bool,
    pub traffic_class: Option<u8>,
    /// It must be quick, and spare what a job is using.
    pub is_of_a_check: bool,
}

/// The first line. Every release begins with it, and keeps its first three fields.
#[derive(Serialize, Deserialize)]
pub struct AgentHello {
    pub protocol: u32,
    pub version: String,
    pub machine: String,
    /// It crosses the launcher's own channel, so the run's secret never crosses a plain connection in clear.
    #[serde(default)]
    pub pad: Secret,
    pub control: Option<ControlAddress>,
}

/// Where an agent waits for the coordinator, when it shares its standard streams with other agents.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ControlAddress {
    pub address: SocketAddr,
    /// The coordinator proves that it holds this, and never sends it.
    pub key: Secret,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FlowResult {
    pub reading: Reading,
    /// When the first row was timed, on the sending host's monotonic clock.
    pub window: Option<Range<Duration>>,
    pub emulated: Option<String>,
}

impl AgentHello {
    /// Why this agent cannot work with this coordinator.
    pub fn mismatch(&self) -> Option<String> {
        let Self { protocol, version, .. } = self;
        (*protocol != VERSION || version != RELEASE).then(|| {
            format!(
                "its binary is another release: {version} speaks protocol {protocol}, and this is {RELEASE} with protocol \
                 {VERSION}; use --copy-binary"
            )
        })
    }
}

pub fn encode(message: &impl Serialize) -> String {
    format!("{MARK}{}\n", serde_json::to_string(message).expect("a message has only text for keys"))
}

/// None for a line that is not the protocol's.
pub fn decode<T: serde::de::DeserializeOwned>(line: &str) -> Option<serde_json::Result<T>> {
    line.split_once(MARK).map(|(_, message)| serde_json::from_str(message))
}
