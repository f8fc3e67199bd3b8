//! One size's traffic, on the product's loops, with perftest's choice of who does what.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::job::Job;
use super::row::{Measured, Rates};
use super::wire::{Timer, Wire};
use crate::failure::{Code, Failure, fail};
use crate::measure::clock::Clock;
use crate::measure::crew::{Crew, Ready, Window};
use crate::measure::flight::Flight;
use crate::measure::payload::{Payload, Verdict};
use crate::measure::queues::Guard;
use crate::measure::samples::Samples;
use crate::measure::stream::Goal;
use crate::measure::verbs_queues::VerbsQueues;
use crate::measure::volley::{self, Part, Until};
use crate::peer::site::Site;
use crate::plan::{Length, Op, Role, Test};

/// What a counted run is allowed for each message and each byte, where the port has no counter to show its progress.
const SLOWEST_MESSAGE_SECONDS: f64 = 10e-6;
const SLOWEST_SHARE_OF_RATE: f64 = 0.01;
/// Each end of a timed ping-pong with perftest stops by its own clock, and the other finds no answer.
const RAGGED_END: Duration = Duration::from_millis(200);

pub struct Traffic<'a> {
    job: &'a Job,
    wire: &'a Wire,
    site: &'a Site,
    crew: Crew<'a, VerbsQueues>,
    payload: Payload,
    /// The peer is this product, so the payload is checked.
    checks: bool,
    /// The messages that each queue pair has brought to this end.
    landed: Vec<u64>,
    seconds_per_message: f64,
    /// This end has finished a direction whose opposite may still be running.
    peer_may_run: bool,
}

impl<'a> Traffic<'a> {
    pub fn new(
        job: &'a Job,
        wire: &'a Wire,
        site: &'a Site,
        lanes: Vec<VerbsQueues>,
        payload: Payload,
        checks: bool,
    ) -> Self {
        let guard = Guard { clock: Clock::get(), watch: &wire.watch, timeout: job.fabric.timeout, shares_cpu: false };
        let crew = Crew::new(lanes, job.row(job.largest()), &site.claim.cpus, guard);
        let landed = vec![0; job.flags.qp as usize];
        Self { job, wire, site, crew, payload, checks, landed, seconds_per_message: 0.0, peer_may_run: false }
    }

    /// Readies a size.
    pub fn begin(&mut self, size: u64) -> Result<()> {
        let (row, role) = (self.job.row(size), self.job.role);
        self.crew.resize(row);
        self.seconds_per_message = 0.0;
        if self.job.warms_up() && row.initiates(role) {
            match row.test {
                Test::Bw => self.seconds_per_message = self.wire.during(Timer::None, || self.crew.warm_up())?,
                _ => self.wire.during(Timer::None, || {
                    self.crew.volley(Part::Alone, volley::WARM_UP, &self.payload, &mut Samples::default(), &|| Ok(()))
                })?,
            }
        }
        self.payload.restart(size, if row.is_ping_pong() { self.crew.posted()[0] } else { 0 });
        if self.checks {
            self.landed = self.swap_counts()?;
            self.payload.fill(&self.landed)?;
            self.wire.confide("readiness", &(), &mut || Ok(()))?;
        }
        Ok(())
    }

    /// `None` at an end that measures nothing. `release` lets the peer start.
    pub fn run(&mut self, release: Ready) -> Result<Option<Measured>> {
        let (row, role) = (self.crew.row, self.job.role);
        // An end that times arrivals must be looking before they begin.
        if row.test == Test::Lat || row.initiates(role) || !row.receives(role) {
            release()?;
        }
        let measured = match row.test {
            Test::Bw if row.initiates(role) => Some(self.stream()?),
            Test::Bw if row.receives(role) => Some(self.absorb(release)?),
            Test::Lat if row.initiates(role) => Some(self.volley()?),
            _ if self.job.flags.run_infinitely => {
                self.wire.await_message(None, || true)?;
                fail!(PeerLost, "the client has stopped");
            }
            _ => None,
        };
        if self.checks && !self.job.flags.run_infinitely {
            self.check()?;
        }
        Ok(measured)
    }

