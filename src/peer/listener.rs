//! The server's port: it greets each caller, and gives those that are admitted a process of their own.
//!
//! Vendors' runtimes abort on faults, and an exit frees everything.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, sockopt};

use super::greeting::{self, Token};
use super::ledger::{self, Ticket};
use crate::failure::{fail, failure};
use crate::interrupt;
use crate::text::say;

pub const MAX_CLIENTS: usize = 64;
/// When one more caller is yet to prove itself, the one that has waited longest is dropped.
const MAX_STRANGERS: usize = 128;
/// Strangers cannot fill the log faster than this.
const COMPLAINT_PERIOD: Duration = Duration::from_millis(100);

struct Hall {
    token: Option<Token>,
    once: bool,
    ledger: OwnedFd,
    command: Box<dyn Fn(Ticket) -> Command + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    strangers: VecDeque<Weak<TcpStream>>,
    seats: Vec<usize>,
    last_complaint: Option<Instant>,
    /// How the one client of `--once` ended.
    finished: Option<ExitStatus>,
}

struct Seat<'a>(&'a Hall, usize);

/// With no address, on all of IPv6 and IPv4, or on IPv4 where the machine lacks IPv6.
pub fn bind(address: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let on = |ip: IpAddr| -> io::Result<TcpListener> {
        let family = if ip.is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
        let listener =
            socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
        socket::setsockopt(&listener, sockopt::ReuseAddr, &true)?;
        if ip.is_ipv6() {
            socket::setsockopt(&listener, sockopt::Ipv6V6Only, &false)?;
        }
        socket::bind(listener.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(ip, port)))?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        Ok(listener.into())
    };
    let listener = match on(address.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
        Err(error) if address.is_none() && error.kind() != ErrorKind::AddrInUse => on(Ipv4Addr::UNSPECIFIED.into()),
        outcome => outcome,
    };
    listener.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            failure!(Connect, "port {port} is in use; stop what listens there, or choose another with --port")
        }
        _ => failure!(Connect, "cannot listen on port {port}: {error}; check --listen and --port"),
    })
}

/// The next caller, if one comes within a moment.
pub fn accept(listener: &TcpListener) -> Option<(TcpStream, SocketAddr)> {
    let _ = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 50u8);
    // Out of descriptors, the listener stays readable: the pause keeps that from spinning.
    let pause = |error: &io::Error| {
        thread::sleep(Duration::from_millis(if error.kind() == ErrorKind::WouldBlock { 0 } else { 20 }))
    };
    listener.accept().inspect_err(pause).ok()
}

/// Serves until Ctrl-C, or with `once` until one client has been served. `command` is run with the connection as its stdin.
pub fn serve(
    listener: &TcpListener,
    token: Option<Token>,
    once: bool,
    command: impl Fn(Ticket) -> Command + Send + Sync + 'static,
) -> Result<ExitStatus> {
    let hall =
        Arc::new(Hall { token, once, ledger: ledger::create()?, command: Box::new(command), state: Mutex::default() });
    loop {
        interrupt::check()?;
        if let Some(status) = hall.state().finished {
            return Ok(status);
        }
        let Some((socket, address)) = accept(listener) else { continue };
        let (socket, mut state) = (Arc::new(socket), hall.state());
        state.strangers.retain(|stranger| stranger.strong_count() > 0);
        if state.strangers.len() == MAX_STRANGERS
            && let Some(oldest) = state.strangers.pop_front().and_then(|oldest| oldest.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        state.strangers.push_back(Arc::downgrade(&socket));
        let hall = hall.clone();
        // With no thread to be had, the caller is dropped.
        let _ = thread::Builder::new().stack_size(256 << 10).spawn(move || hall.receive(socket, address));
    }
}

impl Hall {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn receive(&self, socket: Arc<TcpStream>, address: SocketAddr) {
        let caller = address.ip().to_canonical();
        let served = greeting::admit(&socket, self.token.as_ref(), || self.seat(&socket)).and_then(|seat| {
            let Some(seat) = seat else { return Ok(()) };
            let mut command = (self.command)(Ticket::new(&self.ledger, seat.1));
            let mut child =
                command.stdin(OwnedFd::from(socket.try_clone()?)).spawn().context("cannot start a process for it")?;
            // The client must see the connection close when the child ends.
            drop((command, socket));
            // The child dies with this thread, so it stays.
            let status = child.wait()?;
            if let Some(signal) = status.signal() {
                say(format_args!("{caller}: its process died of signal {signal}"));
            }
            self.state().finished = self.once.then_some(status);
            Ok(())
        });
        let mut state = self.state();
        if let Err(error) = served
            && state.last_complaint.is_none_or(|last| last.elapsed() > COMPLAINT_PERIOD)
        {
            state.last_complaint = Some(Instant::now());
            drop(state);
            say(format_args!("{caller}: refused: {error:#}"));
        }
    }

    fn seat(&self, socket: &Arc<TcpStream>) -> Result<Seat<'_>> {
        let mut state = self.state();
        let room = if self.once { usize::from(state.finished.is_none()) } else { MAX_CLIENTS };
        let Some(seat) = (0..room).find(|seat| !state.seats.contains(seat)) else {
            fail!(Busy, "the server is full: it serves {} at once; try later", room.max(1));
        };
        state.seats.push(seat);
        state.strangers.retain(|stranger| stranger.as_ptr() != Arc::as_ptr(socket));
        Ok(Seat(self, seat))
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.state.lock() {
            state.seats.retain(|seat| *seat != self.1);
        }
    }
}
