//! What on this machine would spoil GPU RDMA.

pub mod inventory;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub id: String,
    /// A NIC, a NIC's port as `NAME:PORT`, a PCI address, or `host`.
    pub subject: String,
    pub status: Health,
    pub evidence: String,
    /// The fix, or what it would take to know. Empty when the status is `ok`.
    pub action: String,
    /// The NICs whose traffic it bears on. Empty when it is the whole host's.
    pub nics: Vec<String>,
    /// It bears on accelerator memory alone.
    pub accelerator_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    Unknown,
    Warn,
    Fail,
}
pub fn faults_on_path(_: &crate::machine::Machine, _: &str, _: Option<&str>) -> Vec<String> {
    Vec::new()
}
