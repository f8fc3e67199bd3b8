//! What `traffic` is asked for, beside the settings that it shares with `accept`.

use plan::{Class, Limits};

use super::pattern::Pattern;

pub struct Request {
    pub pattern: Pattern,
    pub seed: u64,
    pub rate_gbps: Option<f64>,
    pub probe: Option<Class>,
    pub rounds: Option<u32>,
    pub limits: Limits,
    pub repeat: u32,
}
