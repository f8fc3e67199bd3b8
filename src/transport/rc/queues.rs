//! One thread's queue pairs.

use std::io;
use std::sync::Arc;

use anyhow::Result;

use crate::failure::failure;
use crate::plan::{Batching, Layout, Notify, Op, Role, RowPlan, Test};
use crate::transport::{Completion, CompletionBatch, Queues};
use crate::verbs::{
    Connection, Inline, MrKeys, Opcode, Poller, QpConfig, ReceiveChain, RemoteAddr, SendChain, describe_status,
};

/// A work request's id holds its queue above bit 32, and below that how many requests it completes. This bit marks a receive.
const RECEIVE: u64 = 1 << 63;
/// Receives are posted this many at a time.
const RECEIVE_BATCH: u32 = 16;
/// With more, a write no longer fits the one cache line of a request, and the CPU's copy costs message rate.
const BANDWIDTH_INLINE: u32 = 28;
/// With more, a request no longer fits the 256 bytes that mlx5 writes straight to the NIC. A write's header is longer.
const SEND_LATENCY_INLINE: u32 = 236;
const WRITE_LATENCY_INLINE: u32 = 220;

/// A queue pair's slots in the peer's buffer.
#[derive(Clone)]
pub struct RemoteArea {
    pub keys: MrKeys,
    pub start: u64,
}

/// The peer's memory.
pub struct RemoteBuffers {
    /// For each queue pair: what its writes go to, or its reads come from.
    pub areas: Vec<RemoteArea>,
    /// A byte of its target half, which a flush reads.
    pub target: Option<RemoteAddr>,
}

/// Goes round the slots of one area.
struct Cursor {
    start: u64,
    slot: u64,
}

struct Queue {
    /// Its number in the connection.
    number: usize,
    chain: SendChain,
    local: Cursor,
    remote: Cursor,
    remote_keys: MrKeys,
    posted: u64,
    unsignalled: u32,
    receiving: Option<Receiving>,
}

struct Receiving {
    chain: ReceiveChain,
    target: Cursor,
    /// Receives that have been taken and not yet replaced.
    missing: u32,
}

pub struct RcQueues {
    queues: Vec<Queue>,
    poller: Poller,
    connection: Arc<Connection>,
    layout: Layout,
    opcode: Opcode,
    size: u32,
    batching: Batching,
    /// No request changes from one post to the next, but for the signal at a chain's end.
    steady: bool,
    received: u64,
    /// Queues that miss a batch of receives.
    needs_refill: Vec<u32>,
    remote_target: Option<RemoteAddr>,
}

/// The queue pairs that `row` needs at this end.
pub fn config(row: &RowPlan, role: Role, is_host_memory: bool) -> QpConfig {
    let inline = match row.tuning.inline {
        _ if !row.op.needs().may_inline || !row.initiates(role) || !is_host_memory => Inline::Exactly(0),
        Some(bytes) => Inline::Exactly(bytes),
        None if row.test == Test::Bw => Inline::UpTo(BANDWIDTH_INLINE),
        None if row.op.needs().addresses_peer => Inline::UpTo(WRITE_LATENCY_INLINE),
        None => Inline::UpTo(SEND_LATENCY_INLINE),
    };
    let receive_depth = if row.receives(role) { receive_depth(row) } else { 0 };
    let receives_payload = row.receives(role) && row.op.needs().consumes_receive;
    QpConfig { qps: row.qps, threads: row.threads, depth: row.depth(), receive_depth, receives_payload, inline }
}

/// Receives are replaced only once a batch is missing, so what is left then must still cover the sender's depth.
fn receive_depth(row: &RowPlan) -> u32 {
    row.receive_depth().max(2 * RECEIVE_BATCH)
}

impl Cursor {
    #[inline]
    fn next(&mut self, layout: &Layout) -> u64 {
        let offset = self.start + self.slot * layout.stride;
        self.slot = if self.slot + 1 == layout.slots { 0 } else { self.slot + 1 };
        offset
    }
}

