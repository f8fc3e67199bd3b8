//! The client's half of a run: it says what to do, and keeps the result.

use std::net::TcpStream;
use std::ops::Range;
use std::time::Instant;

use anyhow::Result;

use super::candidates::Candidates;
use super::endpoint::Endpoint;
use super::reasons;
use super::row::RowOutcome;
pub use super::row::recorder::Live;
use super::transports::OpenEnd;
use crate::failure::{Code, Failure, fail};
use crate::interrupt;
use crate::machine::ceiling::Ceiling;
use crate::machine::cpus;
use crate::machine::pairing::PairMap;
use crate::measure::registration;
use crate::measure::result::RunResult;
use crate::measure::row::{Figures, Row};
use crate::memory::{Registrar, routes};
use crate::plan::{Memory, PathOptions, Placement, Plan, Post, QpType, Register, Role, RowPlan, Step};
use crate::protocol::channel::Channel;
use crate::protocol::greeting::{self, Token};
use crate::protocol::message::{Diagnostics, Grant, Message, Request, take};
use crate::time::Timestamp;
use crate::verbs::path::{Offer, Path};

/// Hears of a run as it goes.
pub trait Observer {
    /// Another run has this port of the server. An error ends the wait for it.
    fn waiting(&mut self, _port: &str) -> Result<()> {
        Ok(())
    }
    /// Both ends are known, and these steps will follow.
    fn opened(&mut self, _result: &RunResult, _steps: &[Step]) {}
    fn starting(&mut self, _step: &Step) {}
    /// The row is connected and warm. Its timed part starts when this returns.
    fn barrier(&mut self) -> Result<()> {
        Ok(())
    }
    /// With `--interval`, while the row runs.
    fn live(&mut self, _live: Live) {}
    /// The row's timed part took this time.
    fn timed(&mut self, _window: Range<Instant>) {}
    /// The result has a new last row.
    fn measured(&mut self, _result: &RunResult) {}
}

impl Observer for () {}

struct Client<'a> {
    plan: &'a Plan,
    observer: &'a mut dyn Observer,
    result: RunResult,
    steps: Vec<Step>,
    /// What had been measured of the row that the run ended in.
    unfinished: Option<Box<Row>>,
}

/// Connects to a server that has all that the plan needs, and greets it.
pub fn connect(host: &str, port: u16, token: Option<&Token>, plan: &Plan) -> Result<TcpStream> {
    let socket = crate::net::dial(host, port, plan.options.timeout)?;
    greeting::introduce(&socket, token, plan.options.timeout)?.check(plan)?;
    Ok(socket)
}

/// `connect` gives a connection that is past the greeting, to a server that can run the plan that it is given.
/// Whatever goes wrong is in the result, after the rows so far.
/// When either end is interrupted, the row that was being measured is the last of those, marked as cut short.
pub fn run(
    plan: &Plan,
    pairs: &PairMap,
    connect: impl FnOnce(&Plan) -> Result<TcpStream>,
    observer: &mut dyn Observer,
) -> RunResult {
    let mut result = RunResult::new(plan.options.transport, plan.limits);
    result.local.host = Some(crate::machine::host_name());
    result.timeout_seconds = Some(plan.options.timeout.as_secs_f64());
    let mut client = Client { plan, observer, result, steps: Vec::new(), unfinished: None };
    client.result.error = client.run(pairs, connect).err().map(|error| Failure::of(&error));
    client.result
}

