//! One row, which both ends go through in step: connect, warm up, poison, measure, check.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::endpoint::Endpoint;
use super::monitor::PortMonitor;
use crate::failure::fail;
use crate::measure::bandwidth::Goal;
use crate::measure::clock::Clock;
use crate::measure::latency::{self, LatencyRole, Until};
use crate::measure::payload::{Payload, PayloadCheck};
use crate::measure::row::{Bandwidth, Figures, Latency, Method, Row, RowSettings};
use crate::measure::samples::Samples;
use crate::measure::send_window::{Pace, SendWindow};
use crate::measure::stop::LoopContext;
use crate::measure::verify;
use crate::measure::workers::{Throughput, Workers};
use crate::plan::{Length, Notify, Role, RowPlan, Test, Timing, Verify};
use crate::protocol::channel::Channel;
use crate::protocol::message::{Drained, Message, take};
use crate::transport::{Connected, Granted, Guarantees, Peer, Queues, Transport};
use crate::verbs::Negotiated;

/// Called once, when the row is connected and warm. The timed part starts when it returns.
pub type Barrier<'a> = &'a mut dyn FnMut() -> Result<()>;

pub struct RowOutcome {
    /// Only the client makes it.
    pub row: Option<Row>,
    pub mismatch: Option<String>,
    pub negotiated: Negotiated,
    /// When the timed part ran, at an end that led it.
    pub window: Option<Range<Instant>>,
    /// Nothing was measured, because the link is too long for the row's depth. It should be run again with this one.
    pub needs_depth: Option<u32>,
}

pub struct RowFailure {
    pub error: anyhow::Error,
    /// What the client had measured until then, as a row that is cut short.
    pub so_far: Option<Box<Row>>,
}

impl From<anyhow::Error> for RowFailure {
    fn from(error: anyhow::Error) -> Self {
        Self { error, so_far: None }
    }
}

struct RowRun<'a, Q> {
    workers: Workers<'a, Q>,
    payload: &'a Payload,
    channel: &'a Channel,
    role: Role,
    row: RowPlan,
    guarantees: Guarantees,
    barrier: Option<Barrier<'a>>,
    window: Option<Range<Instant>>,
    /// The peer's requests need this end's CPU.
    serves: bool,
    /// The messages that each queue has brought to this end's target.
    landed: Vec<u64>,
    pace: Pace,
    samples: Samples,
    /// What this end and its peer have moved in the timed part.
    throughputs: (Throughput, Option<Throughput>),
    check: PayloadCheck,
}

pub fn run<T: Transport>(
    transport: &T,
    endpoint: &Endpoint,
    monitor: &mut PortMonitor,
    channel: &Channel,
    row: &RowPlan,
    barrier: Barrier,
) -> Result<RowOutcome, RowFailure>
where
    Channel: Peer<T::Address>,
{
    let role = endpoint.role;
    let guarantees = transport.guarantees();
    guarantees.check(row)?;
    let payload = &Payload::new(&endpoint.allocator, row, role)?;
    let Connected { queues, granted } = transport.connect(row, &payload.buffer, channel)?;
    let context = LoopContext {
        clock: Clock::get(),
        stop: channel.stop(),
        timeout: channel.timeout,
        shares_cpu: endpoint.shares_cpu,
    };
    let mut run = RowRun {
        workers: Workers::new(queues, *row, &endpoint.claim.cpus, context),
        payload,
        channel,
        role,
        row: *row,
        serves: row.receives(role) || (!guarantees.one_sided && row.initiates(role.other())),
        guarantees,
        barrier: Some(barrier),
        window: None,
        landed: vec![0; row.qps as usize],
        pace: Pace::default(),
        samples: Samples::default(),
        throughputs: Default::default(),
        check: PayloadCheck::default(),
    };
    let outcome = run.run(&granted);
    monitor.take_events(endpoint);
    outcome.map_err(|error| RowFailure { error, so_far: run.cut_short(&granted).map(Box::new) })
}

