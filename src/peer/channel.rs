//! The control connection during a run. One thread listens and one sends heartbeats, so that neither end waits on a dead peer.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::frame::{self, Before, MAX_FRAME};
use super::message::{Context, Farewell, Message};
use crate::failure::{Code, Failure, fail, failure};
use crate::interrupt;
use crate::measure::watch::Watch;
use crate::plan::Role;
use crate::plan::units::show_duration;

/// What a live peer may take over one step, beyond the timeout: a vendor's runtime can take a minute to start.
const STEP: Duration = Duration::from_secs(120);
/// The slowest that a peer may fill or check its buffer.
const BYTES_PER_SECOND: u64 = 20 << 20;
/// A server starts a process for the run before its first heartbeat.
const FIRST_WORD: Duration = Duration::from_secs(5);
const LAST_WORD: Duration = Duration::from_secs(1);

pub struct Channel {
    shared: Arc<Shared>,
    inbox: Mutex<Receiver<Message>>,
    _heartbeat: mpsc::Sender<()>,
    step: Duration,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub timeout: Duration,
}

struct Shared {
    socket: TcpStream,
    writing: Mutex<()>,
    peer_name: &'static str,
    watch: Watch,
    /// The peer's last message, or why there was none.
    ending: OnceLock<Result<Farewell, Failure>>,
}

impl Shared {
    fn send(&self, message: &Message) -> io::Result<()> {
        let _turn = self.writing.lock().expect("no holder panics");
        frame::write(&self.socket, message)
    }

    fn listen(&self, inbox: &SyncSender<Message>, timeout: Duration) {
        let (mut silence, peer) = (timeout.max(FIRST_WORD), self.peer_name);
        let ending = loop {
            let from = Before { socket: &self.socket, deadline: Instant::now() + silence, interruptible: false };
            match frame::read(from, MAX_FRAME) {
                Ok(Message::Heartbeat) => {}
                Ok(Message::Farewell(farewell)) => break Ok(farewell),
                Ok(message) => {
                    self.watch.deliver();
                    if inbox.send(message).is_err() {
                        return;
                    }
                }
                Err(error) => break Err(Failure::of(&broken(&error, peer, silence))),
            }
            silence = timeout;
        };
        self.ending.get_or_init(|| ending);
        self.watch.raise_alarm();
    }
}

pub fn broken(error: &io::Error, peer: &str, silence: Duration) -> anyhow::Error {
    match error.kind() {
        ErrorKind::InvalidData => {
            failure!(Protocol, "cannot understand the {peer} ({error}); run the same version on both ends")
        }
        ErrorKind::TimedOut | ErrorKind::WouldBlock => failure!(
            PeerLost,
            "the {peer} has been silent for {}: it is frozen, or the network to it is cut; look at that machine",
            show_duration(silence)
        ),
        _ => failure!(PeerLost, "the {peer} closed the connection: it was killed or it crashed; see its output"),
    }
}

impl Channel {
    /// `buffer_bytes` is the most that an end fills or checks in one step.
    pub fn new(socket: TcpStream, role: Role, timeout: Duration, buffer_bytes: u64) -> Result<Self> {
        let peer_name = role.other().name();
        let (local, peer) =
            (socket.local_addr()?, socket.peer_addr().map_err(|error| broken(&error, peer_name, timeout))?);
        socket.set_write_timeout(Some(timeout))?;
        let shared = Arc::new(Shared {
            socket,
            writing: Mutex::new(()),
            peer_name,
            watch: Watch::default(),
            ending: OnceLock::new(),
        });
        let ((sender, inbox), (heartbeat, stopped)) = (mpsc::sync_channel(8), mpsc::channel());
        let (listener, beater) = (shared.clone(), shared.clone());
        thread::Builder::new().spawn(move || listener.listen(&sender, timeout))?;
        thread::Builder::new().spawn(move || {
            let period = (timeout / 4).min(Duration::from_secs(2));
            while beater.send(&Message::Heartbeat).is_ok()
                && stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout)
            {}
        })?;
        let step = timeout + STEP + Duration::from_secs(buffer_bytes / BYTES_PER_SECOND);
        Ok(Self { shared, inbox: Mutex::new(inbox), _heartbeat: heartbeat, step, local, peer, timeout })
    }

    pub fn watch(&self) -> &Watch {
        &self.shared.watch
    }

    pub fn local_ip(&self) -> IpAddr {
        self.local.ip().to_canonical()
    }

    /// Whether the peer has gone. It can be asked after the channel has been moved or lent.
    pub fn sentinel(&self) -> impl Fn() -> bool + Send + use<> {
        let shared = self.shared.clone();
        move || shared.ending.get().is_some()
    }

    pub fn send(&self, message: Message) -> Result<()> {
        self.shared.send(&message).map_err(|error| broken(&error, self.shared.peer_name, self.timeout))
    }

    /// The peer's next message, which takes it one step.
    pub fn receive(&self) -> Result<Message> {
        self.receive_within(Some(self.step))
    }

    /// The peer's next message, for as long as its heartbeats come: it is measuring, under deadlines of its own.
    pub fn receive_whenever(&self) -> Result<Message> {
        self.receive_within(None)
    }

    pub fn exchange(&self, message: Message) -> Result<Message> {
        self.send(message)?;
        self.receive()
    }

    fn receive_within(&self, patience: Option<Duration>) -> Result<Message> {
        let (inbox, began, peer) =
            (self.inbox.lock().expect("no holder panics"), Instant::now(), self.shared.peer_name);
        loop {
            interrupt::check()?;
            match inbox.recv_timeout(Duration::from_millis(50)) {
                Ok(message) => {
                    self.shared.watch.collect();
                    return Ok(message);
                }
                Err(RecvTimeoutError::Disconnected) => fail!(PeerLost, "the {peer} left the run; see its output"),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Some(patience) = patience.filter(|patience| began.elapsed() > *patience) {
                fail!(
                    PeerLost,
                    "the {peer} is alive but has been stuck for {}; see its kernel's log",
                    show_duration(patience)
                );
            }
        }
    }

    /// Tells the peer why this end stops, hears its side, and gives the cause of the two with the peer's context.
    pub fn part(&self, error: &anyhow::Error, context: Context) -> (Failure, Option<Context>) {
        let (own, peer) = (Failure::of(error), self.shared.peer_name);
        let is_echo = own.code == Code::PeerLost;
        let _ = self.send(Message::Farewell(Farewell { failure: (!is_echo).then(|| own.clone()), context }));
        let (inbox, deadline) = (self.inbox.lock().expect("no holder panics"), Instant::now() + LAST_WORD);
        while inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok()
            && Instant::now() < deadline
        {}
        // A peer that dies or stops takes its queue pairs along, and the requests that then fail are no cause.
        let follows = is_echo || matches!(own.code, Code::Completion | Code::Timeout | Code::NoPath);
        match self.shared.ending.get().cloned() {
            Some(Err(lost)) if follows => (lost, None),
            Some(Ok(Farewell { failure: Some(theirs), context })) if follows => {
                let both_saw_it = !is_echo && matches!(theirs.code, Code::Completion | Code::Timeout | Code::NoPath);
                let theirs = theirs.of_peer(peer);
                (
                    if both_saw_it { Failure::new(own.code, format!("{own}. And {theirs}")) } else { theirs },
                    Some(context),
                )
            }
            ending => (own, ending.and_then(Result::ok).map(|farewell| farewell.context)),
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let _ = self.shared.socket.shutdown(Shutdown::Both);
    }
}
