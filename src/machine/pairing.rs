//! Which NIC serves which GPU.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pair {
    /// The accelerator's PCI address.
    pub gpu: String,
    pub nic: String,
    pub distance: Distance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Distance {
    Switch,
    Root,
    Numa,
    Unknown,
    Far,
}