impl<Q: Queues> RowRun<'_, Q> {
    fn run(&mut self, granted: &Granted) -> Result<RowOutcome> {
        self.exercise(None, &[Role::Client])?;
        // Warmed up together, each direction would learn a pace that depends on the other's luck.
        if self.row.bidir {
            self.exercise(None, &[Role::Server])?;
        }
        let may_deepen = self.role == Role::Client && self.guarantees.work_requests;
        let needs_depth = self.pace.deeper(&self.row).filter(|_| may_deepen);
        let mut row = None;
        if needs_depth.is_some() {
            self.channel.send(Message::Round(None))?;
        } else {
            self.measure()?;
            if self.role == Role::Client && self.row.bidir && self.reverse().is_none() {
                fail!(Protocol, "the server timed nothing");
            }
            row = (self.role == Role::Client).then(|| self.report(granted));
        }
        let mismatch = self.check.mismatch.clone();
        Ok(RowOutcome { row, mismatch, negotiated: granted.negotiated, window: self.window.clone(), needs_depth })
    }

    /// The row so far, if its timed part has measured anything.
    fn cut_short(&self, granted: &Granted) -> Option<Row> {
        let has_figures =
            if self.row.test == Test::Bw { self.throughputs.0.messages } else { self.samples.count() } > 0;
        (self.role == Role::Client && self.window.is_some() && has_figures).then(|| {
            let verified = self.check.mismatch.as_ref().map(|_| false);
            Row { cut_short: true, verified, ..self.report(granted) }
        })
    }

    fn measure(&mut self) -> Result<()> {
        let leaders = if self.row.bidir { &[Role::Client, Role::Server][..] } else { &[Role::Client] };
        self.samples.clear();
        let mut messages = 0;
        let mut rounds = 0;
        while let Some(length) = self.agree_on_round(rounds, messages, self.elapsed(), &self.check)? {
            let before = self.landed.clone();
            if self.row.verify != Verify::Off {
                self.payload.poison(&before)?;
            }
            self.exercise(Some(length), leaders)?;
            if self.row.verify != Verify::Off {
                let checked = verify::check(
                    &mut self.workers,
                    self.payload,
                    &self.guarantees,
                    [&before, &self.landed],
                    self.role,
                    self.channel,
                )?;
                self.check =
                    PayloadCheck { bytes: self.check.bytes.saturating_add(checked.bytes), mismatch: checked.mismatch };
            }
            messages += if let Length::Count(count) = length { count } else { 0 };
            rounds += 1;
            if self.row.verify == Verify::Every {
                let whole = Throughput { messages, seconds: self.elapsed().as_secs_f64(), ..Throughput::default() };
                self.throughputs = (whole, self.row.bidir.then_some(whole));
            }
        }
        Ok(())
    }

    /// Since the timed part began.
    fn elapsed(&self) -> Duration {
        self.window.as_ref().map_or(Duration::ZERO, |window| window.start.elapsed())
    }

    /// Waits there before the first round that is timed.
    fn pass_barrier(&mut self, length: Option<Length>) -> Result<()> {
        self.barrier.take_if(|_| length.is_some()).map_or(Ok(()), |barrier| barrier())
    }

    /// One round of the row's length, or with `--verify every` as many as it takes of one message for each slot.
    fn agree_on_round(
        &self,
        rounds: u64,
        messages: u64,
        elapsed: Duration,
        check: &PayloadCheck,
    ) -> Result<Option<Length>> {
        if self.role == Role::Server {
            let length = take!(self.channel.receive()?, Message::Round(length) => length.map(Length::from));
            return length.map(|length| RowPlan { length, ..self.row }.check().map(|()| length)).transpose();
        }
        let slots = u64::from(self.row.qps) * self.payload.layout.slots;
        let length = match self.row.length {
            whole if self.row.verify != Verify::Every => (rounds == 0).then_some(whole),
            _ if check.mismatch.is_some() => None,
            Length::Count(count) => (messages < count).then(|| Length::Count(slots.min(count - messages))),
            Length::Time(time) => (rounds == 0 || elapsed < time).then(|| {
                let fit = time.saturating_sub(elapsed).as_secs_f64() / self.pace.seconds_per_message;
                Length::Count((fit as u64).clamp(1, slots))
            }),
        };
        self.channel.send(Message::Round(length.map(Into::into)))?;
        Ok(length)
    }

    /// A round of `length`, or the warm-up. When it returns, nothing is in flight in either direction.
    fn exercise(&mut self, length: Option<Length>, leaders: &[Role]) -> Result<()> {
        let channel = self.channel;
        let both = leaders.len() == 2;
        let ready = || channel.send(Message::Ready);
        if leaders.contains(&self.role) {
            // A peer that leads too starts as soon as it hears that this end is ready.
            if both {
                self.pass_barrier(length)?;
                ready()?;
            }
            take!(channel.receive()?, Message::Ready);
            self.pass_barrier(length)?;
            let began = Instant::now();
            let own = self.lead(length);
            if length.is_some() {
                self.window = Some(self.window.take().map_or(began, |earlier| earlier.start)..Instant::now());
            }
            let own = own?;
            channel.send(Message::Drained(Drained { posted: self.workers.posted(), window: own.map(Into::into) }))?;
            if both && self.serves {
                self.workers.receive(None, &|| Ok(()))?;
            }
            let theirs = self.hear_drained()?;
            if self.row.verify != Verify::Every {
                self.throughputs.1 = theirs;
            }
        } else {
            match (self.row.is_ping_pong(), self.serves) {
                (true, _) => self.workers.time_latency(
                    LatencyRole::Follow,
                    Until::default(),
                    self.payload,
                    &mut self.samples,
                    &ready,
                )?,
                (_, true) => drop(self.workers.receive(None, &ready)?),
                _ => ready()?,
            }
            self.hear_drained()?;
            channel.send(Message::Drained(Drained { posted: self.workers.posted(), window: None }))?;
        }
        Ok(())
    }

    /// Hears how much the peer has posted, takes the last of that in, and gives what the peer timed.
    fn hear_drained(&mut self) -> Result<Option<Throughput>> {
        let peer = take!(self.channel.receive_whenever()?, Message::Drained(peer) => peer);
        self.landed = verify::settle(&mut self.workers, self.role, peer.posted)?;
        Ok(peer.window.map(Into::into))
    }

    fn lead(&mut self, length: Option<Length>) -> Result<Option<Throughput>> {
        if self.row.test == Test::Lat {
            let part = if self.row.is_ping_pong() { LatencyRole::Lead } else { LatencyRole::Alone };
            self.workers.time_latency(
                part,
                length.map_or(latency::WARM_UP, Until::from),
                self.payload,
                &mut self.samples,
                &|| Ok(()),
            )?;
            let mean = self.samples.distribution(self.workers.context.clock.seconds(1)).filter(|_| length.is_none());
            self.pace.seconds_per_message = mean.map_or(self.pace.seconds_per_message, |seconds| seconds.mean);
            return Ok(None);
        }
        let Some(length) = length else {
            self.pace = self.workers.warm_up()?;
            return Ok(None);
        };
        let is_one_round = self.row.verify != Verify::Every;
        let window = self.send_window();
        let (throughput, outcome) = self.workers.stream_until_error(window.goal(&self.row, length), &window);
        if is_one_round {
            self.throughputs.0 = throughput;
        }
        outcome?;
        if self.row.bidir && is_one_round {
            self.channel.send(Message::Closed)?;
            take!(self.fill_until_message()?, Message::Closed);
        }
        Ok(Some(throughput))
    }

    fn send_window(&self) -> SendWindow {
        SendWindow::fit(&self.row, self.pace)
    }

    /// Traffic that is not measured, so that the peer's window never has the link to itself.
    fn fill_until_message(&mut self) -> Result<Message> {
        if !self.channel.stop().has_pending() {
            let length = if let Length::Count(_) = self.row.length {
                Length::Time(Duration::from_millis(50))
            } else {
                self.row.length
            };
            self.workers.stream(Goal::UntilMessage, &SendWindow::fit(&RowPlan { length, ..self.row }, self.pace))?;
        }
        self.channel.receive()
    }

    fn report(&self, granted: &Granted) -> Row {
        let Self { row, payload, check, .. } = self;
        let window = self.send_window();
        let batching = self.guarantees.work_requests.then_some(window.batching);
        let settings = RowSettings {
            qps: Some(row.qps),
            threads: Some(row.threads),
            depth: Some(row.depth()),
            batch: batching.map(|batching| batching.batch),
            signal_every: batching.map(|batching| batching.signal_every),
            inline: granted.inline,
            reads_in_flight: granted.reads_in_flight,
            span: Some(u64::from(row.qps) * payload.layout.slots * payload.layout.stride),
            bidir: row.bidir,
            relaxed_ordering: granted.relaxed_ordering,
            ack_timeout_us: granted.ack_timeout.map(|time| time.as_nanos() as f64 / 1e3),
            retry_count: granted.retry_count,
            traffic_class: granted.traffic_class,
            service_level: granted.service_level,
            pkey: granted.pkey,
            flow_labels: granted.flow_labels.clone(),
            min_dip_seconds: row.min_dip.map(|time| time.as_secs_f64()),
            verify: Some(row.verify),
        };
        let figures = match self.row.test {
            Test::Bw => Figures::Bw(self.bandwidth(&window)),
            _ => Figures::Lat(self.latency()),
        };
        let mut row = Row::new(Some(self.row.op), self.row.size, figures, settings);
        row.verified = (self.row.verify != Verify::Off).then_some(check.mismatch.is_none());
        row.checked_bytes = check.bytes;
        row
    }

    /// What the server moved under `--bidir`.
    fn reverse(&self) -> Option<Throughput> {
        self.throughputs.1.filter(|window| self.row.bidir && window.seconds > 0.0)
    }

    fn bandwidth(&self, window: &SendWindow) -> Bandwidth {
        let forward = self.throughputs.0;
        let reverse = self.reverse();
        let size = self.row.size;
        let longest = |seconds: fn(&Throughput) -> f64| {
            let of_both = seconds(&forward).max(reverse.as_ref().map_or(0.0, seconds));
            (self.row.verify != Verify::Every).then_some(of_both)
        };
        Bandwidth {
            messages: forward.messages,
            seconds: forward.seconds,
            gbps: forward.gbps(size),
            reverse_gbps: reverse.map(|window| window.gbps(size)),
            mpps: forward.mpps(),
            worst_interval_gbps: forward.intervals.map(|intervals| intervals.worst_gbps),
            reverse_worst_interval_gbps: reverse.and_then(|window| Some(window.intervals?.worst_gbps)),
            best_interval_gbps: forward.intervals.map(|intervals| intervals.best_gbps),
            interval_seconds: forward.intervals.map(|intervals| intervals.seconds),
            in_flight: (self.row.verify != Verify::Every)
                .then(|| u64::from(window.total(&self.row)).min(forward.messages) as u32),
            off_cpu_seconds: longest(|window| window.off_cpu_seconds),
            starved_seconds: longest(|window| window.starved_seconds),
            round_trip_seconds: self.pace.long_round_trip(),
            ..Bandwidth::default()
        }
    }

    fn latency(&self) -> Latency {
        let method = match (self.row.op.needs().latency, self.row.notify) {
            (Timing::RoundTrip, _) => Method::RoundTrip,
            (_, Some(Notify::Poll)) => Method::Poll,
            (_, Some(Notify::Immediate)) if self.guarantees.work_requests => Method::Immediate,
            _ => Method::Receive,
        };
        let latency_us = self.workers.latency(&self.samples).expect("a round takes at least one sample");
        Latency { samples: self.samples.count(), method, latency_us }
    }
}