impl RcQueues {
    /// One for each thread, with its receives posted. `connection` was made from [`config`], and is connected.
    pub fn new(connection: Connection, row: &RowPlan, layout: Layout, remote: &RemoteBuffers) -> Result<Vec<Self>> {
        let connection = Arc::new(connection);
        let opcode = match (row.op, row.notify) {
            (Op::Write, Some(Notify::Immediate)) => Opcode::WriteWithImmediate,
            (Op::Write, Some(Notify::Poll) | None) => Opcode::Write,
            (Op::Read, _) => Opcode::Read,
            (Op::Send, _) => Opcode::Send,
        };
        let of_thread = |thread: u32| {
            let numbers = (thread..row.qps).step_by(row.threads as usize);
            let queues = numbers
                .zip(0..)
                .map(|(number, own)| Queue::new(&connection, row, &layout, remote, number as usize, own));
            let mut queues_of_thread = Self {
                queues: queues.collect(),
                poller: Poller::new(&connection, thread as usize),
                connection: connection.clone(),
                layout,
                opcode,
                size: 0,
                batching: Batching::SINGLE,
                steady: false,
                received: 0,
                needs_refill: (0..row.qps).collect(),
                remote_target: remote.target,
            };
            queues_of_thread.needs_refill.truncate(queues_of_thread.queues.len());
            queues_of_thread.refill_receives()?;
            queues_of_thread.tune(row.size, row.batching(row.depth()));
            Ok(queues_of_thread)
        };
        (0..row.threads).map(of_thread).collect()
    }

    /// Sets the addresses and signals of a whole chain once, for when they are the same in every post.
    fn settle_chain(&mut self, own: usize) {
        let Batching { batch, signal_every } = self.batching;
        let queue = &mut self.queues[own];
        for at in 0..batch {
            queue.aim_at_next_slot(at as usize, &self.layout);
            queue.chain.signal(at as usize, (at + 1).is_multiple_of(signal_every).then_some(id(own, signal_every)));
        }
    }

    /// Sets each request before it is posted: for slots that rotate, an uneven batching, or a stream's last requests.
    #[inline(never)]
    fn post_one_by_one(&mut self, own: usize, count: u32, last: bool) -> io::Result<()> {
        let Batching { batch, signal_every } = self.batching;
        let queue = &mut self.queues[own];
        let mut left = count;
        while left > 0 {
            let first = batch.saturating_sub(left) as usize;
            for at in first..batch as usize {
                left -= 1;
                queue.unsignalled += 1;
                let signals = queue.unsignalled == signal_every || (last && left == 0);
                queue.chain.signal(at, signals.then(|| id(own, std::mem::take(&mut queue.unsignalled))));
                queue.aim_at_next_slot(at, &self.layout);
            }
            queue.chain.post_tail(first)?;
        }
        if self.steady {
            self.settle_chain(own);
        }
        Ok(())
    }

