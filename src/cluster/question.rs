//! What a host can be asked about the fabric. Answering changes nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::fabric::sources::diags::{self, Via};
use crate::fabric::sources::lldp_listener::Heard;
use crate::fabric::sources::port_errors::PortErrors;
use crate::fabric::sources::tracer::TraceOrder;
use crate::fabric::subnet::Tables;
use crate::fabric::traces::Traced;
use crate::machine::physical::{self, FecCounts, PhysicalPort};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    Neighbours {
        interfaces: Vec<String>,
        wait: Duration,
    },
    /// One for each NIC, all at once.
    Traces(Vec<TraceOrder>),
    Subnet(Via),
    Tables(Via),
    PortErrors(Via),
    FecCounts(Vec<PhysicalPort>),
}

/// A list is in the order of its question's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Neighbours(Vec<Heard>),
    Traces(Vec<Result<Vec<Traced>, String>>),
    /// What `ibnetdiscover` printed.
    Subnet(String),
    Tables(Tables),
    PortErrors(Vec<PortErrors>),
    FecCounts(Vec<Option<FecCounts>>),
    /// With the reason.
    Unknown(String),
}

impl Question {
    /// The longest that a host may work on it.
    pub fn timeout(&self) -> Duration {
        match self {
            Question::Neighbours { wait, .. } => *wait + Duration::from_secs(5),
            Question::Traces(orders) => orders.iter().map(|order| order.timeout).max().unwrap_or_default(),
            Question::Subnet(_) | Question::Tables(_) | Question::PortErrors(_) => diags::TIMEOUT,
            Question::FecCounts(_) => physical::TIMEOUT,
        }
    }
}
