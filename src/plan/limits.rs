//! What every row must meet.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    pub min_gbps: Option<f64>,
    pub min_interval_gbps: Option<f64>,
    pub max_latency_us: Option<f64>,
}
