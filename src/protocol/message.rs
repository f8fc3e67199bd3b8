//! What the two ends say to each other after the greeting. The client leads.

use serde::{Deserialize, Serialize};

use super::wire::{
    Length, Offer, Path, PathOptions, PayloadCheck, Placement, RdmaAddress, Rendezvous, RowPlan, Throughput,
};
use crate::failure::Failure;
use crate::machine::ceiling::Ceiling;
use crate::machine::counters::Counters;
use crate::measure::result::End;
use crate::measure::row::Row;
use crate::plan::Memory;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Heartbeat,

    // Opening a run.
    Open(Box<Request>),
    /// Another run has this port.
    Waiting(String),
    Granted(Box<Grant>),
    Settled(Box<Settled>),

    // The client's commands.
    Row(RowPlan),
    Measured(Box<Row>),
    Inspect,
    #[serde(rename = "context")]
    Diagnostics(Diagnostics),
    Finish(Option<Ceiling>),

    // Within a row.
    Queues(RdmaAddress),
    Sockets(Rendezvous),
    /// A round of this length follows, or the row is over.
    Round(Option<Length>),
    Ready,
    /// Under `--bidir`: this end's window has closed.
    Closed,
    Drained(Drained),
    /// After both ends have drained, where messages may be lost.
    Arrived(Arrived),
    Flushed,
    Checked(PayloadCheck),

    /// Between two stand-ins for perftest: the bytes of one of its steps, in hexadecimal.
    Step(String),

    /// The last message of a run that ends early. With no failure, it answers the peer's.
    Farewell(Farewell),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    #[serde(rename = "fabric")]
    pub options: PathOptions,
    /// For the server's end. Where it names no memory, and the server does not either, `kind` holds.
    pub placement: Placement,
    pub kind: Memory,
    /// The pool that goes with `kind`.
    pub pool: Option<String>,
    pub offer: Offer,
    /// The most that any row needs at the server.
    pub buffer_bytes: u64,
    pub threads: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Grant {
    /// `None` over TCP.
    pub path: Option<Path>,
    pub memory: Memory,
    pub boot_id: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Settled {
    pub end: End,
    pub boot_id: Option<String>,
    /// The partition that `--pkey-index` named, which the other end looks up in its own table.
    pub partition: Option<u16>,
    /// All the partition keys of its port. An end that lists none uses index 0, unless a partition is named.
    #[serde(default)]
    pub pkeys: Vec<u16>,
    pub pcie: Option<Ceiling>,
    pub warnings: Vec<String>,
}

/// What has happened to one end's port since the run began.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Diagnostics {
    pub counters: Option<Counters>,
    pub events: Vec<String>,
    /// What is wrong with this end's machine.
    pub faults: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Drained {
    /// By each queue, since the row began.
    pub posted: Vec<u64>,
    pub window: Option<Throughput>,
}

/// What one end has received in a round.
#[derive(Debug, Serialize, Deserialize)]
pub struct Arrived {
    pub messages: u64,
    /// From the first of them to the last, at an end that did nothing else.
    pub seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Farewell {
    pub failure: Option<Failure>,
    #[serde(rename = "context")]
    pub diagnostics: Diagnostics,
}

impl Message {
    /// The farewell of an end that fails before its run has begun.
    pub fn refusal(error: &anyhow::Error) -> Self {
        Self::Farewell(Farewell { failure: Some(Failure::of(error)), diagnostics: Diagnostics::default() })
    }
}

impl Diagnostics {
    pub fn note_in(self, end: &mut End) {
        end.counters = self.counters;
        end.events = self.events;
    }
}

/// The value inside the message that must come next: `take!(channel.receive()?, Message::Row(row) => row)`.
macro_rules! take {
    ($message:expr, $wanted:pat $(=> $value:expr)?) => {
        match $message {
            $wanted => { $($value)? }
            _ => $crate::failure::fail!(Protocol, "the peer spoke out of turn; run the same version on both ends"),
        }
    };
}

pub(crate) use take;
