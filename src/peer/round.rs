//! One row, which both ends go through in step: connect, warm up, poison, measure, check.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::channel::Channel;
use super::link;
use super::message::{Drained, Message, take};
use super::site::Site;
use crate::failure::{fail, failure};
use crate::measure::clock::Clock;
use crate::measure::crew::{Crew, Window};
use crate::measure::flight::Flight;
use crate::measure::payload::{Payload, Verdict};
use crate::measure::queues::{Guard, Queues};
use crate::measure::row::{Bandwidth, Figures, Latency, Method, Row, Settings};
use crate::measure::samples::Samples;
use crate::measure::stream::Goal;
use crate::measure::volley::{self, Part, Until};
use crate::plan::{Length, Notify, Op, Role, RowPlan, Test, Verify};
use crate::verbs::Chosen;

pub struct Outcome {
    /// Only the client makes it.
    pub row: Option<Row>,
    pub mismatch: Option<String>,
    pub chosen: Chosen,
}

struct Round<'a, Q> {
    crew: Crew<'a, Q>,
    payload: &'a Payload,
    channel: &'a Channel,
    role: Role,
    row: RowPlan,
    /// The peer's requests need this end's CPU.
    serves: bool,
    /// The messages that each queue has brought to this end's target.
    landed: Vec<u64>,
    seconds_per_message: f64,
    samples: Samples,
    /// The client's and the server's last window.
    windows: (Window, Option<Window>),
}

pub fn run(site: &Site, channel: &Channel, row: &RowPlan) -> Result<Outcome> {
    let payload = Payload::new(&site.arena, row, site.role)?;
    let mut settings = Settings {
        qps: Some(row.qps),
        threads: Some(row.threads),
        depth: Some(row.depth()),
        span: Some(u64::from(row.qps) * payload.layout.slots * payload.layout.stride),
        bidir: row.bidir,
        verify: Some(row.verify),
        ..Settings::default()
    };
    let Some(rdma) = &site.rdma else {
        let lanes = link::over_tcp(site, channel, row, &payload)?;
        return Round::new(lanes, site, channel, row, &payload).run(settings, Chosen::default());
    };
    if row.op == Op::Read && rdma.path.reads_in_flight(Role::Client) == 0 {
        fail!(Unsupported, "one of these NICs cannot do RDMA reads; use --op write or send");
    }
    let linked = link::over_verbs(site, rdma, channel, row, &payload)?;
    settings.inline = Some(linked.inline);
    settings.relaxed_ordering = Some(link::relaxed_ordering(site, row));
    settings.reads_in_flight = (row.op == Op::Read).then_some(rdma.wiring.reads_initiated.into());
    Round::new(linked.lanes, site, channel, row, &payload).run(settings, linked.chosen)
}

impl<'a, Q: Queues> Round<'a, Q> {
    fn new(lanes: Vec<Q>, site: &'a Site, channel: &'a Channel, row: &RowPlan, payload: &'a Payload) -> Self {
        let guard = Guard {
            clock: Clock::get(),
            watch: channel.watch(),
            timeout: channel.timeout,
            shares_cpu: site.shares_cpu,
        };
        Self {
            crew: Crew::new(lanes, *row, &site.claim.cpus, guard),
            payload,
            channel,
            role: site.role,
            row: *row,
            serves: row.receives(site.role) || (site.rdma.is_none() && row.initiates(site.role.other())),
            landed: vec![0; row.qps as usize],
            seconds_per_message: 0.0,
            samples: Samples::default(),
            windows: Default::default(),
        }
    }

