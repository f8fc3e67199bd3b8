//! What a timed loop looks at to learn that it should stop.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;

use super::clock::Clock;
use crate::failure::{fail, failure};
use crate::interrupt;
use crate::plan::units::show_duration;

/// Messages that may be lost are given up after this long without any.
pub const QUIET: Duration = Duration::from_millis(50);

/// What every loop runs under.
#[derive(Clone, Copy)]
pub struct LoopContext<'a> {
    pub clock: Clock,
    pub stop: &'a StopSignal,
    pub timeout: Duration,
    /// The peer runs on this same CPU, so a ping-pong that only spins would time the scheduler.
    pub shares_cpu: bool,
    /// A poll that finds nothing sleeps for a completion.
    pub sleeps: bool,
}

#[derive(Default)]
pub struct StopSignal {
    alarm: AtomicBool,
    /// Messages from the peer that have not been read.
    pending: AtomicUsize,
}

impl StopSignal {
    /// The peer or another thread has failed.
    pub fn raise_alarm(&self) {
        self.alarm.store(true, Ordering::Release);
    }

    pub fn add_pending(&self) {
        self.pending.fetch_add(1, Ordering::Release);
    }

    pub fn take_pending(&self) {
        self.pending.fetch_sub(1, Ordering::Release);
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.pending.load(Ordering::Acquire) > 0
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        interrupt::check()?;
        if self.alarm.load(Ordering::Acquire) {
            fail!(PeerLost, "the peer left the run; see its output");
        }
        Ok(())
    }
}

#[cold]
pub fn stalled(timeout: Duration) -> anyhow::Error {
    failure!(
        Timeout,
        "nothing completed for {}: the data path is dead or the peer is frozen. Check the cable, the GIDs, the route \
         between them, the partition and the MTU of every switch; on a very slow link, raise --timeout",
        show_duration(timeout)
    )
}
