//! One thread's queue pairs.

use std::io;
use std::sync::Arc;

use anyhow::Result;

use super::payload::Payload;
use super::queues::{Done, Harvest, Queues};
use crate::failure::failure;
use crate::plan::{Cadence, Layout, Notify, Op, Role, RowPlan, Test};
use crate::verbs::{Completions, Connection, Inline, Keys, Opcode, Place, Receiver, Sender, Shape, describe_status};

/// A request's id is its queue above bit 32 and the requests that it completes below. A receive's has this bit too.
const RECEIVE: u64 = 1 << 63;
const RECEIVE_BATCH: u32 = 16;
/// With more, a write no longer fits the one cache line of a request, and the CPU's copy costs message rate.
const BANDWIDTH_INLINE: u32 = 28;
const LATENCY_INLINE: u32 = 236;

/// A queue pair's slots in one buffer.
#[derive(Clone)]
pub struct Area {
    pub keys: Keys,
    pub start: u64,
}

/// The peer's memory.
pub struct Far {
    /// For each queue pair: what its writes go to, or its reads come from.
    pub areas: Vec<Area>,
    /// A byte of its target, if that must be flushed.
    pub flush: Option<Place>,
}

struct Cursor {
    area: Area,
    slot: u64,
}

struct Queue {
    /// Its number in the connection.
    number: usize,
    sender: Sender,
    local: Cursor,
    remote: Cursor,
    posted: u64,
    unsignalled: u32,
    receiving: Option<Receiving>,
}

struct Receiving {
    chain: Receiver,
    target: Cursor,
    /// Receives that have been taken and not yet replaced.
    missing: u32,
}

pub struct VerbsQueues {
    queues: Vec<Queue>,
    completions: Completions,
    connection: Arc<Connection>,
    layout: Layout,
    opcode: Opcode,
    size: u32,
    cadence: Cadence,
    /// No request changes from one post to the next, but for the signal at a chain's end.
    steady: bool,
    received: u64,
    /// Queues that miss a batch of receives.
    hungry: Vec<u32>,
    flush: Option<Place>,
}

/// The queue pairs that `row` needs at this end.
pub fn shape(row: &RowPlan, role: Role, payload: &Payload) -> Shape {
    let inline = match row.tuning.inline {
        _ if row.op == Op::Read || !row.initiates(role) || !payload.is_host() => Inline::Exactly(0),
        Some(bytes) => Inline::Exactly(bytes),
        None => Inline::UpTo(if row.test == Test::Bw { BANDWIDTH_INLINE } else { LATENCY_INLINE }),
    };
    Shape { qps: row.qps, threads: row.threads, depth: row.depth(), receives: row.receives(role), inline }
}

impl Cursor {
    #[inline]
    fn next(&mut self, layout: &Layout) -> Place {
        let place = self.area.keys.place(self.area.start + self.slot * layout.stride);
        self.slot = if self.slot + 1 == layout.slots { 0 } else { self.slot + 1 };
        place
    }
}

impl VerbsQueues {
    /// One for each thread, with its receives posted. `connection` was made from [`shape`], and is connected.
    pub fn new(connection: Connection, row: &RowPlan, layout: Layout, far: &Far) -> Result<Vec<Self>> {
        let connection = Arc::new(connection);
        let opcode = match (row.op, row.notify) {
            (Op::Write, Some(Notify::Immediate)) => Opcode::WriteWithImmediate,
            (Op::Write, _) => Opcode::Write,
            (Op::Read, _) => Opcode::Read,
            (Op::Send, _) => Opcode::Send,
        };
        let of_thread = |thread: u32| {
            let numbers = (thread..row.qps).step_by(row.threads as usize);
            let queues =
                numbers.zip(0..).map(|(number, own)| Queue::new(&connection, row, &layout, far, number as usize, own));
            let mut lane = Self {
                queues: queues.collect(),
                completions: Completions::new(&connection, thread as usize),
                connection: connection.clone(),
                layout,
                opcode,
                size: 0,
                cadence: Cadence::SINGLE,
                steady: false,
                received: 0,
                hungry: (0..row.qps).collect(),
                flush: far.flush,
            };
            lane.hungry.truncate(lane.queues.len());
            lane.feed()?;
            lane.tune(row.size, row.cadence(row.depth()));
            Ok(lane)
        };
        (0..row.threads).map(of_thread).collect()
    }

