//! The client's half of a run: it says everything, and keeps the result.

use std::net::TcpStream;

use anyhow::Result;

use super::channel::Channel;
use super::message::{Context, Message, Request, take};
use super::result::RunResult;
use super::site::Site;
use super::survey::Survey;
use super::{Surroundings, reasons, round};
use crate::failure::{Failure, fail};
use crate::machine::ceiling::Ceiling;
use crate::machine::cpus;
use crate::measure::clock::Clock;
use crate::measure::queues::Guard;
use crate::measure::registrar::{Registrar, routes};
use crate::measure::row::{Figures, Row};
use crate::measure::watch::Watch;
use crate::plan::{Layout, Memory, Placement, Plan, Register, Role, RowPlan, Step};

/// Hears of a run as it goes, between its timed parts.
pub trait Observer {
    fn waiting(&mut self, _port: &str) {}
    /// Both ends are known, and these steps will follow.
    fn opened(&mut self, _result: &RunResult, _steps: &[Step]) {}
    fn starting(&mut self, _step: &Step) {}
    /// The result has a new last row.
    fn measured(&mut self, _result: &RunResult) {}
}

impl Observer for () {}

struct Client<'a> {
    plan: &'a Plan,
    observer: &'a mut dyn Observer,
    result: RunResult,
    site: Option<Site>,
    steps: Vec<Step>,
}

/// `connect` gives a connection that is past the greeting. Whatever goes wrong is in the result, after the rows so far.
pub fn run(
    plan: &Plan,
    surroundings: &Surroundings,
    connect: impl FnOnce() -> Result<TcpStream>,
    observer: &mut dyn Observer,
) -> RunResult {
    let mut result = RunResult::new(plan.fabric.transport, plan.limits);
    result.local.host = Some(crate::machine::host_name());
    let mut client = Client { plan, observer, result, site: None, steps: plan.steps(plan.local.kind(), 0) };
    client.result.error = client.run(surroundings, connect).err().map(|error| Failure::of(&error));
    client.result
}

