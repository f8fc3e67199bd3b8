//! What a server's child processes share: whose turn it is at each port, and how much memory each has reserved.
//!
//! Both are locks on ranges of one empty file, so the kernel gives them back however a child ends.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::listener::MAX_CLIENTS;
use crate::failure::fail;
use crate::measure::watch::Watch;
use crate::plan::units::{show_duration, show_size};

/// The most that `--max-memory` can be. Seat n locks a range from n times this, as long as its reservation.
pub const MAX_MEMORY: u64 = 1 << 50;
/// Past the seats: a byte that is held while reservations are added up, and then a byte for each port.
const TALLY: u64 = MAX_CLIENTS as u64 * MAX_MEMORY;
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub struct Ledger {
    file: File,
    seat: u64,
    max_memory: u64,
}

/// The file, which children inherit.
pub fn create() -> Result<OwnedFd> {
    memfd_create("rdma-gpu-bench-ledger", MFdFlags::empty()).context("cannot create the server's ledger")
}

fn range(kind: i32, start: u64, length: u64) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start as i64,
        l_len: length as i64,
        l_pid: 0,
    }
}

/// A child's share of a server.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    descriptor: RawFd,
    seat: u64,
}

impl Ticket {
    pub fn new(ledger: &OwnedFd, seat: usize) -> Self {
        Self { descriptor: ledger.as_raw_fd(), seat: seat as u64 }
    }
}

impl std::fmt::Display for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.descriptor, self.seat)
    }
}

impl std::str::FromStr for Ticket {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (descriptor, seat) = text.split_once(':').context("a ticket is DESCRIPTOR:SEAT")?;
        Ok(Self { descriptor: descriptor.parse()?, seat: seat.parse::<u8>()?.into() })
    }
}

impl Ledger {
    pub fn open(ticket: Ticket, max_memory: u64) -> Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/self/fd/{}", ticket.descriptor));
        Ok(Self { file: file.context("cannot open the server's ledger")?, seat: ticket.seat, max_memory })
    }

    fn try_lock(&self, start: u64, length: u64) -> bool {
        fcntl(&self.file, FcntlArg::F_SETLK(&range(libc::F_WRLCK, start, length))).is_ok()
    }

    /// Returns once no other run has `port`, and keeps it until this process ends. `waiting` is called if that is not at once.
    pub fn take_turn(&self, port: &str, watch: &Watch, waiting: impl FnOnce() -> Result<()>) -> Result<()> {
        let (mut hasher, mut waiting, began) = (DefaultHasher::new(), Some(waiting), Instant::now());
        port.hash(&mut hasher);
        while !self.try_lock(TALLY + 1 + hasher.finish() % MAX_MEMORY, 1) {
            // The last run's process takes a moment to end after its client has.
            if began.elapsed() > Duration::from_millis(200) {
                waiting.take().map_or(Ok(()), |tell| tell())?;
            }
            if began.elapsed() > LONGEST_WAIT {
                fail!(
                    Busy,
                    "other runs have had {port} for {}; try later, or use another NIC",
                    show_duration(LONGEST_WAIT)
                );
            }
            watch.check()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    pub fn check_alone(&self, bytes: u64) -> Result<()> {
        if bytes > self.max_memory {
            let (bytes, most) = (show_size(bytes), show_size(self.max_memory));
            fail!(
                Unsupported,
                "this run needs {bytes} of buffers, past --max-memory {most}; lower --size, --qps or --span, or raise that"
            );
        }
        Ok(())
    }

    pub fn reserve(&self, bytes: u64) -> Result<()> {
        fcntl(&self.file, FcntlArg::F_SETLKW(&range(libc::F_WRLCK, TALLY, 1)))?;
        let mut others = 0;
        for seat in 0..MAX_CLIENTS as u64 {
            let mut held = range(libc::F_WRLCK, seat * MAX_MEMORY, MAX_MEMORY);
            fcntl(&self.file, FcntlArg::F_GETLK(&mut held))?;
            others += if i32::from(held.l_type) == libc::F_UNLCK { 0 } else { held.l_len as u64 };
        }
        // A length of 0 would lock to the end of the file.
        let granted = others + bytes <= self.max_memory && self.try_lock(self.seat * MAX_MEMORY, bytes.max(1));
        fcntl(&self.file, FcntlArg::F_SETLK(&range(libc::F_UNLCK, TALLY, 1)))?;
        if !granted {
            let (bytes, others, most) = (show_size(bytes), show_size(others), show_size(self.max_memory));
            fail!(
                Busy,
                "this run needs {bytes} of buffers and other clients hold {others} of --max-memory {most}; try later, or raise that"
            );
        }
        Ok(())
    }
}
