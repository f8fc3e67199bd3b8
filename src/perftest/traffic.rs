//! One size's traffic, on the product's loops, with perftest's choice of who does what.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::invocation::Invocation;
use super::row::{Measured, Rates};
use super::wire::{Timer, Wire};
use crate::failure::{Code, Failure, fail};
use crate::measure::bandwidth::Goal;
use crate::measure::clock::Clock;
use crate::measure::latency::{self, LatencyRole, Until};
use crate::measure::payload::Payload;
use crate::measure::row::Loss;
use crate::measure::samples::Samples;
use crate::measure::send_window::{Pace, SendWindow};
use crate::measure::stop::{LoopContext, QUIET};
use crate::measure::verify::{self, Counts};
use crate::measure::workers::{Ready, Throughput, Workers};
use crate::plan::{Layout, Length, Test};
use crate::session::endpoint::Endpoint;
use crate::text::warn;
use crate::transport::Guarantees;
use crate::transport::rdma::RdmaQueues;

/// What a counted run is allowed for each message and each byte, where the port has no counter to show its progress.
const SLOWEST_MESSAGE_SECONDS: f64 = 10e-6;
const SLOWEST_SHARE_OF_RATE: f64 = 0.01;
/// Each end of a timed ping-pong with perftest stops by its own clock, and the other finds no answer.
const RAGGED_END: Duration = Duration::from_millis(200);

pub struct Traffic<'a> {
    invocation: &'a Invocation,
    wire: &'a Wire,
    endpoint: &'a Endpoint,
    guarantees: Guarantees,
    workers: Workers<'a, RdmaQueues>,
    payload: Payload,
    /// The peer is this product, so the payload is checked.
    checks: bool,
    counts: Counts,
    /// The areas in which the small messages of each size walk through cache lines, if they do.
    pub walks_in: Option<Layout>,
    /// Each sample of the last size, where they are listed.
    pub microseconds: Vec<f64>,
    pace: Pace,
    /// This end has finished a direction whose opposite may still be running.
    peer_may_run: bool,
}

impl<'a> Traffic<'a> {
    pub fn new(
        invocation: &'a Invocation,
        wire: &'a Wire,
        endpoint: &'a Endpoint,
        guarantees: Guarantees,
        queues: Vec<RdmaQueues>,
        payload: Payload,
        checks: bool,
    ) -> Self {
        let context = LoopContext {
            clock: Clock::get(),
            stop: wire.stop(),
            timeout: invocation.options.timeout,
            shares_cpu: endpoint.shares_cpu,
            sleeps: invocation.options.events,
        };
        let workers = Workers::new(queues, invocation.row(invocation.largest()), &endpoint.claim.cpus, context);
        let counts = Counts::none(&workers.row);
        Self {
            invocation,
            wire,
            endpoint,
            guarantees,
            workers,
            payload,
            checks,
            counts,
            walks_in: None,
            microseconds: Vec::new(),
            pace: Pace::default(),
            peer_may_run: false,
        }
    }

    /// Readies a size.
    pub fn begin(&mut self, size: u64) -> Result<()> {
        let row = self.invocation.row(size);
        let role = self.invocation.role;
        if let Some(areas) = self.walks_in {
            self.payload.layout = areas.walking(size);
            self.workers.queues_mut().iter_mut().for_each(|queues| queues.walk(self.payload.layout));
        }
        self.workers.resize(row);
        self.pace = Pace::default();
        if self.invocation.warms_up() && row.initiates(role) {
            match row.test {
                Test::Bw => self.pace = self.wire.during(Timer::None, || self.workers.warm_up())?,
                _ => self.wire.during(Timer::None, || {
                    self.workers.time_latency(
                        LatencyRole::Alone,
                        latency::WARM_UP,
                        &self.payload,
                        &mut Samples::default(),
                        &|| Ok(()),
                    )
                })?,
            }
        }
        self.payload.restart(size, if row.is_ping_pong() { self.workers.posted()[0] } else { 0 });
        if self.checks {
            self.counts = self.swap_counts()?;
            self.payload.fill(self.counts.landed(&row))?;
            self.wire.exchange_ext("readiness", &(), &mut || Ok(()))?;
        }
        Ok(())
    }

    /// `None` at an end that measures nothing. `release` lets the peer start.
    pub fn run(&mut self, release: Ready) -> Result<Option<Measured>> {
        let row = self.workers.row;
        let role = self.invocation.role;
        // An end that times arrivals must be looking before they begin.
        if row.test == Test::Lat || row.initiates(role) || !row.receives(role) {
            release()?;
        }
        let measured = match row.test {
            Test::Bw if row.initiates(role) => Some(self.within_margins(Self::stream)?),
            Test::Bw if row.receives(role) => Some(self.within_margins(|traffic| traffic.receive(release))?),
            Test::Lat if row.initiates(role) => Some(self.time_latency()?),
            _ if self.invocation.flags.run_infinitely => {
                self.wire.await_message(None, || true)?;
                fail!(PeerLost, "the client has stopped");
            }
            _ => None,
        };
        if self.checks && !self.invocation.flags.run_infinitely {
            self.check()?;
        }
        Ok(measured)
    }

