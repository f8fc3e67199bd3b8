//! One row, which both ends go through in step: connect, warm up, poison, measure, check.

pub(super) mod probe;
pub mod recorder;
mod report;

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::probe::Prober;
use self::recorder::Recorder;
use super::client::Observer;
use super::endpoint::Endpoint;
use super::monitor::{self, PortMonitor};
use crate::failure::{catch_panic, fail};
use crate::machine::counters::Snapshot;
use crate::measure::bandwidth::Goal;
use crate::measure::clock::Clock;
use crate::measure::latency::{self, LatencyRole, Until};
use crate::measure::payload::{Payload, PayloadCheck};
use crate::measure::row::{History, Loss, Row};
use crate::measure::samples::Samples;
use crate::measure::send_window::{Pace, SendWindow};
use crate::measure::series::cell_width;
use crate::measure::stop::LoopContext;
use crate::measure::verify::{self, Counts};
use crate::measure::workers::{Throughput, Workers};
use crate::plan::{Length, Role, RowPlan, Test, Verify};
use crate::protocol::channel::Channel;
use crate::protocol::message::{Arrived, Drained, Message, take};
use crate::spawn::no_thread;
use crate::transport::{Connected, Granted, Guarantees, Peer, Queues, Transport};
use crate::verbs::Negotiated;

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
    /// The server only holds its end.
    prober: Option<Prober<'a, Q>>,
    payload: &'a Payload,
    channel: &'a Channel,
    role: Role,
    row: RowPlan,
    guarantees: Guarantees,
    endpoint: &'a Endpoint,
    observer: &'a mut dyn Observer,
    is_past_barrier: bool,
    /// For a row with a series, as they were before the barrier.
    counters: Snapshot,
    history: History,
    window: Option<Range<Instant>>,
    /// The peer's requests need this end's CPU.
    serves: bool,
    counts: Counts,
    /// Of this end's messages and of its peer's in the timed part, where any may be lost.
    losses: [Option<Loss>; 2],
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
    observer: &mut dyn Observer,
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
        sleeps: endpoint.options.events,
    };
    let cpus = &endpoint.claim.cpus[..];
    let connect_probe = |probe: RowPlan| {
        guarantees.check(&probe)?;
        let payload = Payload::new(&endpoint.allocator, &probe, role)?;
        let Connected { queues, granted } = transport.connect(&probe, &payload.buffer, channel)?;
        anyhow::Ok(Prober::new(Workers::new(queues, probe, &cpus[cpus.len() - 1..], context), payload, granted))
    };
    let mut run = RowRun {
        prober: row.probe_row().map(connect_probe).transpose()?,
        workers: Workers::new(queues, *row, cpus, context),
        payload,
        channel,
        role,
        row: *row,
        serves: row.receives(role) || (!guarantees.one_sided && row.initiates(role.other())),
        guarantees,
        endpoint,
        observer,
        is_past_barrier: false,
        counters: Snapshot::default(),
        history: History::default(),
        window: None,
        counts: Counts::none(row),
        losses: [None; 2],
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
        // The server's queue pair is ready once it has spoken again.
        if let Some(prober) = &mut self.prober {
            take!(self.channel.exchange(Message::Ready)?, Message::Ready);
            if self.role == Role::Client {
                prober.measure_idle()?;
            }
        }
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
            if let Some(prober) = self.prober.as_ref().filter(|_| self.row.verify != Verify::Off) {
                self.check.mismatch = self.check.mismatch.take().or(prober.check()?.mismatch);
            }
            if self.role == Role::Client && self.row.bidir && self.reverse().is_none() {
                fail!(Protocol, "the server timed nothing");
            }
            if let Some(Loss { sent, .. }) = self.losses[0].filter(|loss| loss.lost == loss.sent) {
                fail!(NoPath, "none of {sent} messages arrived, although some of the warm-up's did");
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
        // What was sent says nothing until the peer has said how much of it arrived.
        let is_known = self.row.test != Test::Bw || !self.row.counts_loss() || self.losses[0].is_some();
        (self.role == Role::Client && self.window.is_some() && has_figures && is_known).then(|| {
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
            let before = self.counts.clone();
            if self.row.verify != Verify::Off {
                self.payload.poison(before.landed(&self.row))?;
            }
            self.exercise(Some(length), leaders)?;
            if self.row.verify != Verify::Off {
                let checked = verify::check(
                    &mut self.workers,
                    self.payload,
                    &self.guarantees,
                    [&before, &self.counts],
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
                let [own, peers] = self.losses.map(|loss| loss.map_or(whole, |loss| whole.delivered(loss, None)));
                self.throughputs = (own, self.row.bidir.then_some(peers));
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
        if length.is_none() || std::mem::replace(&mut self.is_past_barrier, true) {
            return Ok(());
        }
        if self.row.interval.is_some() {
            self.counters = monitor::snapshot(self.endpoint);
        }
        self.observer.barrier()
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
            Length::Count(count) if self.row.test == Test::Transfer => (rounds < count).then_some(Length::Count(1)),
            Length::Time(time) if self.row.test == Test::Transfer => {
                (rounds == 0 || elapsed < time).then_some(Length::Count(1))
            }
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
        let before = self.counts.clone();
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
                (true, _) if self.row.counts_loss() => {
                    self.workers.time_lossy_latency(None, &mut self.samples, &ready)?
                }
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
        if self.row.counts_loss() { self.count_losses(&before, length.is_some()) } else { Ok(()) }
    }

    /// The two ends tell each other what has arrived since `before`.
    fn count_losses(&mut self, before: &Counts, is_timed: bool) -> Result<()> {
        let since = |count: fn(&Counts) -> &[u64]| {
            count(&self.counts)
                .iter()
                .zip(count(before))
                .map(|(to, from)| to.saturating_sub(*from))
                .fold(0, u64::saturating_add)
        };
        let [sent, peer_sent] = [since(|counts| &counts.own), since(|counts| &counts.peers)];
        let received = since(|counts| counts.received.as_deref().unwrap_or_default());
        let seconds = self.workers.take_arrival_seconds().filter(|_| !self.row.bidir);
        let answer = self.channel.exchange(Message::Arrived(Arrived { messages: received, seconds }))?;
        let at_peer = take!(answer, Message::Arrived(arrived) => arrived);
        let losses = match self.row.is_ping_pong() {
            true => [Some(Loss::between(sent, received)).filter(|_| self.role == Role::Client), None],
            false => [Loss::between(sent, at_peer.messages), Loss::between(peer_sent, received)].map(Some),
        };
        let losses = losses.map(|loss| loss.filter(|loss| loss.sent > 0));
        let is_last_word = is_timed && self.row.verify != Verify::Every;
        if let Some(Loss { sent, .. }) =
            losses.iter().flatten().find(|loss| loss.lost == loss.sent && (is_last_word || !is_timed))
        {
            fail!(
                NoPath,
                "none of {sent} messages arrived, and {} tells no sender why; try --qp-type rc, whose error names the cause",
                self.guarantees.name
            );
        }
        if !is_timed {
            return Ok(());
        }
        for (total, loss) in self.losses.iter_mut().zip(losses) {
            *total = loss.map(|loss| loss.plus(total.unwrap_or_default())).or(*total);
        }
        if is_last_word && self.row.test == Test::Bw {
            let (own, peers) = &mut self.throughputs;
            *own = losses[0].map_or(*own, |loss| own.delivered(loss, at_peer.seconds));
            *peers = peers.zip(losses[1]).map(|(window, loss)| window.delivered(loss, None));
        }
        Ok(())
    }

    /// Hears how much the peer has posted, takes the last of that in, and gives what the peer timed.
    fn hear_drained(&mut self) -> Result<Option<Throughput>> {
        let peer = take!(self.channel.receive_whenever()?, Message::Drained(peer) => peer);
        self.counts = verify::settle(&mut self.workers, self.role, peer.posted)?;
        Ok(peer.window.map(Into::into))
    }

    fn lead(&mut self, length: Option<Length>) -> Result<Option<Throughput>> {
        if self.row.test == Test::Transfer {
            let until = length.map_or(latency::WARM_UP, Until::from);
            return self.workers.time_transfers(until, self.guarantees.ordered, &mut self.samples).map(|()| None);
        }
        if self.row.test == Test::Lat {
            let part = if self.row.is_ping_pong() { LatencyRole::Lead } else { LatencyRole::Alone };
            let until = length.map_or(latency::WARM_UP, Until::from);
            match self.row.counts_loss() {
                true => self.workers.time_lossy_latency(Some(until), &mut self.samples, &|| Ok(())),
                false => self.workers.time_latency(part, until, self.payload, &mut self.samples, &|| Ok(())),
            }?;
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
        let (throughput, outcome) = self.load(length, &window);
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

    /// The timed part of a bandwidth row, with its probe and its recorder if it has them.
    fn load(&mut self, length: Length, window: &SendWindow) -> (Throughput, Result<()>) {
        let Self { workers, prober, row, role, .. } = self;
        let tapped = row.interval.map(|interval| (interval, workers.tap(cell_width(row, interval))));
        let mut stream = || workers.stream_until_error(window.goal(row, length), window);
        let mut load = || match (prober.as_mut(), length) {
            (Some(prober), Length::Time(time)) if *role == Role::Client => prober.beside(time, &mut stream),
            _ => stream(),
        };
        let Some((interval, cells)) = tapped else { return load() };
        let recorder = Recorder::new(self.endpoint, row, interval, self.pace, std::mem::take(&mut self.counters));
        let loaded = std::thread::scope(|scope| {
            let loading = std::thread::Builder::new().spawn_scoped(scope, || catch_panic(|| Ok(load())));
            let loading = loading.map_err(no_thread)?;
            self.history = recorder.run(cells, &mut |live| self.observer.live(live));
            loading.join().expect("a panic has become an error")
        });
        loaded.unwrap_or_else(|error| (Throughput::default(), Err(error)))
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
}
