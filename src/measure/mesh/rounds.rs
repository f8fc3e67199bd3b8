//! Rounds in which each flow moves a given amount, between barriers over RDMA itself.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Pulse, Sender, await_completions};
use crate::measure::stop::stalled;
use crate::transport::{CompletionBatch, Queues};

/// What a flow moves in a round.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amount {
    pub size: u64,
    pub messages: u64,
}

/// A dissemination barrier: in step k, a rank tells the one 2^k after it, and hears from the one 2^k before.
pub struct Barrier<Q> {
    /// By step, the queues to tell on and to hear on.
    steps: Vec<(Q, Q)>,
    passed: u64,
    timeout: Duration,
}

impl Amount {
    /// In messages of one size, up to `most`. They may hold a byte each too many.
    pub fn of_bytes(bytes: u64, most: u64) -> Self {
        let messages = bytes.div_ceil(most);
        Self { size: bytes.div_ceil(messages), messages }
    }

    pub fn bytes(self) -> u64 {
        self.size * self.messages
    }
}

impl<Q: Queues> Barrier<Q> {
    pub fn new(steps: Vec<(Q, Q)>, timeout: Duration) -> Self {
        Self { steps, passed: 0, timeout }
    }

    /// Another rank's round may take any time, so only `pulse` ends the wait for it.
    fn pass(&mut self, pulse: Pulse) -> Result<()> {
        self.passed += 1;
        for (next, previous) in &mut self.steps {
            next.post_one(0)?;
            await_completions(next, 1, self.timeout, pulse)?;
            while previous.received() < self.passed {
                previous.poll(&mut CompletionBatch::default())?;
                pulse()?;
            }
        }
        Ok(())
    }
}

/// After a stream on the same senders, which has found their windows. Gives the nanoseconds from each barrier to this
/// thread's last completion.
pub fn time<Q: Queues>(
    senders: &mut [Sender<Q>],
    amounts: &[Amount],
    barrier: &mut Barrier<Q>,
    rounds: u32,
    pulse: Pulse,
) -> Result<Vec<u64>> {
    for (sender, amount) in senders.iter_mut().zip(amounts) {
        sender.queues.tune(amount.size, sender.batching());
    }
    let deal = |(sender, amount): (&Sender<Q>, &Amount)| {
        let lanes = sender.lanes.len() as u64;
        Vec::from_iter((0..lanes).map(|lane| amount.messages / lanes + u64::from(lane < amount.messages % lanes)))
    };
    let dealt: Vec<Vec<u64>> = senders.iter().zip(amounts).map(deal).collect();
    let round = |_| {
        let mut left = dealt.clone();
        barrier.pass(pulse)?;
        let began = Instant::now();
        send_all(senders, &mut left, pulse)?;
        Ok(began.elapsed().as_nanos() as u64)
    };
    (0..rounds).map(round).collect()
}

/// `left` is by sender and queue pair.
fn send_all<Q: Queues>(senders: &mut [Sender<Q>], left: &mut [Vec<u64>], pulse: Pulse) -> Result<()> {
    let (mut batch, mut heard) = (CompletionBatch::default(), Instant::now());
    loop {
        for (sender, left) in senders.iter_mut().zip(&mut *left) {
            for (queue, left) in left.iter_mut().enumerate().filter(|(_, left)| **left > 0) {
                let room = (*left).min(sender.room(queue).into());
                let posted = if room == 0 { 0 } else { sender.queues.post(queue, room as u32, room == *left)? };
                sender.lanes[queue].in_flight += posted;
                *left -= u64::from(posted);
            }
        }
        let Some(timeout) = senders.iter().find(|sender| !sender.is_idle()).map(|sender| sender.timeout) else {
            return Ok(());
        };
        let now = Instant::now();
        let mut is_late = now - heard > timeout;
        for sender in senders.iter_mut().filter(|sender| !sender.is_idle()) {
            let filled = sender.queues.poll(&mut batch)?;
            for done in &batch[..filled] {
                sender.lanes[done.queue as usize].in_flight -= done.count;
                (heard, is_late) = (now, false);
            }
        }
        if is_late {
            return Err(stalled(timeout));
        }
        pulse()?;
    }
}
