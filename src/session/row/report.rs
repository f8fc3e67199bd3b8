//! What a row has measured, as it is saved.

use super::{Prober, RowRun};
use crate::measure::row::{Bandwidth, Figures, Latency, Method, Row, RowSettings, Transfer};
use crate::measure::send_window::SendWindow;
use crate::measure::workers::Throughput;
use crate::plan::units::gbps;
use crate::plan::{Notify, Test, Timing, Verify};
use crate::time::Timestamp;
use crate::transport::{Granted, Queues};

impl<Q: Queues> RowRun<'_, Q> {
    pub(super) fn report(&self, granted: &Granted) -> Row {
        let Self { row, payload, check, .. } = self;
        let window = self.send_window();
        let batching = self.guarantees.work_requests.then_some(window.batching);
        let settings = RowSettings {
            qp_type: self.guarantees.work_requests.then_some(row.qp_type),
            post: granted.post,
            events: self.guarantees.work_requests.then_some(self.workers.context.sleeps),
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
            rate_gbps: row.rate.map(|rate| gbps(rate * row.size as f64, 1.0)),
            swept: Vec::new(),
            min_dip_seconds: row.min_dip.map(|time| time.as_secs_f64()),
            verify: Some(row.verify),
        };
        let figures = match self.row.test {
            Test::Bw => Figures::Bw(self.bandwidth(&window)),
            Test::Transfer => Figures::Transfer(self.transfer()),
            _ => Figures::Lat(self.latency()),
        };
        let mut row = Row::new(Some(self.row.op), self.row.size, figures, settings);
        row.verified = (self.row.verify != Verify::Off).then_some(check.mismatch.is_none());
        row.started = self.window.as_ref().map(|window| Timestamp::of_instant(window.start));
        row.checked_bytes = check.bytes;
        [row.loss, row.reverse_loss] = self.losses;
        row
    }

    /// What the server moved under `--bidir`.
    pub(super) fn reverse(&self) -> Option<Throughput> {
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
            // A thread that sleeps for completions is off its CPU by choice.
            off_cpu_seconds: longest(|window| window.off_cpu_seconds).filter(|_| !self.workers.context.sleeps),
            cpu_percent: (self.row.verify != Verify::Every).then_some(100.0 * forward.cpus_busy),
            starved_seconds: longest(|window| window.starved_seconds),
            probe: self.prober.as_ref().and_then(Prober::figures).map(Box::new),
            round_trip_seconds: self.pace.long_round_trip(),
            history: self.history.clone(),
            ..Bandwidth::default()
        }
    }

    fn transfer(&self) -> Transfer {
        let blocks = self.row.blocks.unwrap_or(0);
        let transfer_us = self.workers.latency(&self.samples).expect("a round takes at least one sample");
        let gbps = gbps(f64::from(blocks) * self.row.size as f64, transfer_us.mean / 1e6);
        Transfer { blocks, samples: self.samples.count(), gbps, transfer_us }
    }

    fn latency(&self) -> Latency {
        let method = match (self.row.op.needs().latency, self.row.notify) {
            (Timing::RoundTrip, _) => Method::RoundTrip,
            (_, Some(Notify::Poll)) => Method::Poll,
            (_, Some(Notify::Immediate)) if self.guarantees.work_requests && self.row.op.needs().takes_notify => {
                Method::Immediate
            }
            _ => Method::Receive,
        };
        let latency_us = self.workers.latency(&self.samples).expect("a round takes at least one sample");
        Latency { samples: self.samples.count(), method, latency_us }
    }
}