    fn within_margins(&mut self, part: impl FnOnce(&mut Self) -> Result<Measured>) -> Result<Measured> {
        self.workers.margin = self.invocation.margin();
        part(self).inspect(|_| self.workers.margin = Duration::ZERO)
    }

    fn rates(&self, window: &Throughput, iterations: u64) -> Rates {
        let rates = Rates::of(window, self.workers.row.size, iterations, self.invocation.flags.report_gbits);
        Rates { peak: if self.invocation.flags.no_peak { 0.0 } else { rates.peak }, ..rates }
    }

    /// What each queue pair will have brought once this size is over, unless it is timed.
    fn totals(&self) -> Option<Vec<u64>> {
        let sizes = self.invocation.sizes.iter().take_while(|size| **size <= self.workers.row.size).count() as u64;
        self.invocation.iters.map(|iters| vec![sizes * u64::from(iters); self.counts.own.len()])
    }

    fn stream(&mut self) -> Result<Measured> {
        let row = self.workers.row;
        let totals = self.totals();
        let send_window = SendWindow::full(&row, self.pace);
        let goal = match row.length {
            // An end that also counts arrivals counts them until its queues have drained.
            Length::Time(time) if !row.receives(self.invocation.role) => Goal::Cutoff(time),
            length => length.into(),
        };
        let before = self.workers.received();
        let window = self.wire.during(Timer::None, || {
            let window = self.workers.stream(goal, &send_window)?;
            if let Some(totals) = totals.filter(|_| row.receives(self.invocation.role)) {
                self.workers.receive(Some(&totals), &|| Ok(()))?;
            }
            Ok(window)
        })?;
        self.peer_may_run = row.bidir;
        // A timed two-sided test swaps no reports, so the other direction is what arrived inside this window.
        let seconds = window.seconds + 2.0 * self.invocation.margin().as_secs_f64();
        let arrived = Throughput { messages: self.workers.received() - before, seconds, intervals: None, ..window };
        let peer = (row.receives(self.invocation.role) && self.invocation.iters.is_none())
            .then(|| self.rates(&arrived, arrived.messages));
        Ok(Measured::Bandwidth { own: self.rates(&window, window.messages), peer })
    }

    fn receive(&mut self, release: Ready) -> Result<Measured> {
        let totals = self.totals();
        let duration = self.invocation.duration();
        let timer = match &totals {
            Some(_) => Timer::None,
            None if self.invocation.flags.run_infinitely => Timer::Wake(duration),
            None => Timer::Alarm(duration + self.invocation.options.timeout),
        };
        let before = self.workers.received();
        let window = match totals.as_deref().filter(|_| self.workers.row.counts_loss()) {
            // The count may never be reached, so the client's next step ends the wait.
            Some(totals) => {
                let timer = Timer::Alarm(self.timeout());
                let first = self.wire.during(timer, || self.workers.receive(None, release))?;
                let rest = self.workers.receive(Some(totals), &|| Ok(()))?;
                let sent = u64::from(self.invocation.iters.unwrap_or(0)) * totals.len() as u64;
                (!self.checks).then(|| warn_of_loss(Loss::between(sent, self.workers.received() - before)));
                if first.messages >= rest.messages { first } else { rest }
            }
            None => self.wire.during(timer, || self.workers.receive(totals.as_deref(), release))?,
        };
        if window.messages == 0 {
            fail!(Unsupported, "too few messages arrived to time them here; raise -n, and see the client's output");
        }
        Ok(Measured::Bandwidth { own: self.rates(&window, self.workers.received() - before), peer: None })
    }

