//! The most that a path can carry.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ceiling {
    /// Payload, in one direction.
    pub gbps: f64,
    /// What sets it.
    pub limit: String,
}
