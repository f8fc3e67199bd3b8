//! What the two ends say to each other after the greeting. The client leads.
//!
//! A server refuses a field of a plan that it does not know, so a newer client leaves out what was not asked for.

use serde::{Deserialize, Serialize};

use super::result::End;
use crate::failure::Failure;
use crate::machine::ceiling::Ceiling;
use crate::machine::counters::Counters;
use crate::measure::crew::Window;
use crate::measure::payload::Verdict;
use crate::measure::row::Row;
use crate::plan::{Fabric, Length, Memory, Placement, RowPlan};
use crate::verbs::path::{Offer, Path};
use crate::verbs::{Keys, QueueId, Rendezvous};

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
    Context(Context),
    Finish(Option<Ceiling>),

    // Within a row.
    Queues(Endpoint),
    Sockets(Rendezvous),
    /// A round of this length follows, or the row is over.
    Round(Option<Length>),
    Ready,
    /// Under `--bidir`: this end's window has closed.
    Closed,
    Drained(Drained),
    Flushed,
    Checked(Verdict),

    /// The last message of a run that ends early. With no failure, it answers the peer's.
    Farewell(Farewell),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub fabric: Fabric,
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
    pub pcie: Option<Ceiling>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Context {
    pub counters: Option<Counters>,
    pub events: Vec<String>,
    /// What is wrong with this end's machine.
    pub faults: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub queues: Vec<QueueId>,
    pub keys: Keys,
    pub rendezvous: Option<Rendezvous>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Drained {
    /// By each queue, since the row began.
    pub posted: Vec<u64>,
    pub window: Option<Window>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Farewell {
    pub failure: Option<Failure>,
    pub context: Context,
}

impl Context {
    pub fn note_in(self, end: &mut End) {
        (end.counters, end.events) = (self.counters, self.events);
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

pub(super) use take;