    fn rates(&self, window: &Window, iterations: u64) -> Rates {
        let rates = Rates::of(window, self.crew.row.size, iterations, self.job.flags.report_gbits);
        Rates { peak: if self.job.flags.no_peak { 0.0 } else { rates.peak }, ..rates }
    }

    /// What each queue pair will have brought once this size is over, unless it is timed.
    fn totals(&self) -> Option<Vec<u64>> {
        let sizes = self.job.sizes.iter().take_while(|size| **size <= self.crew.row.size).count() as u64;
        self.job.iters.map(|iters| vec![sizes * u64::from(iters); self.landed.len()])
    }

    fn stream(&mut self) -> Result<Measured> {
        let (row, totals) = (self.crew.row, self.totals());
        let flight = Flight::full(&row, self.seconds_per_message);
        let before = self.crew.received();
        let window = self.wire.during(Timer::None, || {
            let window = self.crew.stream(row.length.into(), &flight)?;
            if let Some(totals) = totals.filter(|_| row.receives(self.job.role)) {
                self.crew.absorb(Some(&totals), &|| Ok(()))?;
            }
            Ok(window)
        })?;
        self.peer_may_run = row.bidir;
        // A timed two-sided test swaps no reports, so the other direction is what arrived inside this window.
        let arrived = Window { messages: self.crew.received() - before, intervals: None, ..window };
        let peer =
            (row.receives(self.job.role) && self.job.iters.is_none()).then(|| self.rates(&arrived, arrived.messages));
        Ok(Measured::Bandwidth { own: self.rates(&window, window.messages), peer })
    }

    fn absorb(&mut self, release: Ready) -> Result<Measured> {
        let (totals, duration) = (self.totals(), self.job.duration());
        let timer = match &totals {
            Some(_) => Timer::None,
            None if self.job.flags.run_infinitely => Timer::Wake(duration),
            None => Timer::Alarm(duration + self.job.fabric.timeout),
        };
        let before = self.crew.received();
        let window = self.wire.during(timer, || self.crew.absorb(totals.as_deref(), release))?;
        if window.messages == 0 {
            fail!(Unsupported, "too few messages arrived to time them here; raise -n, and see the client's output");
        }
        Ok(Measured::Bandwidth { own: self.rates(&window, self.crew.received() - before), peer: None })
    }

    fn volley(&mut self) -> Result<Measured> {
        let (row, mut samples, began) = (self.crew.row, Samples::default(), Instant::now());
        let first = if row.op == Op::Write { Role::Server } else { Role::Client };
        let part = match row.is_ping_pong() {
            false => Part::Alone,
            true if self.job.role == first => Part::Lead,
            true => Part::Follow,
        };
        let (until, timer) = match row.length {
            Length::Time(time) if part == Part::Follow && self.checks => {
                (Until::default(), Timer::Alarm(time + self.job.fabric.timeout))
            }
            Length::Time(time) if part != Part::Alone && !self.checks => {
                (row.length.into(), Timer::Alarm(time + RAGGED_END))
            }
            length => (length.into(), Timer::None),
        };
        let until = Until { first_is_handshake: part == Part::Lead, ..until };
        samples.clear();
        let outcome =
            self.wire.during(timer, || self.crew.volley(part, until, &self.payload, &mut samples, &|| Ok(())));
        let microseconds = self.crew.latency(&samples);
        // The samples must cover the run: an end that came early is no ragged one.
        let covered = microseconds.as_ref().map_or(0.0, |us| 2e-6 * us.mean * samples.count() as f64)
            / self.job.duration().as_secs_f64();
        let is_ragged = |error: &anyhow::Error| {
            let unanswered = matches!(Failure::of(error).code, Code::PeerLost | Code::Completion);
            unanswered
                && !self.checks
                && timer != Timer::None
                && covered > 0.8
                && began.elapsed() >= self.job.duration().mul_f64(0.9)
        };
        outcome.or_else(|error| if is_ragged(&error) { Ok(()) } else { Err(error) })?;
        let Some(microseconds) = microseconds else { fail!(Usage, "one exchange gives this end no sample; raise -n") };
        let trips = if row.is_ping_pong() { 2.0 } else { 1.0 };
        let per_second = self.job.iters.is_none().then(|| 1e6 / (trips * microseconds.mean));
        Ok(Measured::Latency {
            size: row.size,
            iterations: self.job.iters.map_or(samples.count(), u64::from),
            microseconds,
            per_second,
        })
    }

