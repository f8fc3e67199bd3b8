//! What a timed loop looks at to learn that it should stop.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;

use crate::failure::{fail, failure};
use crate::interrupt;
use crate::plan::units::show_duration;

#[derive(Default)]
pub struct Watch {
    alarm: AtomicBool,
    /// Messages from the peer that have not been read.
    mail: AtomicUsize,
}

impl Watch {
    /// The peer or another thread has failed.
    pub fn raise_alarm(&self) {
        self.alarm.store(true, Ordering::Release);
    }

    pub fn deliver(&self) {
        self.mail.fetch_add(1, Ordering::Release);
    }

    pub fn collect(&self) {
        self.mail.fetch_sub(1, Ordering::Release);
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.mail.load(Ordering::Acquire) > 0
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
         between them and the MTU of every switch; on a very slow link, raise --timeout",
        show_duration(timeout)
    )
}
