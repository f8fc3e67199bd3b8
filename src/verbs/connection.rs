//! One end's queue pairs, with the registrations that they use.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use rdma_sys::ibv_qp_cap;

use super::queue::{CompletionQueue, QueuePair};
use super::{Domain, QueueId, Registration, Wiring, cm, memlock_advice};
use crate::failure::{fail, failure};

/// No call tells a NIC's inline limit, so a queue pair is asked for less until one is granted.
const INLINE_STEPS: [u32; 9] = [236, 220, 188, 128, 96, 64, 48, 28, 0];
/// Receives kept posted, as a multiple of the depth.
const RECEIVE_FACTOR: u32 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub qps: u32,
    /// Queue pair n belongs to thread n modulo this, which has a completion queue of its own.
    pub threads: u32,
    pub depth: u32,
    pub receives: bool,
    pub inline: Inline,
}

#[derive(Clone, Copy, Debug)]
pub enum Inline {
    Exactly(u32),
    UpTo(u32),
}

/// The fields drop in this order: no queue pair outlives memory that it may be writing.
pub struct Connection {
    pub(super) cm: Option<cm::Manager>,
    pub(super) queues: Vec<QueuePair>,
    pub(super) completions: Vec<Arc<CompletionQueue>>,
    pub payload: Registration,
    /// Host memory for the read that flushes the peer's device memory.
    pub scratch: Option<Registration>,
    pub inline: u32,
    pub receive_depth: u32,
}

impl Connection {
    pub fn new(
        domain: &Arc<Domain>,
        shape: Shape,
        payload: Registration,
        scratch: Option<Registration>,
    ) -> Result<Self> {
        let (name, limits) = (&domain.device.name, &domain.device.attributes);
        let (max_depth, max_entries) = (limits.max_qp_wr as u32, limits.max_cqe as u32);
        if shape.depth > max_depth {
            fail!(Unsupported, "--depth {} is more than the {max_depth} requests that {name} can queue", shape.depth);
        }
        let receive_depth = if shape.receives { (shape.depth * RECEIVE_FACTOR).max(16).min(max_depth) } else { 0 };
        // An error flushes every request and receive, signalled or not.
        let entries = shape.qps.div_ceil(shape.threads) * (shape.depth + receive_depth);
        if entries > max_entries {
            fail!(
                Unsupported,
                "this --qps and --depth need {entries} completions and a queue of {name} holds {max_entries}; \
                 lower them, or raise --threads"
            );
        }
        let completions = (0..shape.threads).map(|_| CompletionQueue::new(&domain.device, entries as i32));
        let completions =
            completions.collect::<io::Result<Vec<_>>>().map_err(|e| refusal("completion queue", name, &e))?;
        let create = |queue: usize, max_inline_data| {
            let (max_send_wr, max_recv_wr) = (shape.depth, receive_depth.max(1));
            let cap = ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data };
            QueuePair::new(domain, &completions[queue % completions.len()], cap)
        };
        let (first, inline) = step_down(shape.inline, name, |inline| create(0, inline))?;
        let rest = (1..shape.qps as usize).map(|queue| create(queue, inline));
        let queues = [Ok(first)].into_iter().chain(rest).collect::<io::Result<_>>();
        let queues = queues.map_err(|error| refusal("queue pair", name, &error))?;
        Ok(Self { cm: None, queues, completions, payload, scratch, inline, receive_depth })
    }

    pub fn ids(&self) -> Vec<QueueId> {
        self.queues.iter().map(|queue| queue.id).collect()
    }

    pub fn connect(&self, wiring: &Wiring, remote: &[QueueId]) -> Result<()> {
        if remote.len() != self.queues.len() {
            fail!(Protocol, "the peer made {} queue pairs for our {}", remote.len(), self.queues.len());
        }
        self.queues.iter().zip(remote).try_for_each(|(queue, remote)| queue.connect(wiring, *remote))
    }
}

fn step_down(inline: Inline, nic: &str, create: impl Fn(u32) -> io::Result<QueuePair>) -> Result<(QueuePair, u32)> {
    let (Inline::Exactly(wanted) | Inline::UpTo(wanted)) = inline;
    let mut outcome = create(wanted).map(|queue| (queue, wanted));
    for step in INLINE_STEPS.into_iter().filter(|step| *step < wanted) {
        outcome = outcome.or_else(|_| create(step).map(|queue| (queue, step)));
    }
    let (queue, granted) = outcome.map_err(|error| refusal("queue pair", nic, &error))?;
    if matches!(inline, Inline::Exactly(_)) && granted != wanted {
        fail!(Unsupported, "{nic} does not grant --inline {wanted}; it does grant {granted}");
    }
    Ok((queue, granted))
}

fn refusal(what: &str, nic: &str, error: &io::Error) -> anyhow::Error {
    let advice = memlock_advice(error).unwrap_or("try a smaller --depth or fewer --qps".into());
    failure!(Unsupported, "cannot create a {what} on {nic}: {error}; {advice}")
}
