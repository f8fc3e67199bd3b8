//! perftest's TCP connection. It has no framing: at each step the client writes, and the server reads and answers.
//! perftest reads a message with one call, so each is written with one.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::failure::{catch_panic, fail, failure};
use crate::interrupt;
use crate::measure::payload::PayloadCheck;
use crate::measure::stop::StopSignal;
use crate::measure::verify::CheckPeer;
use crate::net::Deadline;
use crate::plan::Role;
use crate::plan::units::show_duration;
use crate::protocol::frame;

/// That of perftest 4.5, which every later one accepts.
pub const VERSION: &str = "6.06";
/// A peer that has finished may close before this end has taken its last message in.
const CLOSING_GRACE: Duration = Duration::from_millis(500);

pub struct Wire {
    socket: TcpStream,
    pub role: Role,
    timeout: Duration,
    pub stop: StopSignal,
}

/// What a timed part is told when its time is up.
#[derive(Clone, Copy, PartialEq)]
pub enum Timer {
    None,
    Wake(Duration),
    Alarm(Duration),
}

/// What an end does while it waits for the peer's message.
pub type Meanwhile<'a> = &'a mut dyn FnMut() -> Result<()>;

impl Wire {
    pub fn new(socket: TcpStream, role: Role, timeout: Duration) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(timeout))?;
        Ok(Self { socket, role, timeout, stop: StopSignal::default() })
    }

    pub fn local_ip(&self) -> Result<std::net::IpAddr> {
        Ok(self.socket.local_addr()?.ip().to_canonical())
    }

    fn broken(&self, error: &io::Error, step: &str) -> anyhow::Error {
        let peer = self.role.other();
        let advice = "see its output, and give both ends the same program and flags";
        match (interrupt::check(), error.kind()) {
            (Err(interrupted), _) => interrupted,
            (_, ErrorKind::InvalidData) => failure!(Protocol, "the {peer} sent a malformed {step} ({error}); {advice}"),
            (_, ErrorKind::TimedOut | ErrorKind::WouldBlock) => {
                failure!(PeerLost, "the {peer} sent no {step} within {}; {advice}", show_duration(self.timeout))
            }
            _ => failure!(PeerLost, "the {peer} closed the connection in place of its {step}; {advice}"),
        }
    }

    pub fn write(&self, step: &str, message: &[u8]) -> Result<()> {
        (&self.socket).write_all(message).map_err(|error| self.broken(&error, step))
    }

    pub fn read<T>(&self, step: &str, parse: impl FnOnce(&mut Deadline) -> io::Result<T>) -> Result<T> {
        let mut from = Deadline::after(self.timeout, &self.socket);
        parse(&mut from).map_err(|error| self.broken(&error, step))
    }

    /// One step, at either end.
    pub fn swap<T>(
        &self,
        step: &str,
        message: &[u8],
        meanwhile: Meanwhile,
        parse: impl FnOnce(&mut Deadline) -> io::Result<T>,
    ) -> Result<T> {
        if self.role == Role::Client {
            self.write(step, message)?;
        }
        meanwhile()?;
        let answer = self.read(step, parse)?;
        if self.role == Role::Server {
            self.write(step, message)?;
        }
        Ok(answer)
    }

    pub fn swap_bytes<const N: usize>(&self, step: &str, message: [u8; N], meanwhile: Meanwhile) -> Result<[u8; N]> {
        self.swap(step, &message, meanwhile, bytes)
    }

    /// A step that only this product has. Both ends write at once.
    pub fn exchange_ext<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        message: &T,
        meanwhile: Meanwhile,
    ) -> Result<T> {
        self.write(step, &frame::encode(message))?;
        meanwhile()?;
        self.read(step, |from| frame::read(from, frame::MAX_FRAME))
    }

    /// `Some(true)` when a message waits, and `Some(false)` when the peer has closed.
    fn look(&self, milliseconds: u8) -> Option<bool> {
        let readable = poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], milliseconds) == Ok(1);
        readable.then(|| self.socket.peek(&mut [0]).is_ok_and(|count| count > 0))
    }

    /// The peer closed without a word.
    pub fn is_probe(&self) -> bool {
        let began = Instant::now();
        let looks = std::iter::repeat_with(|| self.look(50))
            .take_while(|_| began.elapsed() < self.timeout / 2 && !interrupt::raised());
        looks.flatten().next() == Some(false)
    }

    /// Waits for the peer's next message while it measures. Each time `timeout` has passed, `progresses` must say yes.
    pub fn await_message(&self, timeout: Option<Duration>, mut progresses: impl FnMut() -> bool) -> Result<()> {
        let mut since = Instant::now();
        while self.look(50).is_none() {
            interrupt::check()?;
            if let Some(timeout) = timeout.filter(|timeout| since.elapsed() > *timeout) {
                if !progresses() {
                    let seconds = Duration::from_secs(timeout.as_secs());
                    fail!(
                        PeerLost,
                        "the client has not finished within {}; see its output, and on a very slow link raise --timeout",
                        show_duration(seconds)
                    );
                }
                since = Instant::now();
            }
        }
        Ok(())
    }

    /// Runs a timed part while a thread tells the stop signal of a message, of the peer's leaving, and of the timer.
    pub fn during<T>(&self, timer: Timer, part: impl FnOnce() -> Result<T>) -> Result<T> {
        let over = AtomicBool::new(false);
        let began = Instant::now();
        let monitor = || {
            let mut closed = None;
            while !over.load(Ordering::Acquire) {
                let seen = if closed.is_none() { self.look(20) } else { None };
                if seen == Some(true) || matches!(timer, Timer::Wake(time) if began.elapsed() >= time) {
                    self.stop.add_pending();
                    // It is read, and no longer waits, once the part is over.
                    while !over.load(Ordering::Acquire) {
                        self.pause_or_alarm(timer, began, None);
                    }
                    return self.stop.take_pending();
                }
                closed = closed.or(seen.map(|_| Instant::now()));
                if closed.is_some() || matches!(timer, Timer::Alarm(_)) {
                    self.pause_or_alarm(timer, began, closed);
                }
            }
        };
        thread::scope(|scope| {
            let monitor = thread::Builder::new().spawn_scoped(scope, monitor).map_err(crate::spawn::no_thread)?;
            // The monitor runs until it is told, so a panic must not skip that.
            let outcome = catch_panic(part);
            over.store(true, Ordering::Release);
            monitor.thread().unpark();
            outcome
        })
    }

    /// Pauses, and raises the alarm if it is due.
    fn pause_or_alarm(&self, timer: Timer, began: Instant, closed: Option<Instant>) {
        if closed.is_some_and(|at| at.elapsed() > CLOSING_GRACE)
            || matches!(timer, Timer::Alarm(time) if began.elapsed() >= time)
        {
            self.stop.raise_alarm();
        }
        thread::park_timeout(Duration::from_millis(20));
    }

    /// Waits for the peer to close, since its last request may still need this end's queue pair.
    /// perftest before 23.10 writes `done` first.
    pub fn linger(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = self.read("farewell", |from| io::copy(&mut from.take(4096), &mut io::sink()));
    }
}

impl CheckPeer for Wire {
    fn flushed(&self) -> Result<()> {
        self.exchange_ext("flush", &(), &mut || Ok(()))
    }

    fn exchange_checks(&self, own: &PayloadCheck) -> Result<PayloadCheck> {
        let own = crate::protocol::wire::PayloadCheck::from(own.clone());
        Ok(self.exchange_ext("verdict", &own, &mut || Ok(()))?.into())
    }
}

pub fn bytes<const N: usize>(from: &mut Deadline) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

pub fn malformed(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_timed_part_is_an_error_and_no_hang() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let wire = Wire::new(socket, Role::Client, Duration::from_secs(1)).unwrap();
        let error = wire.during::<()>(Timer::None, || panic!("a planted bug")).unwrap_err();
        assert!(error.to_string().contains("a planted bug"));
    }
}