    #[inline(always)]
    fn poll_once(&mut self, batch: &mut CompletionBatch, filled: &mut usize) -> Result<()> {
        let completions = self.poller.poll().ok_or_else(broken_queue)?;
        for completion in completions {
            let id = completion.id();
            let queue = ((completion.id() & !RECEIVE) >> 32) as u32;
            if let Some(fault) = completion.fault() {
                return Err(failed(id, fault));
            }
            if id & RECEIVE == 0 {
                match batch.get_mut(filled.wrapping_sub(1)) {
                    Some(previous) if previous.queue == queue => previous.count += id as u32,
                    _ => (batch[*filled], *filled) = (Completion { queue, count: id as u32 }, *filled + 1),
                }
            } else if self.opcode == Opcode::Send && completion.bytes() != self.size {
                let (bytes, size) = (completion.bytes(), self.size);
                return Err(failure!(Mismatch, "a message of {bytes} bytes arrived in place of one of {size}"));
            } else if let Some(receiving) = &mut self.queues[queue as usize].receiving {
                self.received += 1;
                receiving.missing += 1;
                if receiving.missing == RECEIVE_BATCH {
                    self.needs_refill.push(queue);
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn refill_receives(&mut self) -> Result<()> {
        for own in self.needs_refill.drain(..) {
            let Some(Receiving { chain, target, missing }) = &mut self.queues[own as usize].receiving else { continue };
            while *missing >= RECEIVE_BATCH {
                chain.post(|| target.next(&self.layout)).map_err(|error| refused("receive", &error))?;
                *missing -= RECEIVE_BATCH;
            }
        }
        Ok(())
    }
}

impl Queue {
    #[inline]
    fn aim_at_next_slot(&mut self, at: usize, layout: &Layout) {
        self.chain.aim(at, self.local.next(layout), self.remote_keys.locate(self.remote.next(layout)));
    }

    /// Posts the steady chain `batches` times, and signals its end where the batching, which is longer, says so.
    #[inline(always)]
    fn post_group(
        &mut self,
        own: usize,
        mut batches: u32,
        Batching { batch, signal_every }: Batching,
    ) -> io::Result<()> {
        loop {
            let until_signal = signal_every - self.unsignalled;
            let silent = (if batch == 1 { until_signal } else { until_signal / batch } - 1).min(batches);
            self.chain.post(silent)?;
            self.unsignalled += silent * batch;
            if batches == silent {
                return Ok(());
            }
            self.chain.signal(batch as usize - 1, Some(id(own, signal_every)));
            self.chain.post(1)?;
            self.chain.signal(batch as usize - 1, None);
            (self.unsignalled, batches) = (0, batches - silent - 1);
        }
    }

    fn new(
        connection: &Arc<Connection>,
        row: &RowPlan,
        layout: &Layout,
        remote: &RemoteBuffers,
        number: usize,
        own: usize,
    ) -> Self {
        let cursor = |half: u64| Cursor { start: half + layout.area(number), slot: 0 };
        let receiving = (connection.receive_depth > 0).then(|| Receiving {
            chain: ReceiveChain::new(connection, number, RECEIVE | id(own, 0), row.size as u32, RECEIVE_BATCH as usize),
            target: cursor(layout.target.unwrap_or(0)),
            missing: connection.receive_depth,
        });
        Self {
            number,
            chain: SendChain::new(connection, number, Opcode::Write, 0, 1),
            local: cursor(layout.local_half(row.op)),
            remote: Cursor { start: remote.areas[number].start, slot: 0 },
            remote_keys: remote.areas[number].keys.clone(),
            posted: 0,
            unsignalled: 0,
            receiving,
        }
    }
}

#[inline]
fn id(queue: usize, requests: u32) -> u64 {
    (queue as u64) << 32 | u64::from(requests)
}

#[cold]
fn refused(what: &str, error: &io::Error) -> anyhow::Error {
    failure!(Completion, "the NIC refused a {what}: {error}; see the kernel's log, and run `rdma-gpu-bench doctor`")
}

#[cold]
fn broken_queue() -> anyhow::Error {
    refused("poll", &io::Error::other("its completion queue has failed"))
}

#[cold]
fn failed(id: u64, (status, vendor_code): (u32, u32)) -> anyhow::Error {
    let what = if id & RECEIVE == 0 { "request" } else { "receive" };
    failure!(Completion, "a {what} failed with {}", describe_status(status, vendor_code))
}

impl Queues for RcQueues {
    fn queues(&self) -> usize {
        self.queues.len()
    }

    fn tune(&mut self, size: u64, batching: Batching) {
        if (self.size, self.batching) == (size as u32, batching) {
            return;
        }
        let Batching { batch, signal_every } = batching;
        (self.size, self.batching) = (size as u32, batching);
        self.steady =
            self.layout.slots == 1 && (signal_every.is_multiple_of(batch) || batch.is_multiple_of(signal_every));
        for own in 0..self.queues.len() {
            let queue = &mut self.queues[own];
            queue.chain = SendChain::new(&self.connection, queue.number, self.opcode, self.size, batch as usize);
            if self.steady {
                self.settle_chain(own);
            }
        }
    }

    #[inline(always)]
    fn post(&mut self, queue: usize, room: u32, last: bool) -> Result<u32> {
        let batch = self.batching.batch;
        // A division takes longer than all the rest.
        let batches = if batch == 1 { room } else { room / batch };
        let count = if last { room } else { batches * batch };
        self.queues[queue].posted += u64::from(count);
        match self.steady && !last {
            true if self.batching.signal_every <= batch => self.queues[queue].chain.post(batches),
            true => self.queues[queue].post_group(queue, batches, self.batching),
            false => self.post_one_by_one(queue, count, last),
        }
        .map_err(|error| refused("request", &error))?;
        Ok(count)
    }

    #[inline(always)]
    fn post_one(&mut self, queue: usize) -> Result<()> {
        if !self.steady {
            return self.post(queue, 1, false).map(drop);
        }
        let queue = &mut self.queues[queue];
        queue.posted += 1;
        queue.chain.post(1).map_err(|error| refused("request", &error))
    }

    #[inline(always)]
    fn await_one(&mut self, polls: u32) -> Result<bool> {
        for _ in 0..polls {
            if let Some(completion) = self.poller.poll().ok_or_else(broken_queue)?.first() {
                return completion.fault().map_or(Ok(true), |fault| Err(failed(completion.id(), fault)));
            }
        }
        Ok(false)
    }

    #[inline(never)]
    fn poll_and_repost(&mut self, polls: u32) -> Result<Option<u64>> {
        let Batching { batch, signal_every } = self.batching;
        if !self.steady || signal_every < batch || self.connection.receive_depth > 0 {
            return Ok(None);
        }
        let batches = signal_every / batch;
        let mut groups = 0;
        for _ in 0..polls {
            let completions = self.poller.poll().ok_or_else(broken_queue)?;
            groups += completions.len() as u64;
            for completion in completions {
                if let Some(fault) = completion.fault() {
                    return Err(failed(completion.id(), fault));
                }
                let own = (completion.id() >> 32) as usize;
                let queue = &mut self.queues[own];
                queue.posted += u64::from(signal_every);
                let posted =
                    if batches == 1 { queue.chain.post(1) } else { queue.post_group(own, batches, self.batching) };
                posted.map_err(|error| refused("request", &error))?;
            }
        }
        Ok(Some(groups * u64::from(signal_every)))
    }

    #[inline(always)]
    fn poll(&mut self, batch: &mut CompletionBatch) -> Result<usize> {
        // Receives are replaced a poll late, so that a ping-pong's answer does not wait for it.
        if !self.needs_refill.is_empty() {
            self.refill_receives()?;
        }
        let mut filled = 0;
        let mut before = self.received;
        self.poll_once(batch, &mut filled)?;
        // Posting must not starve the peer of receives, so a backlog of them is taken in first.
        while self.received - before > Poller::AT_ONCE as u64 / 2 && filled + Poller::AT_ONCE <= batch.len() {
            before = self.received;
            self.poll_once(batch, &mut filled)?;
        }
        Ok(filled)
    }

    fn has_unsignalled(&self, queue: usize) -> bool {
        self.queues[queue].unsignalled > 0
    }

    fn posted(&self, queue: usize) -> u64 {
        self.queues[queue].posted
    }

    #[inline]
    fn received(&self) -> u64 {
        self.received
    }

    /// A read completes only after the writes before it have landed.
    fn post_flush(&mut self) -> Result<u32> {
        let Some(remote) = self.remote_target else { return Ok(0) };
        for (own, queue) in self.queues.iter().enumerate() {
            let read = SendChain::read_to_scratch(&self.connection, queue.number, remote, id(own, 1));
            read.expect("a transport that needs a flush has scratch memory")
                .post(1)
                .map_err(|error| refused("request", &error))?;
        }
        Ok(self.queues.len() as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_receives_left_before_a_refill_cover_all_that_the_sender_may_have_in_flight() {
        for depth in 1..=256 {
            let mut row = RowPlan::example(Op::Send, Test::Bw, 8);
            row.tuning.depth = Some(depth);
            let posted = receive_depth(&row) / RECEIVE_BATCH * RECEIVE_BATCH;
            assert!(receive_depth(&row) - RECEIVE_BATCH >= depth && posted > RECEIVE_BATCH, "depth {depth}");
        }
    }
}
