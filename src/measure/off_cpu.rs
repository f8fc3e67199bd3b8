//! How long a thread was not running.

use std::time::{Duration, Instant};

use nix::time::ClockId;

/// Belongs to the thread that started it. Each reading is a system call.
pub struct OffCpuTimer {
    began: Instant,
    cpu_time: Duration,
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has a clock for each thread").into()
}

impl OffCpuTimer {
    pub fn start() -> Self {
        Self { cpu_time: cpu_time(), began: Instant::now() }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed().saturating_sub(cpu_time().saturating_sub(self.cpu_time))
    }
}