impl Client<'_> {
    fn run(&mut self, pairs: &PairMap, connect: impl FnOnce(&Plan) -> Result<TcpStream>) -> Result<()> {
        let candidates = Candidates::new(&self.plan.local, self.plan.options.clone(), pairs)?;
        let buffer_bytes = self.plan.buffer_bytes(Role::Client).max(self.plan.buffer_bytes(Role::Server));
        let mut needed = self.plan.clone();
        let ports = &candidates.offer.ports;
        if !ports.is_empty() && ports.iter().all(|port| port.efa.is_some()) {
            needed.options.qp_type.get_or_insert(QpType::Srd);
        }
        let channel = Channel::new(connect(&needed)?, Role::Client, self.plan.options.timeout, buffer_bytes)?;
        let mut end = match self.open(&channel, candidates) {
            Ok(end) => end,
            Err(error) => return Err(self.give_up(&channel, &error, Diagnostics::default())),
        };
        if let Err(error) = self.settle(&channel, &mut end).and_then(|()| self.transfer(&channel, &mut end)) {
            return Err(self.give_up(&channel, &error, end.diagnostics(false)));
        }
        drop(channel);
        end.rdma().map_or(Ok(()), |transport| self.register(&transport.registrar))
    }

    /// Tells the server of the error, and gives the cause that the two ends find together.
    fn give_up(&mut self, channel: &Channel, error: &anyhow::Error, own: Diagnostics) -> anyhow::Error {
        let (failure, theirs) = channel.farewell(error, own.clone());
        own.note_in(&mut self.result.local);
        if let Some(theirs) = theirs {
            theirs.note_in(&mut self.result.remote);
        }
        // A series tells when the error came.
        let has_series = |row: &Row| matches!(&row.figures, Figures::Bw(bw) if !bw.history.series.is_empty());
        self.result.was_interrupted = interrupt::raised() || channel.peer_was_interrupted();
        if let Some(row) = self.unfinished.take().filter(|row| self.result.was_interrupted || has_series(row)) {
            self.keep(self.with_shares(*row));
        }
        // A peer that got the same signal may have gone first, which fails this end's requests.
        let may_follow = matches!(failure.code, Code::PeerLost | Code::Completion);
        interrupt::check().err().filter(|_| may_follow).unwrap_or(failure.into())
    }

    /// Asks the server for a run, and waits for its turn there.
    fn request(&mut self, channel: &Channel, offer: &Offer) -> Result<Box<Grant>> {
        let plan = self.plan;
        let inherits_pool = plan.peer.memory.is_none() && plan.peer.pool == plan.local.pool;
        // What every release does unasked is not spelt out, since an older server refuses a word that it does not know.
        let is_usual = |qp_type: &QpType| *qp_type == QpType::Rc && offer.ports.iter().all(|port| port.efa.is_none());
        let options = PathOptions {
            qp_type: plan.options.qp_type.filter(|qp_type| !is_usual(qp_type)),
            post: plan.options.post.filter(|post| *post != Post::Verbs),
            ..plan.options.clone()
        };
        channel.send(Message::Open(Box::new(Request {
            options: options.into(),
            placement: Placement { pool: plan.peer.pool.clone().filter(|_| !inherits_pool), ..plan.peer.clone() }
                .into(),
            kind: Memory::any(plan.local.kind()),
            pool: plan.local.pool.clone().filter(|_| inherits_pool),
            offer: Offer { hint: Some(channel.local_ip()), ..offer.clone() }.into(),
            buffer_bytes: plan.buffer_bytes(Role::Server),
            threads: plan.threads(),
        })))?;
        let mut answer = channel.receive()?;
        if let Message::Waiting(port) = &answer {
            self.observer.waiting(port)?;
            answer = channel.receive_whenever()?;
        }
        Ok(take!(answer, Message::Granted(grant) => grant))
    }

    fn open(&mut self, channel: &Channel, candidates: Candidates) -> Result<OpenEnd> {
        let Grant { path, memory, boot_id } = *self.request(channel, &candidates.offer)?;
        self.plan.check_memory(memory.kind)?;
        let path = path.map(Path::from);
        let peer_cpus = if boot_id == cpus::boot_id() { &self.plan.peer.cpus[..] } else { &[] };
        let threads = self.plan.threads() + u32::from(self.plan.probes());
        let endpoint = Endpoint::new(candidates, path.as_ref(), Role::Client, threads, peer_cpus)?;
        let mut end = OpenEnd::new(endpoint, path, channel, memory.kind)?;
        let abilities = end.guarantees().abilities;
        self.steps = self.plan.steps(memory.kind, &abilities, getrandom::u64()?);
        end.endpoint.warnings.extend(self.plan.substitution(&abilities).into_iter().chain(self.plan.omission()));
        Ok(end)
    }

    /// The two ends introduce themselves.
    fn settle(&mut self, channel: &Channel, end: &mut OpenEnd) -> Result<()> {
        let result = &mut self.result;
        result.local = end.endpoint.end.clone();
        let guarantees = end.guarantees();
        for row in self.steps.iter().filter_map(Step::transfer) {
            row.check().and_then(|()| guarantees.check_message(&row))?;
        }
        let peer = take!(channel.exchange(Message::Settled(end.introduction()))?, Message::Settled(peer) => peer);
        end.meet(&peer)?;
        result.local = end.endpoint.end.clone();

        result.warnings = end.endpoint.warnings.clone();
        result.warnings.extend(peer.warnings.iter().map(|text| format!("on the server: {text}")));
        if let Some(path) = end.rdma().map(|transport| &transport.path) {
            result.connect = Some(path.connect);
            result.mtu = Some(path.mtu).filter(|_| path.client.port.efa.is_none());
            let on = |role: Role, pcie: Option<Ceiling>| {
                pcie.map(|it| Ceiling { limit: format!("{} on the {role}", it.limit), ..it })
            };
            let ports = [&path.client, &path.server].map(|side| Ceiling::of_port(side, path.mtu));
            let links = [on(Role::Client, end.endpoint.pcie_ceiling()), on(Role::Server, peer.pcie)];
            result.ceiling = Ceiling::lowest(ports.into_iter().chain(links).flatten());
        }
        result.remote = peer.end;
        self.observer.opened(result, &self.steps);
        Ok(())
    }

    fn transfer(&mut self, channel: &Channel, end: &mut OpenEnd) -> Result<()> {
        for row in self.steps.clone().iter().filter_map(Step::transfer) {
            self.measure(channel, end, &row)?;
        }
        let theirs = take!(channel.exchange(Message::Finish(self.result.ceiling.clone()))?, Message::Diagnostics(theirs) => theirs);
        theirs.note_in(&mut self.result.remote);
        end.diagnostics(false).note_in(&mut self.result.local);
        Ok(())
    }

    /// Runs the row, and again with deeper queues if its warm-up asks for them.
    fn run_row(&mut self, channel: &Channel, end: &mut OpenEnd, mut plan: RowPlan) -> Result<RowOutcome> {
        loop {
            // A server that sends nothing needs no least interval and no rate, and an older one would refuse them.
            let for_server = if plan.bidir { plan } else { RowPlan { min_dip: None, rate: None, ..plan } };
            channel.send(Message::Row(for_server.into()))?;
            match end.run_row(channel, &plan, self.observer) {
                Ok(RowOutcome { needs_depth: Some(depth), .. }) => plan.tuning.depth = Some(depth),
                Ok(outcome) => return Ok(outcome),
                Err(failure) => {
                    self.unfinished = failure.so_far;
                    return Err(failure.error);
                }
            }
        }
    }

    fn with_shares(&self, mut row: Row) -> Row {
        if let Figures::Bw(bandwidth) = &mut row.figures {
            bandwidth.line_rate_share = self.result.line_rate_gbps().map(|rate| bandwidth.gbps / rate);
            bandwidth.ceiling_share = self.result.ceiling.as_ref().map(|ceiling| bandwidth.gbps / ceiling.gbps);
        }
        row
    }

    fn measure(&mut self, channel: &Channel, end: &mut OpenEnd, plan: &RowPlan) -> Result<()> {
        self.observer.starting(&Step::Transfer(*plan));
        let outcome = self.run_row(channel, end, *plan)?;
        if let Some(window) = outcome.window {
            self.observer.timed(window);
        }
        self.result.mtu = outcome.negotiated.mtu.or(self.result.mtu);
        self.result.local.gid_index = outcome.negotiated.gid_index.or(self.result.local.gid_index);
        let mut row = self.with_shares(outcome.row.expect("the client makes the row"));
        self.result.warnings.extend(reasons::caveats(plan, &row));
        // The row is kept even if the server cannot be asked why it is slow.
        let inspected = reasons::is_slow(&row).then(|| inspect(channel, end)).transpose();
        if let Ok(Some(diagnostics)) = &inspected {
            row.reasons = reasons::explain(&row, &self.result, diagnostics);
        }
        let mut row = self.keep(row);
        inspected?;
        // No frame holds hours of it.
        if let Figures::Bw(bandwidth) = &mut row.figures {
            bandwidth.history = Default::default();
        }
        channel.send(Message::Measured(Box::new(row)))?;
        if let Some(mismatch) = outcome.mismatch {
            fail!(Mismatch, "{mismatch}");
        }
        Ok(())
    }

    /// Judges the row and adds it to the result.
    fn keep(&mut self, mut row: Row) -> Row {
        row.settings.swept = self.plan.swept(row.test());
        row.judge(&self.plan.limits);
        self.result.results.push(row.clone());
        self.observer.measured(&self.result);
        row
    }

    /// A row for each size by each route that works.
    fn register(&mut self, Registrar { domain, allocator, .. }: &Registrar) -> Result<()> {
        let steps: Vec<Step> = self.steps.iter().copied().filter(|step| step.transfer().is_none()).collect();
        if steps.is_empty() {
            return Ok(());
        }
        for route in routes(allocator.kind(), self.plan.local.register.unwrap_or(Register::Auto)) {
            let registrar = match Registrar::new(domain, allocator, &[*route]) {
                Ok(registrar) => registrar,
                Err(error) => {
                    self.result.warnings.push(format!("no {route} rows: {error:#}"));
                    continue;
                }
            };
            for step in &steps {
                if let Step::Register { size, length } = *step {
                    self.observer.starting(step);
                    let started = Some(Timestamp::now());
                    let row = registration::measure(&registrar, size, length, self.plan.options.relaxed_ordering)?;
                    self.keep(Row { started, ..row });
                    interrupt::check()?;
                }
            }
        }
        Ok(())
    }
}

/// The client's diagnostics and the server's.
fn inspect(channel: &Channel, end: &mut OpenEnd) -> Result<[Diagnostics; 2]> {
    channel.send(Message::Inspect)?;
    let own = end.diagnostics(true);
    Ok([own, take!(channel.receive()?, Message::Diagnostics(theirs) => theirs)])
}
