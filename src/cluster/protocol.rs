//! What the coordinator and an agent say to each other: a line of JSON at a time, behind a mark.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::evidence::{Kind, Reading, Survey};
use super::settings::kind_name;

pub const VERSION: u32 = 1;
/// What is not behind this mark is a login banner or the like.
const MARK: &str = "@rdma-gpu-bench@";
/// How long `devices` or `doctor` may take. A GPU runtime can need most of a minute to start.
pub const SURVEY_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    /// Start the server and survey the host. With `local`, all agents are on one machine, and keep to its loopback.
    Start {
        token: String,
        local: bool,
        #[serde(with = "kind_name")]
        memory: Kind,
    },
    /// Run this binary with each list of arguments in turn, giving each `seconds` at most.
    Measure {
        id: usize,
        runs: Vec<Vec<String>>,
        seconds: u64,
    },
    Alive,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// The first line. Every version begins with it, and keeps these fields.
    Hello {
        protocol: u32,
        version: String,
        machine: String,
        door: Option<Door>,
    },
    Ready {
        server: SocketAddr,
        survey: Survey,
    },
    Measured {
        id: usize,
        reading: Reading,
        emulated: Option<String>,
    },
    /// The last line of an agent that cannot go on.
    Failed(String),
    Alive,
}

/// Where an agent waits for the coordinator, when it shares its standard streams with others.
#[derive(Serialize, Deserialize)]
pub struct Door {
    pub address: SocketAddr,
    /// The first line that it must be sent. It opens the door once.
    pub key: String,
}

pub fn encode(message: &impl Serialize) -> String {
    format!("{MARK}{}\n", serde_json::to_string(message).expect("a message has only text for keys"))
}

/// None for a line that is not the protocol's.
pub fn decode<T: serde::de::DeserializeOwned>(line: &str) -> Option<serde_json::Result<T>> {
    line.split_once(MARK).map(|(_, message)| serde_json::from_str(message))
}

pub fn secret() -> anyhow::Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("cannot make a secret: {error}"))?;
    Ok(hex::encode(bytes))
}