impl Client<'_> {
    fn run(&mut self, surroundings: &Surroundings, connect: impl FnOnce() -> Result<TcpStream>) -> Result<()> {
        let survey = Survey::new(&self.plan.local, self.plan.fabric, surroundings)?;
        let buffer_bytes = self.buffer_bytes(Role::Client).max(self.buffer_bytes(Role::Server));
        let channel = Channel::new(connect()?, Role::Client, self.plan.fabric.timeout, buffer_bytes)?;
        if let Err(error) = self.open(&channel, survey).and_then(|()| self.transfer(&channel)) {
            let context = self.site.as_mut().map(|site| site.context(false)).unwrap_or_default();
            let (failure, theirs) = channel.part(&error, context.clone());
            context.note_in(&mut self.result.local);
            theirs.into_iter().for_each(|context| context.note_in(&mut self.result.remote));
            return Err(failure.into());
        }
        drop(channel);
        self.register()
    }

    fn rows(&self) -> Vec<RowPlan> {
        self.steps.iter().filter_map(|step| if let Step::Transfer(row) = step { Some(*row) } else { None }).collect()
    }

    fn buffer_bytes(&self, role: Role) -> u64 {
        self.rows().iter().map(|row| Layout::new(row, role).bytes).max().unwrap_or(0)
    }

    fn open(&mut self, channel: &Channel, mut survey: Survey) -> Result<()> {
        let (plan, threads) = (self.plan, self.plan.threads);
        let inherits_pool = plan.peer.memory.is_none() && plan.peer.pool == plan.local.pool;
        survey.offer.hint = Some(channel.local_ip());
        channel.send(Message::Open(Box::new(Request {
            fabric: plan.fabric,
            placement: Placement { pool: plan.peer.pool.clone().filter(|_| !inherits_pool), ..plan.peer.clone() },
            kind: Memory::any(plan.local.kind()),
            pool: plan.local.pool.clone().filter(|_| inherits_pool),
            offer: survey.offer.clone(),
            buffer_bytes: self.buffer_bytes(Role::Server),
            threads,
        })))?;
        let mut answer = channel.receive()?;
        if let Message::Waiting(port) = &answer {
            self.observer.waiting(port);
            answer = channel.receive_whenever()?;
        }
        let grant = take!(answer, Message::Granted(grant) => grant);
        if grant.path.is_some() == survey.offer.ports.is_empty() {
            fail!(Protocol, "the server chose another transport");
        }
        plan.check_memory(grant.memory.kind)?;
        self.steps = plan.steps(grant.memory.kind, getrandom::u64()?);
        let peer_cpus = if grant.boot_id == cpus::boot_id() { &plan.peer.cpus[..] } else { &[] };
        let largest = self.rows().iter().map(|row| row.size).max().unwrap_or(0);
        let site = self.site.insert(Site::new(survey, grant.path, Role::Client, threads, peer_cpus)?);
        self.result.local = site.end.clone();
        site.check_size(largest)?;
        let own = site.introduction();
        let own_pcie = own.pcie.clone();
        let peer = take!(channel.exchange(Message::Settled(own))?, Message::Settled(peer) => peer);
        site.meet(&peer)?;

        let result = &mut self.result;
        result.warnings = site
            .warnings
            .iter()
            .cloned()
            .chain(peer.warnings.iter().map(|text| format!("on the server: {text}")))
            .collect();
        if let Some(path) = site.rdma.as_ref().map(|rdma| &rdma.path) {
            (result.connect, result.mtu) = (Some(path.connect), Some(path.mtu));
            let on = |role: Role, pcie: Option<Ceiling>| {
                Some(Ceiling { limit: format!("{} on the {}", pcie.as_ref()?.limit, role.name()), ..pcie? })
            };
            let ports = [&path.client, &path.server].map(|side| Ceiling::of_port(side, path.mtu));
            result.ceiling = Ceiling::lowest(
                ports.into_iter().chain([on(Role::Client, own_pcie), on(Role::Server, peer.pcie)]).flatten(),
            );
        }
        result.remote = peer.end;
        self.observer.opened(result, &self.steps);
        Ok(())
    }

    fn transfer(&mut self, channel: &Channel) -> Result<()> {
        for plan in self.rows() {
            self.observer.starting(&Step::Transfer(plan));
            channel.send(Message::Row(plan))?;
            let outcome = round::run(self.site.as_ref().expect("the run is open"), channel, &plan)?;
            self.result.mtu = outcome.chosen.mtu.or(self.result.mtu);
            self.result.local.gid_index = outcome.chosen.gid_index.or(self.result.local.gid_index);
            let mut row = outcome.row.expect("the client makes the row");
            if let Figures::Bw(bandwidth) = &mut row.figures {
                bandwidth.line_rate_share = self.result.line_rate_gbps().map(|rate| bandwidth.gbps / rate);
                bandwidth.ceiling_share = self.result.ceiling.as_ref().map(|ceiling| bandwidth.gbps / ceiling.gbps);
            }
            self.result.warnings.extend(reasons::caveats(&plan, &row));
            let contexts = reasons::is_slow(&row).then(|| self.inspect(channel)).transpose();
            if let Ok(Some(contexts)) = &contexts {
                row.reasons = reasons::explain(&row, &self.result, contexts);
            }
            self.keep(row);
            contexts?;
            channel.send(Message::Measured(Box::new(self.result.results[self.result.results.len() - 1].clone())))?;
            if let Some(mismatch) = outcome.mismatch {
                fail!(Mismatch, "{mismatch}");
            }
        }
        let theirs =
            take!(channel.exchange(Message::Finish(self.result.ceiling.clone()))?, Message::Context(theirs) => theirs);
        theirs.note_in(&mut self.result.remote);
        self.site.as_mut().expect("the run is open").context(false).note_in(&mut self.result.local);
        Ok(())
    }

    /// The client's context and the server's.
    fn inspect(&mut self, channel: &Channel) -> Result<[Context; 2]> {
        channel.send(Message::Inspect)?;
        let own = self.site.as_mut().expect("the run is open").context(true);
        Ok([own, take!(channel.receive()?, Message::Context(theirs) => theirs)])
    }

    fn keep(&mut self, mut row: Row) {
        row.judge(&self.plan.limits);
        self.result.results.push(row);
        self.observer.measured(&self.result);
    }

    /// A row for each size by each route that works.
    fn register(&mut self) -> Result<()> {
        let sizes: Vec<u64> = self
            .steps
            .iter()
            .filter_map(|step| if let Step::Register(size) = step { Some(*size) } else { None })
            .collect();
        let Some(rdma) = self.site.take().and_then(|site| site.rdma).filter(|_| !sizes.is_empty()) else {
            return Ok(());
        };
        let (Registrar { domain, arena, .. }, watch, fabric) = (&rdma.registrar, Watch::default(), self.plan.fabric);
        let guard = Guard { clock: Clock::get(), watch: &watch, timeout: fabric.timeout, shares_cpu: false };
        for route in routes(arena.kind(), self.plan.local.register.unwrap_or(Register::Auto)) {
            match Registrar::new(domain, arena, &[*route]) {
                Err(error) => self.result.warnings.push(format!("no {route} rows: {error:#}")),
                Ok(registrar) => {
                    for &size in &sizes {
                        self.observer.starting(&Step::Register(size));
                        self.keep(registrar.measure(size, self.plan.length, fabric.relaxed_ordering, guard)?);
                    }
                }
            }
        }
        Ok(())
    }
}