    fn run(mut self, settings: Settings, chosen: Chosen) -> Result<Outcome> {
        self.exercise(None, &[Role::Client])?;
        // Warmed up together, each direction would learn a pace that depends on the other's luck.
        if self.row.bidir {
            self.exercise(None, &[Role::Server])?;
        }
        let leaders = if self.row.bidir { &[Role::Client, Role::Server][..] } else { &[Role::Client] };
        self.samples.clear();
        let (began, mut messages, mut verdict) = (Instant::now(), 0, Verdict::default());
        let mut rounds = 0;
        while let Some(length) = self.agree_on_round(rounds, messages, began.elapsed(), &verdict)? {
            let before = self.landed.clone();
            if self.row.verify != Verify::Off {
                self.payload.poison(&before)?;
            }
            self.exercise(Some(length), leaders)?;
            if self.row.verify != Verify::Off {
                let checked = self.check(&before)?;
                verdict = Verdict { bytes: verdict.bytes.saturating_add(checked.bytes), mismatch: checked.mismatch };
            }
            messages += if let Length::Count(count) = length { count } else { 0 };
            rounds += 1;
        }
        if self.row.verify == Verify::Every {
            let whole = Window { messages, seconds: began.elapsed().as_secs_f64(), intervals: None };
            self.windows = (whole, self.row.bidir.then_some(whole));
        }
        let row = (self.role == Role::Client).then(|| self.report(settings, &verdict)).transpose()?;
        Ok(Outcome { row, mismatch: verdict.mismatch, chosen })
    }

    /// One round of the row's length, or with `--verify every` as many as it takes of one message for each slot.
    fn agree_on_round(
        &self,
        rounds: u64,
        messages: u64,
        elapsed: Duration,
        verdict: &Verdict,
    ) -> Result<Option<Length>> {
        if self.role == Role::Server {
            let length = take!(self.channel.receive()?, Message::Round(length) => length);
            return length.map(|length| RowPlan { length, ..self.row }.check().map(|()| length)).transpose();
        }
        let slots = u64::from(self.row.qps) * self.payload.layout.slots;
        let length = match self.row.length {
            whole if self.row.verify != Verify::Every => (rounds == 0).then_some(whole),
            _ if verdict.mismatch.is_some() => None,
            Length::Count(count) => (messages < count).then(|| Length::Count(slots.min(count - messages))),
            Length::Time(time) => (rounds == 0 || elapsed < time).then(|| {
                let fit = time.saturating_sub(elapsed).as_secs_f64() / self.seconds_per_message;
                Length::Count((fit as u64).clamp(1, slots))
            }),
        };
        self.channel.send(Message::Round(length))?;
        Ok(length)
    }

    /// A round of `length`, or the warm-up. When it returns, nothing is in flight in either direction.
    fn exercise(&mut self, length: Option<Length>, leaders: &[Role]) -> Result<()> {
        let (channel, both) = (self.channel, leaders.len() == 2);
        let ready = || channel.send(Message::Ready);
        let peer = if leaders.contains(&self.role) {
            if both {
                ready()?;
            }
            take!(channel.receive()?, Message::Ready);
            let window = self.lead(length)?;
            channel.send(Message::Drained(Drained { posted: self.crew.posted(), window }))?;
            if both && self.serves {
                self.crew.absorb(None, &|| Ok(()))?;
            }
            let peer = self.hear_drained()?;
            self.windows = (window.unwrap_or_default(), peer.window);
            peer
        } else {
            match (self.row.is_ping_pong(), self.serves) {
                (true, _) => {
                    self.crew.volley(Part::Follow, Until::default(), self.payload, &mut self.samples, &ready)?
                }
                (_, true) => drop(self.crew.absorb(None, &ready)?),
                _ => ready()?,
            }
            let peer = self.hear_drained()?;
            channel.send(Message::Drained(Drained { posted: self.crew.posted(), window: None }))?;
            peer
        };
        self.landed = if self.row.op == Op::Read { self.crew.posted() } else { peer.posted };
        Ok(())
    }

    /// Hears how much the peer has posted, and takes the last of that in.
    fn hear_drained(&mut self) -> Result<Drained> {
        let peer = take!(self.channel.receive_whenever()?, Message::Drained(peer) => peer);
        if peer.posted.len() != self.landed.len() || peer.posted.iter().any(|posted| *posted > 1 << 62) {
            fail!(Protocol, "the peer's count of its messages makes no sense");
        }
        if self.row.receives(self.role) && self.row.test == Test::Bw {
            self.crew.absorb(Some(&peer.posted), &|| Ok(()))?;
        }
        Ok(peer)
    }

