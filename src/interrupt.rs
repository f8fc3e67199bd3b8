//! Ctrl-C and SIGTERM, as a flag that loops and waits look at.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::failure::{Status, fail};

static RAISED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on the first signal only raises the flag, and a second one ends the process.
pub fn catch() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        let status = Status::Interrupted.exit_code().into();
        signal_hook::flag::register_conditional_shutdown(signal, status, RAISED.clone())?;
        signal_hook::flag::register(signal, RAISED.clone())?;
    }
    Ok(())
}

pub fn raised() -> bool {
    RAISED.load(Ordering::Relaxed)
}

pub fn check() -> Result<()> {
    if raised() {
        fail!(Interrupted, "interrupted");
    }
    Ok(())
}
