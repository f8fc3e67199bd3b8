//! A port's error, retransmit and congestion counters.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Counters {
    pub rose: Vec<Rise>,
    /// Counters that could not be read, are stuck at their maximum, or were reset meanwhile.
    pub unknown: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rise {
    pub name: String,
    pub class: Class,
    pub by: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// Symbol and CRC errors and link flaps, which belong to this port's own cable.
    Link,
    /// Errors on the NIC's PCIe link.
    Pcie,
    /// Any other error or drop.
    Error,
    /// Packets lost or sent again anywhere on the path: both ends count them.
    Retransmit,
    Congestion,
}
