//! What the two NICs of a run can do, which decides the rows that the flags leave open.

use super::{Op, QpType};

/// The default is what any reliable connection has.
#[derive(Clone, Debug, Default)]
pub struct Abilities {
    pub qp_type: QpType,
    /// The operations that this type of queue pair has and these NICs lack, each with the reason.
    pub lacks: Vec<(Op, String)>,
    /// The largest send, where that is one packet.
    pub max_send: Option<u64>,
    /// Every request must ask for a completion.
    pub signals_all: bool,
}

impl Abilities {
    pub fn why_not(&self, op: Op) -> Option<&str> {
        self.lacks.iter().find(|(lacking, _)| *lacking == op).map(|(_, reason)| reason.as_str())
    }
}
