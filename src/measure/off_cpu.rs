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

    /// The share of the time that it was running.
    pub fn share_on_cpu(&self) -> f64 {
        (cpu_time().saturating_sub(self.cpu_time).as_secs_f64() / self.began.elapsed().as_secs_f64()).min(1.0)
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed().saturating_sub(cpu_time().saturating_sub(self.cpu_time))
    }
}
