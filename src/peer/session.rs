//! The server's half of a run: it does what the client says, within its own limits.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use backends::Kind;

use super::channel::{Channel, broken};
use super::frame::{self, Before, MAX_FRAME};
use super::ledger::Ledger;
use super::message::{Context, Farewell, Grant, Message, Request, take};
use super::result::RunResult;
use super::site::Site;
use super::survey::Survey;
use super::{Surroundings, round};
use crate::failure::{Failure, fail};
use crate::machine::cpus;
use crate::plan::{Layout, Limits, MAX_THREADS, Memory, NicChoice, Placement, Role, Transport};
use crate::verbs::path;

/// How long a client that has been admitted may take to say what it wants.
const FIRST_WORD: Duration = Duration::from_secs(10);
const MAX_ROWS: usize = 4096;

/// What the server's flags say of its end, where the client does not.
#[derive(Clone, Default)]
pub struct Defaults {
    pub nic: Option<NicChoice>,
    pub memory: Option<Memory>,
}

pub struct Session {
    socket: TcpStream,
    request: Request,
}

struct Serving<'a> {
    channel: &'a Channel,
    request: &'a Request,
    result: RunResult,
    site: Option<Site>,
}

impl Session {
    /// Hears the client's request. No thread has been started when it returns.
    pub fn hear(socket: TcpStream, defaults: &Defaults) -> Result<Self> {
        match read_request(&socket, defaults) {
            Ok(request) => Ok(Self { socket, request }),
            Err(error) => {
                let farewell = Farewell { failure: Some(Failure::of(&error)), context: Context::default() };
                let _ = frame::write(&socket, &Message::Farewell(farewell));
                Err(error)
            }
        }
    }

    pub fn uses_device_memory(&self) -> bool {
        self.request.placement.kind() != Kind::Host
    }

    /// Gives the run as the client saw it. `watchdog` is handed a way to ask whether the client has gone.
    pub fn serve(
        self,
        surroundings: &Surroundings,
        ledger: Option<&Ledger>,
        watchdog: impl FnOnce(Box<dyn Fn() -> bool + Send>),
    ) -> Result<RunResult> {
        let Self { socket, request } = self;
        let channel = Channel::new(socket, Role::Server, request.fabric.timeout, request.buffer_bytes)?;
        watchdog(Box::new(channel.sentinel()));
        let result = RunResult::new(request.fabric.transport, Limits::default());
        let mut serving = Serving { channel: &channel, request: &request, result, site: None };
        if let Err(error) = serving.open(surroundings, ledger).and_then(|site| serving.obey(site)) {
            let context = serving.site.as_mut().map(|site| site.context(false)).unwrap_or_default();
            let (failure, theirs) = channel.part(&error, context.clone());
            context.note_in(&mut serving.result.remote);
            theirs.into_iter().for_each(|context| context.note_in(&mut serving.result.local));
            serving.result.error = Some(failure);
        }
        Ok(serving.result)
    }
}

fn read_request(socket: &TcpStream, defaults: &Defaults) -> Result<Request> {
    let mut from = Before { socket, deadline: Instant::now() + FIRST_WORD, interruptible: true };
    let mut request = loop {
        match frame::read(&mut from, MAX_FRAME).map_err(|error| broken(&error, "client", FIRST_WORD))? {
            Message::Heartbeat => {}
            message => break take!(message, Message::Open(request) => *request),
        }
    };
    request.fabric.check()?;
    if !(1..=MAX_THREADS).contains(&request.threads)
        || request.offer.ports.iter().map(|port| port.addresses.len()).sum::<usize>() > 4096
    {
        fail!(Protocol, "the client asks for too many threads, or offers too many addresses");
    }
    let Placement { memory, nic, .. } = &mut request.placement;
    // A kind alone leaves the server its own choice of device.
    let narrows =
        |own: &&Memory| memory.as_ref().is_none_or(|asked| asked.kind == own.kind && asked.accelerator.is_none());
    *memory =
        defaults.memory.as_ref().filter(narrows).cloned().or(memory.take()).or(Some(Memory::any(request.kind.kind)));
    *nic = nic.take().or(defaults.nic.clone());
    if request.placement.kind() == request.kind.kind {
        request.placement.pool = request.placement.pool.take().or(request.pool.take());
    }
    Ok(request)
}

impl Serving<'_> {
    fn open(&mut self, surroundings: &Surroundings, ledger: Option<&Ledger>) -> Result<Site> {
        let (channel, Request { fabric, placement, offer, buffer_bytes, threads, .. }) = (self.channel, self.request);
        // Over TCP, device memory is staged through at most as much again.
        let stages = fabric.transport == Transport::Tcp && placement.kind() != Kind::Host;
        let bytes = buffer_bytes.saturating_mul(if stages { 2 } else { 1 });
        ledger.iter().try_for_each(|ledger| ledger.check_alone(bytes))?;
        let mut survey = Survey::new(placement, *fabric, surroundings)?;
        survey.offer.hint = Some(channel.local_ip());
        let path =
            (fabric.transport == Transport::Verbs).then(|| path::choose(offer, &survey.offer, fabric)).transpose()?;
        if let Some(ledger) = ledger {
            let port = path.as_ref().map_or("TCP".into(), |path| path.server.port.label());
            ledger.take_turn(&port, channel.watch(), || channel.send(Message::Waiting(port.clone())))?;
            ledger.reserve(bytes)?;
        }
        (self.result.connect, self.result.mtu) = path.as_ref().map(|path| (path.connect, path.mtu)).unzip();
        let grant = Grant { path: path.clone(), memory: Memory::any(placement.kind()), boot_id: cpus::boot_id() };
        let peer = take!(channel.exchange(Message::Granted(Box::new(grant)))?, Message::Settled(peer) => peer);
        let peer_cpus = if peer.boot_id == cpus::boot_id() { &peer.end.cpus[..] } else { &[] };
        self.result.local = peer.end.clone();
        let mut site = Site::new(survey, path, Role::Server, *threads, peer_cpus)?;
        site.meet(&peer)?;
        self.result.remote = site.end.clone();
        channel.send(Message::Settled(site.introduction()))?;
        Ok(site)
    }

    fn obey(&mut self, site: Site) -> Result<()> {
        let (channel, site) = (self.channel, self.site.insert(site));
        loop {
            match channel.receive()? {
                Message::Row(row) => {
                    row.check()?;
                    site.check_size(row.size)?;
                    if Layout::new(&row, Role::Server).bytes > self.request.buffer_bytes
                        || row.threads > self.request.threads
                    {
                        fail!(Protocol, "a row needs more memory or threads than the client asked for");
                    }
                    round::run(site, channel, &row)?;
                }
                Message::Measured(row) if self.result.results.len() < MAX_ROWS => self.result.results.push(*row),
                Message::Inspect => channel.send(Message::Context(site.context(true)))?,
                message => {
                    self.result.ceiling = take!(message, Message::Finish(ceiling) => ceiling);
                    let context = site.context(false);
                    context.clone().note_in(&mut self.result.remote);
                    return channel.send(Message::Context(context));
                }
            }
        }
    }
}
