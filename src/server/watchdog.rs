//! Ends a client's process that is stuck in a driver.

use std::time::Duration;

use crate::interrupt;
use crate::text::say;

/// A child that is still there this long after its client has gone is stuck in a driver.
const GRACE: Duration = Duration::from_secs(30);

/// Runs on a thread of its own, for as long as the process.
pub fn end_if_stuck(has_gone: impl Fn() -> bool) {
    while !has_gone() && !interrupt::raised() {
        std::thread::sleep(Duration::from_secs(5));
    }
    std::thread::sleep(GRACE);
    say("a run is stuck after its client has gone; ending its process");
    let _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL);
}
