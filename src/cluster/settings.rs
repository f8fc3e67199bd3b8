//! What a run measures.

use std::time::Duration;

use backends::Kind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::plan::Test;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ClusterSettings")]
pub struct Settings {
    #[serde(with = "kind_name")]
    #[schemars(with = "String")]
    pub memory: Kind,
    /// `bw` is an RDMA write of `size` bytes, and `lat` an RDMA read of 8.
    pub tests: Vec<Test>,
    /// Of each test of each measurement.
    pub seconds: f64,
    pub size: u64,
    /// Null is the default of `client`.
    pub depth: Option<u32>,
    pub qps: Option<u32>,
    pub tclass: Option<u8>,
    pub sl: Option<u8>,
    /// The rails that were chosen, or none for all.
    pub nics: Vec<String>,
    pub excluded_nics: Vec<String>,
    pub all_pairs: bool,
    pub cross_rail: bool,
    pub soak_seconds: Option<f64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            memory: Kind::Host,
            tests: vec![Test::Bw, Test::Lat],
            seconds: 2.0,
            size: 1 << 20,
            depth: None,
            qps: None,
            tclass: None,
            sl: None,
            nics: Vec::new(),
            excluded_nics: Vec::new(),
            all_pairs: false,
            cross_rail: false,
            soak_seconds: None,
        }
    }
}

impl Settings {
    /// The kinds of memory that loopback goes through, the host's first.
    pub fn memories(&self) -> Vec<Kind> {
        let mut kinds = vec![Kind::Host, self.memory];
        kinds.dedup();
        kinds
    }
}

/// To the millisecond. A saved result may hold any number.
pub fn duration(seconds: f64) -> Duration {
    Duration::from_millis((seconds * 1e3).round().clamp(1.0, 1e12) as u64)
}

/// A kind of memory in JSON.
pub(super) mod kind_name {
    use backends::Kind;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(kind: &Kind, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(kind.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(name: D) -> Result<Kind, D::Error> {
        String::deserialize(name)?.parse().map_err(serde::de::Error::custom)
    }
}
