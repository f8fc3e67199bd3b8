//! What the timed loops post to, and what each kind of transport guarantees.

mod guarantees;
mod queues;
pub mod rdma;
pub mod tcp;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use backends::Buffer;

use crate::plan::{Post, RowPlan};
use crate::verbs::Negotiated;
pub use guarantees::Guarantees;
pub use queues::{Completion, CompletionBatch, MOST_COMPLETIONS, Queues, Tagged};

/// One end's way of moving messages. Each row connects queues of its own, so a size is measured alike alone and in a sweep.
pub trait Transport {
    type Queues: Queues;
    /// What one end must tell the other before the two can connect.
    type Address;

    fn guarantees(&self) -> Guarantees;

    /// Both ends call it for the same row. `buffer` is laid out for that row.
    fn connect(
        &self,
        row: &RowPlan,
        buffer: &Arc<dyn Buffer>,
        peer: &dyn Peer<Self::Address>,
    ) -> Result<Connected<Self::Queues>>;
}

/// The other end, as a transport that is connecting reaches it.
pub trait Peer<A> {
    fn tell(&self, address: A) -> Result<()>;

    fn hear(&self) -> Result<A>;

    /// Fails once the run is over.
    fn check(&self) -> Result<()>;
}

pub struct Connected<Q> {
    /// One for each thread.
    pub queues: Vec<Q>,
    pub granted: Granted,
}

/// The settings that are in force. `None` is one that the transport does not have.
#[derive(Clone, Default)]
pub struct Granted {
    pub post: Option<Post>,
    pub inline: Option<u32>,
    pub relaxed_ordering: Option<bool>,
    pub reads_in_flight: Option<u32>,
    pub ack_timeout: Option<Duration>,
    pub retry_count: Option<u8>,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub pkey: Option<u16>,
    pub flow_labels: Vec<u32>,
    pub negotiated: Negotiated,
}