    /// Aims and signals a whole chain for the steady case.
    fn settle_chain(&mut self, own: usize) {
        let (Cadence { batch, signal_every }, queue) = (self.cadence, &mut self.queues[own]);
        for at in 0..batch {
            queue.sender.aim(at as usize, queue.local.next(&self.layout), queue.remote.next(&self.layout));
            queue.sender.signal(at as usize, (at + 1).is_multiple_of(signal_every).then_some(id(own, signal_every)));
        }
    }

    /// Sets each request before it is posted: for slots that rotate, an uneven cadence, or a stream's last requests.
    #[inline(never)]
    fn post_one_by_one(&mut self, own: usize, count: u32, last: bool) -> io::Result<()> {
        let (Cadence { batch, signal_every }, queue) = (self.cadence, &mut self.queues[own]);
        let mut left = count;
        while left > 0 {
            let first = batch.saturating_sub(left) as usize;
            for at in first..batch as usize {
                left -= 1;
                queue.unsignalled += 1;
                let signals = queue.unsignalled == signal_every || (last && left == 0);
                queue.sender.signal(at, signals.then(|| id(own, std::mem::take(&mut queue.unsignalled))));
                queue.sender.aim(at, queue.local.next(&self.layout), queue.remote.next(&self.layout));
            }
            queue.sender.post_tail(first)?;
        }
        if self.steady {
            self.settle_chain(own);
        }
        Ok(())
    }