    fn time_latency(&mut self) -> Result<Measured> {
        let row = self.workers.row;
        let mut samples = Samples::default();
        let began = Instant::now();
        let first = self.invocation.program.conventions().pings_first;
        let role = match row.is_ping_pong() {
            false => LatencyRole::Alone,
            true if self.invocation.role == first => LatencyRole::Lead,
            true => LatencyRole::Follow,
        };
        let (until, timer) = match row.length {
            Length::Time(time) if role == LatencyRole::Follow && self.checks => {
                (Until::default(), Timer::Alarm(time + self.invocation.options.timeout))
            }
            Length::Time(time) if role != LatencyRole::Alone && !self.checks => {
                (row.length.into(), Timer::Alarm(time + RAGGED_END))
            }
            length => (length.into(), Timer::None),
        };
        let (clock, margin) = (self.workers.context.clock, self.invocation.margin());
        let measured = self.invocation.duration().saturating_sub(2 * margin);
        let from = clock.now() + clock.ticks(margin);
        let counted = (!margin.is_zero()).then(|| (from, from + clock.ticks(measured)));
        let until = Until { first_is_handshake: role == LatencyRole::Lead, counted, ..until };
        if let Some(iters) = self.invocation.iters.filter(|_| self.invocation.flags.lists_samples()) {
            samples.keep_each(iters as usize);
        }
        samples.clear();
        let outcome =
            self.wire.during(timer, || self.workers.time_latency(role, until, &self.payload, &mut samples, &|| Ok(())));
        let microseconds = self.workers.latency(&samples);
        // An unanswered message is excused only at the very end, when the samples cover nearly the whole run.
        let covered =
            microseconds.as_ref().map_or(0.0, |us| 2e-6 * us.mean * samples.count() as f64) / measured.as_secs_f64();
        let is_ragged = |error: &anyhow::Error| {
            let unanswered = matches!(Failure::of(error).code, Code::PeerLost | Code::Completion);
            unanswered
                && !self.checks
                && timer != Timer::None
                && covered > 0.8
                && began.elapsed() >= self.invocation.duration().mul_f64(0.9)
        };
        outcome.or_else(|error| if is_ragged(&error) { Ok(()) } else { Err(error) })?;
        let Some(microseconds) = microseconds else { fail!(Usage, "one exchange gives this end no sample; raise -n") };
        let trips = if row.is_ping_pong() { 2.0 } else { 1.0 };
        self.microseconds = samples.each().iter().map(|ticks| clock.seconds(*ticks) * 1e6 / trips).collect();
        let per_second = self.invocation.iters.is_none().then(|| 1e6 / (trips * microseconds.mean));
        Ok(Measured::Latency {
            size: row.size,
            iterations: self.invocation.iters.map_or(samples.count(), u64::from),
            microseconds,
            per_second,
        })
    }

    /// Until the peer speaks: takes its messages in, or keeps the link as busy as its window must find it.
    pub fn keep_up(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.peer_may_run) {
            return Ok(());
        }
        let row = self.workers.row;
        let timer = Timer::Alarm(self.timeout());
        match row.receives(self.invocation.role) {
            true => self.wire.during(timer, || self.workers.receive(None, &|| Ok(()))),
            false => {
                self.wire.during(timer, || self.workers.stream(Goal::UntilMessage, &SendWindow::full(&row, self.pace)))
            }
        }
        .map(drop)
    }

    /// The longest that the peer's traffic may take with no sign of progress.
    fn timeout(&self) -> Duration {
        let bytes_per_second = self.endpoint.end.rate_gbps.unwrap_or(1.0) * 1e9 / 8.0 * SLOWEST_SHARE_OF_RATE;
        let one_of_each: f64 =
            self.invocation.sizes.iter().map(|size| SLOWEST_MESSAGE_SECONDS + *size as f64 / bytes_per_second).sum();
        let counted =
            |iters| Duration::from_secs_f64(one_of_each * f64::from(iters) * f64::from(self.invocation.flags.qp));
        self.invocation.options.timeout + self.invocation.iters.map_or(self.invocation.duration(), counted)
    }

    /// At a server that takes no part in the traffic.
    pub fn await_client(&self) -> Result<()> {
        if self.workers.row.initiates(self.invocation.role) {
            return Ok(());
        }
        let mut packets = self.packets_received();
        self.wire
            .await_message(Some(self.timeout()), || std::mem::replace(&mut packets, self.packets_received()) != packets)
    }

    /// A count that rises while the peer's traffic arrives, if the port has one.
    fn packets_received(&self) -> Option<u64> {
        let port = self.endpoint.nic()?.port_folder(self.endpoint.end.port?);
        port.number("counters/port_rcv_packets").or_else(|| port.number("hw_counters/rcvd_pkts"))
    }

    /// Once neither end has any message in flight.
    fn swap_counts(&mut self) -> Result<Counts> {
        let wire = self.wire;
        wire.exchange_ext("end of traffic", &(), &mut || self.keep_up().and_then(|()| self.await_client()))?;
        let theirs = wire.exchange_ext("count", &self.workers.posted(), &mut || Ok(()))?;
        verify::settle(&mut self.workers, self.invocation.role, theirs)
    }

    fn check(&mut self) -> Result<()> {
        let counts = self.swap_counts()?;
        if let Some((received, earlier)) = counts.received.as_ref().zip(self.counts.received.as_ref()) {
            let since = |to: &[u64], from: &[u64]| to.iter().sum::<u64>() - from.iter().sum::<u64>();
            let own = Loss::between(since(&counts.peers, &self.counts.peers), since(received, earlier));
            warn_of_loss(own.plus(self.wire.exchange_ext("loss", &own, &mut || Ok(()))?));
        } else if !self.workers.row.qp_type.is_reliable() {
            // Nothing tells when the last write has landed.
            std::thread::sleep(QUIET);
        }
        let role = self.invocation.role;
        match verify::check(
            &mut self.workers,
            &self.payload,
            &self.guarantees,
            [&self.counts, &counts],
            role,
            self.wire,
        )?
        .mismatch
        {
            Some(mismatch) => fail!(Mismatch, "{mismatch}"),
            None => Ok(()),
        }
    }
}

fn warn_of_loss(Loss { sent, lost }: Loss) {
    if lost > 0 {
        warn(format_args!(
            "{lost} of {sent} messages were lost; a sender's figure counts them, and a receiver's does not"
        ));
    }
}