    /// Until the peer speaks: takes its messages in, or keeps the link as busy as its window must find it.
    pub fn keep_up(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.peer_may_run) {
            return Ok(());
        }
        let (row, timer) = (self.crew.row, Timer::Alarm(self.patience()));
        match row.receives(self.job.role) {
            true => self.wire.during(timer, || self.crew.absorb(None, &|| Ok(()))),
            false => {
                self.wire.during(timer, || self.crew.stream(Goal::Mail, &Flight::full(&row, self.seconds_per_message)))
            }
        }
        .map(drop)
    }

    /// The longest that the peer's traffic may take with no sign of progress.
    fn patience(&self) -> Duration {
        let bytes_per_second = self.site.end.rate_gbps.unwrap_or(1.0) * 1e9 / 8.0 * SLOWEST_SHARE_OF_RATE;
        let one_of_each: f64 =
            self.job.sizes.iter().map(|size| SLOWEST_MESSAGE_SECONDS + *size as f64 / bytes_per_second).sum();
        let counted = |iters| Duration::from_secs_f64(one_of_each * f64::from(iters) * f64::from(self.job.flags.qp));
        self.job.fabric.timeout + self.job.iters.map_or(self.job.duration(), counted)
    }

    /// At a server that takes no part in the traffic.
    pub fn await_client(&self) -> Result<()> {
        if self.crew.row.initiates(self.job.role) {
            return Ok(());
        }
        let mut packets = self.site.packets_received();
        self.wire.await_message(Some(self.patience()), || {
            std::mem::replace(&mut packets, self.site.packets_received()) != packets
        })
    }

    /// How many messages each queue pair has brought to this end's target, once neither end has any in flight.
    fn swap_counts(&mut self) -> Result<Vec<u64>> {
        let wire = self.wire;
        wire.confide("end of traffic", &(), &mut || self.keep_up().and_then(|()| self.await_client()))?;
        let (own, row) = (self.crew.posted(), self.crew.row);
        let theirs: Vec<u64> = wire.confide("count", &own, &mut || Ok(()))?;
        if theirs.len() != own.len() || theirs.iter().any(|count| *count > 1 << 62) {
            fail!(Protocol, "the peer's count of its messages makes no sense");
        }
        if row.test == Test::Bw && row.receives(self.job.role) {
            self.crew.absorb(Some(&theirs), &|| Ok(()))?;
        }
        Ok(if row.op == Op::Read { own } else { theirs })
    }

    fn check(&mut self) -> Result<()> {
        let landed = self.swap_counts()?;
        self.crew.flush()?;
        self.wire.confide("flush", &(), &mut || Ok(()))?;
        let own = self.payload.check(self.landed.iter().zip(landed).map(|(from, to)| *from..to))?;
        let peer: Verdict = self.wire.confide("verdict", &own, &mut || Ok(()))?;
        match own.with_peers(peer, self.job.role).mismatch {
            Some(mismatch) => fail!(Mismatch, "{mismatch}"),
            None => Ok(()),
        }
    }
}