    #[inline(always)]
    fn poll_once(&mut self, harvest: &mut Harvest, filled: &mut usize) -> Result<()> {
        let completions = self.completions.poll().ok_or_else(broken_queue)?;
        for completion in completions {
            let (id, queue) = (completion.id(), ((completion.id() & !RECEIVE) >> 32) as u32);
            if let Some(fault) = completion.fault() {
                return Err(failed(id, fault));
            }
            if id & RECEIVE == 0 {
                match harvest.get_mut(filled.wrapping_sub(1)) {
                    Some(previous) if previous.queue == queue => previous.count += id as u32,
                    _ => (harvest[*filled], *filled) = (Done { queue, count: id as u32 }, *filled + 1),
                }
            } else if self.opcode == Opcode::Send && completion.bytes() != self.size {
                let (bytes, size) = (completion.bytes(), self.size);
                return Err(failure!(Mismatch, "a message of {bytes} bytes arrived in place of one of {size}"));
            } else if let Some(receiving) = &mut self.queues[queue as usize].receiving {
                self.received += 1;
                receiving.missing += 1;
                if receiving.missing == RECEIVE_BATCH {
                    self.hungry.push(queue);
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn feed(&mut self) -> Result<()> {
        for own in self.hungry.drain(..) {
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
    /// Posts the steady chain `batches` times, and signals its end where the cadence, which is longer, says so.
    #[inline(always)]
    fn post_group(&mut self, own: usize, mut batches: u32, Cadence { batch, signal_every }: Cadence) -> io::Result<()> {
        loop {
            let until_signal = signal_every - self.unsignalled;
            let silent = (if batch == 1 { until_signal } else { until_signal / batch } - 1).min(batches);
            self.sender.post(silent)?;
            self.unsignalled += silent * batch;
            if batches == silent {
                return Ok(());
            }
            self.sender.signal(batch as usize - 1, Some(id(own, signal_every)));
            self.sender.post(1)?;
            self.sender.signal(batch as usize - 1, None);
            (self.unsignalled, batches) = (0, batches - silent - 1);
        }
    }
    fn new(connection: &Arc<Connection>, row: &RowPlan, layout: &Layout, far: &Far, number: usize, own: usize) -> Self {
        let cursor = |half: Option<u64>| {
            let start = half.unwrap_or(0) + layout.area(number);
            Cursor { area: Area { keys: connection.payload.local.clone(), start }, slot: 0 }
        };
        let receiving = (connection.receive_depth > 0).then(|| Receiving {
            chain: Receiver::new(connection, number, RECEIVE | id(own, 0), row.size as u32, RECEIVE_BATCH as usize),
            target: cursor(layout.target),
            missing: connection.receive_depth,
        });
        Self {
            number,
            sender: Sender::new(connection, number, Opcode::Write, 0, 1),
            local: cursor(if row.op == Op::Read { layout.target } else { layout.source }),
            remote: Cursor { area: far.areas[number].clone(), slot: 0 },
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

impl Queues for VerbsQueues {
    fn queues(&self) -> usize {
        self.queues.len()
    }

    fn tune(&mut self, size: u64, cadence: Cadence) {
        if (self.size, self.cadence) == (size as u32, cadence) {
            return;
        }
        let Cadence { batch, signal_every } = cadence;
        (self.size, self.cadence) = (size as u32, cadence);
        self.steady =
            self.layout.slots == 1 && (signal_every.is_multiple_of(batch) || batch.is_multiple_of(signal_every));
        for own in 0..self.queues.len() {
            let queue = &mut self.queues[own];
            queue.sender = Sender::new(&self.connection, queue.number, self.opcode, self.size, batch as usize);
            if self.steady {
                self.settle_chain(own);
            }
        }
    }

    #[inline(always)]
    fn post(&mut self, queue: usize, room: u32, last: bool) -> Result<u32> {
        let batch = self.cadence.batch;
        // A division takes longer than all the rest.
        let batches = if batch == 1 { room } else { room / batch };
        let count = if last { room } else { batches * batch };
        self.queues[queue].posted += u64::from(count);
        match self.steady && !last {
            true if self.cadence.signal_every <= batch => self.queues[queue].sender.post(batches),
            true => self.queues[queue].post_group(queue, batches, self.cadence),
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
        queue.sender.post(1).map_err(|error| refused("request", &error))
    }

    #[inline(always)]
    fn await_one(&mut self, polls: u32) -> Result<bool> {
        for _ in 0..polls {
            if let Some(completion) = self.completions.poll().ok_or_else(broken_queue)?.first() {
                return completion.fault().map_or(Ok(true), |fault| Err(failed(completion.id(), fault)));
            }
        }
        Ok(false)
    }

    #[inline(never)]
    fn cruise(&mut self, polls: u32) -> Result<Option<u64>> {
        let Cadence { batch, signal_every } = self.cadence;
        if !self.steady || signal_every < batch || self.connection.receive_depth > 0 {
            return Ok(None);
        }
        let (batches, mut groups) = (signal_every / batch, 0);
        for _ in 0..polls {
            let completions = self.completions.poll().ok_or_else(broken_queue)?;
            groups += completions.len() as u64;
            for completion in completions {
                if let Some(fault) = completion.fault() {
                    return Err(failed(completion.id(), fault));
                }
                let own = (completion.id() >> 32) as usize;
                let queue = &mut self.queues[own];
                queue.posted += u64::from(signal_every);
                let posted =
                    if batches == 1 { queue.sender.post(1) } else { queue.post_group(own, batches, self.cadence) };
                posted.map_err(|error| refused("request", &error))?;
            }
        }
        Ok(Some(groups * u64::from(signal_every)))
    }

    #[inline(always)]
    fn poll(&mut self, harvest: &mut Harvest) -> Result<usize> {
        // Receives are replaced a poll late, so that a ping-pong's answer does not wait for it.
        if !self.hungry.is_empty() {
            self.feed()?;
        }
        let (mut filled, mut before) = (0, self.received);
        self.poll_once(harvest, &mut filled)?;
        // Posting must not starve the peer of receives, so a backlog of them is taken in first.
        while self.received - before > Completions::AT_ONCE as u64 / 2 && filled + Completions::AT_ONCE <= harvest.len()
        {
            before = self.received;
            self.poll_once(harvest, &mut filled)?;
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

    /// A read cannot pass the writes before it.
    fn post_flush(&mut self) -> Result<u32> {
        let (Some(remote), Some(scratch)) = (self.flush, &self.connection.scratch) else { return Ok(0) };
        for (own, queue) in self.queues.iter().enumerate() {
            let mut read = Sender::new(&self.connection, queue.number, Opcode::Read, 1, 1);
            read.aim(0, scratch.local.place(0), remote);
            read.signal(0, Some(id(own, 1)));
            read.post(1).map_err(|error| refused("request", &error))?;
        }
        Ok(self.queues.len() as u32)
    }
}
