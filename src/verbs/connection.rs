//! One end's queue pairs, with the memory regions that they use.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use rdma_sys::ibv_qp_cap;

use super::completion_queue::CompletionQueue;
use super::queue_pair::QueuePair;
use super::{MemoryRegion, ProtectionDomain, QpAttrs, QueueId, cm, memlock_advice};
use crate::failure::{fail, failure};

/// No call tells a NIC's inline limit, so a queue pair is asked for less until one is granted.
const INLINE_STEPS: [u32; 9] = [236, 220, 188, 128, 96, 64, 48, 28, 0];
/// Its hns provider copies small messages to their receives with the CPU, and has no switch to stop that.
const HUAWEI: u32 = 0x19e5;

#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub qps: u32,
    /// Queue pair n belongs to thread n modulo this, which has a completion queue of its own.
    pub threads: u32,
    pub depth: u32,
    /// The receives that each queue pair should hold. A NIC that holds fewer gets as many as it can.
    pub receive_depth: u32,
    /// The receives take payload, and not only immediate data.
    pub receives_payload: bool,
    pub inline: Inline,
}

#[derive(Clone, Copy, Debug)]
pub enum Inline {
    Exactly(u32),
    UpTo(u32),
}

/// The fields drop in this order: no queue pair outlives memory that it may be writing.
pub struct Connection {
    pub(super) cm: Option<cm::CmChannel>,
    pub(super) queues: Vec<QueuePair>,
    pub(super) completion_queues: Vec<Arc<CompletionQueue>>,
    pub payload: MemoryRegion,
    /// Host memory for the read that flushes the peer's device memory.
    pub(super) scratch: Option<MemoryRegion>,
    /// The most bytes that a request can carry inline.
    pub inline: u32,
    pub receive_depth: u32,
}

impl Connection {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        config: QpConfig,
        payload: MemoryRegion,
        scratch: Option<MemoryRegion>,
    ) -> Result<Self> {
        let name = &domain.device.name;
        let limits = &domain.device.attributes;
        let max_depth = limits.max_qp_wr as u32;
        let max_entries = limits.max_cqe as u32;
        if config.depth > max_depth {
            fail!(Unsupported, "--depth {} is more than the {max_depth} requests that {name} can queue", config.depth);
        }
        if limits.vendor_id == HUAWEI && config.receives_payload && !payload.is_host_memory() {
            fail!(
                Unsupported,
                "{name} may have the CPU copy what it receives, which crashes on device memory; use --op write or read"
            );
        }
        let receive_depth = config.receive_depth.min(max_depth);
        // An error flushes every request and receive, signalled or not.
        let entries = config.qps.div_ceil(config.threads) * (config.depth + receive_depth);
        if entries > max_entries {
            fail!(
                Unsupported,
                "this --qps and --depth need {entries} completions and a queue of {name} holds {max_entries}; \
                 lower them, or raise --threads"
            );
        }
        let completions = (0..config.threads).map(|_| CompletionQueue::new(&domain.device, entries as i32));
        let completions =
            completions.collect::<io::Result<Vec<_>>>().map_err(|e| refusal("completion queue", name, &e))?;
        let create = |queue: usize, depth: u32, max_inline_data| {
            let max_recv_wr = (u64::from(receive_depth) * u64::from(depth) / u64::from(config.depth)).max(1) as u32;
            let cap = ibv_qp_cap { max_send_wr: depth, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data };
            QueuePair::new(domain, &completions[queue % completions.len()], cap)
        };
        let first = create_first(&config, name, |depth, inline| create(0, depth, inline))?;
        let inline = first.inline;
        let rest = (1..config.qps as usize).map(|queue| create(queue, config.depth, inline));
        let queues = [Ok(first)].into_iter().chain(rest).collect::<io::Result<_>>();
        let queues = queues.map_err(|error| refusal("queue pair", name, &error))?;
        Ok(Self { cm: None, queues, completion_queues: completions, payload, scratch, inline, receive_depth })
    }

    pub fn ids(&self) -> Vec<QueueId> {
        self.queues.iter().map(|queue| queue.id).collect()
    }

    pub fn connect(&self, attrs: &QpAttrs, remote: &[QueueId]) -> Result<()> {
        if remote.len() != self.queues.len() {
            fail!(Protocol, "the peer made {} queue pairs for our {}", remote.len(), self.queues.len());
        }
        let mut labels = attrs.flow_labels.iter().copied().cycle();
        let mut own = attrs.clone();
        self.queues.iter().zip(remote).try_for_each(|(queue, remote)| {
            own.flow_labels = Vec::from_iter(labels.next());
            queue.connect(&own, *remote)
        })
    }
}

/// `create` takes a depth and an inline size. A refusal names the one that is past the provider's limit, and that limit.
fn create_first(config: &QpConfig, nic: &str, create: impl Fn(u32, u32) -> io::Result<QueuePair>) -> Result<QueuePair> {
    let depth = config.depth;
    let (Inline::Exactly(wanted) | Inline::UpTo(wanted)) = config.inline;
    let mut outcome = create(depth, wanted);
    for step in INLINE_STEPS.into_iter().filter(|step| *step < wanted) {
        outcome = outcome.or_else(|_| create(depth, step));
    }
    let queue = outcome.map_err(|error| {
        let most = (error.kind() == io::ErrorKind::InvalidInput)
            .then(|| largest_below(depth, |depth| create(depth, 0).is_ok()));
        match most {
            Some(most @ 1..) => failure!(Unsupported, "{nic} does not grant --depth {depth}; it does grant {most}"),
            _ => refusal("queue pair", nic, &error),
        }
    })?;
    if matches!(config.inline, Inline::Exactly(_)) && queue.inline < wanted {
        let most = largest_below(wanted, |bytes| create(depth, bytes).is_ok_and(|queue| queue.inline == bytes));
        fail!(Unsupported, "{nic} does not grant --inline {wanted}; it does grant {most} at a depth of {depth}");
    }
    Ok(queue)
}

/// By bisection. 0 if nothing is granted.
fn largest_below(mut refused: u32, is_granted: impl Fn(u32) -> bool) -> u32 {
    let mut granted = 0;
    while refused - granted > 1 {
        let middle = granted.midpoint(refused);
        if is_granted(middle) { granted = middle } else { refused = middle }
    }
    granted
}

fn refusal(what: &str, nic: &str, error: &io::Error) -> anyhow::Error {
    let advice = memlock_advice(error).unwrap_or("try a smaller --depth or fewer --qps".into());
    failure!(Unsupported, "cannot create a {what} on {nic}: {error}; {advice}")
}