    fn lead(&mut self, length: Option<Length>) -> Result<Option<Window>> {
        if self.row.test == Test::Lat {
            let part = if self.row.is_ping_pong() { Part::Lead } else { Part::Alone };
            self.crew.volley(
                part,
                length.map_or(volley::WARM_UP, Until::from),
                self.payload,
                &mut self.samples,
                &|| Ok(()),
            )?;
            let mean = self.samples.distribution(self.crew.guard.clock.seconds(1)).filter(|_| length.is_none());
            self.seconds_per_message = mean.map_or(self.seconds_per_message, |seconds| seconds.mean);
            return Ok(None);
        }
        let Some(length) = length else {
            self.seconds_per_message = self.crew.warm_up()?;
            return Ok(None);
        };
        let (overlaps, flight) = (self.row.bidir && self.row.verify != Verify::Every, self.flight());
        let goal = match length {
            Length::Time(time) if overlaps && flight.is_fine_grained(&self.row, time) => Goal::Cutoff(time),
            _ => length.into(),
        };
        let window = self.crew.stream(goal, &flight)?;
        if overlaps {
            self.channel.send(Message::Closed)?;
            take!(self.fill_until_mail()?, Message::Closed);
        }
        Ok(Some(window))
    }

    fn flight(&self) -> Flight {
        Flight::fit(&self.row, self.seconds_per_message)
    }

    /// Traffic that is not measured, so that the peer's window never has the link to itself.
    fn fill_until_mail(&mut self) -> Result<Message> {
        if !self.channel.watch().has_mail() {
            let length = if let Length::Count(_) = self.row.length {
                Length::Time(Duration::from_millis(50))
            } else {
                self.row.length
            };
            self.crew.stream(Goal::Mail, &Flight::fit(&RowPlan { length, ..self.row }, self.seconds_per_message))?;
        }
        self.channel.receive()
    }

    /// Both ends' verdicts as one.
    fn check(&mut self, before: &[u64]) -> Result<Verdict> {
        self.crew.flush()?;
        take!(self.channel.exchange(Message::Flushed)?, Message::Flushed);
        let own = self.payload.check(before.iter().zip(&self.landed).map(|(from, to)| *from..*to))?;
        let peer = take!(self.channel.exchange(Message::Checked(own.clone()))?, Message::Checked(peer) => peer);
        Ok(own.with_peers(peer, self.role))
    }

    fn report(&self, mut settings: Settings, verdict: &Verdict) -> Result<Row> {
        let over_verbs = settings.inline.is_some();
        let flight = self.flight();
        if over_verbs {
            (settings.batch, settings.signal_every) = (Some(flight.cadence.batch), Some(flight.cadence.signal_every));
        }
        let figures = match self.row.test {
            Test::Bw => Figures::Bw(self.bandwidth(&flight)?),
            _ => Figures::Lat(self.latency(over_verbs)),
        };
        let mut row = Row::new(Some(self.row.op), self.row.size, figures, settings);
        row.verified = (self.row.verify != Verify::Off).then_some(verdict.mismatch.is_none());
        row.checked_bytes = verdict.bytes;
        Ok(row)
    }

    fn bandwidth(&self, flight: &Flight) -> Result<Bandwidth> {
        let ((forward, reverse), size) = (self.windows, self.row.size);
        let reverse =
            reverse.filter(|window| window.seconds > 0.0).ok_or_else(|| failure!(Protocol, "the server timed nothing"));
        let reverse = self.row.bidir.then_some(reverse).transpose()?;
        Ok(Bandwidth {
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
                .then(|| u64::from(flight.total(&self.row)).min(forward.messages) as u32),
            ..Bandwidth::default()
        })
    }

    fn latency(&self, over_verbs: bool) -> Latency {
        let method = match (self.row.op, self.row.notify) {
            (Op::Read, _) => Method::RoundTrip,
            (_, Some(Notify::Poll)) => Method::Poll,
            (_, Some(Notify::Immediate)) if over_verbs => Method::Immediate,
            _ => Method::Receive,
        };
        let latency_us = self.crew.latency(&self.samples).expect("a round takes at least one sample");
        Latency { samples: self.samples.count(), method, latency_us }
    }
}
