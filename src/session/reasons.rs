//! What must be said beside a row: where it is not all that was asked for, and why it is well under its ceiling.

use crate::machine::counters::Class;
use crate::machine::pairing::Distance;
use crate::measure::result::{End, RunResult};
use crate::measure::row::{Figures, Row};
use crate::plan::units::{show_number, show_size};
use crate::plan::{Length, RowPlan, Verify};
use crate::protocol::message::Diagnostics;

/// Smaller messages are bound by the message rate, not by the path.
const LARGE_BYTES: u64 = 64 << 10;
/// A healthy path reaches about nine tenths of a PCIe ceiling, which counts no packet headers.
const SLOW_SHARE: f64 = 0.8;

/// The two ends start within some tenths of a millisecond of each other.
const LEAST_OVERLAP_SECONDS: f64 = 0.02;

pub fn caveats(plan: &RowPlan, row: &Row) -> Vec<String> {
    let Figures::Bw(bandwidth) = &row.figures else { return Vec::new() };
    let name = format!("{} {}", plan.op, show_size(plan.size));
    let room = plan.tuning.depth.filter(|_| matches!(plan.length, Length::Time(_))).map(|depth| depth * plan.qps);
    let lowered =
        bandwidth.in_flight.zip(room).filter(|(in_flight, room)| in_flight < room).map(|(in_flight, room)| {
            format!("{name} had time for {in_flight} requests in flight, not the {room} of --depth; raise --duration")
        });
    let brief = (plan.bidir && bandwidth.seconds < LEAST_OVERLAP_SECONDS).then(|| {
        format!("{name} was too short for its two directions to overlap for sure; raise --iters or --duration")
    });
    lowered.into_iter().chain(brief).collect()
}

pub fn is_slow(row: &Row) -> bool {
    let Figures::Bw(bandwidth) = &row.figures else { return false };
    let slower = bandwidth.reverse_gbps.map_or(1.0, |reverse| (reverse / bandwidth.gbps).min(1.0));
    let under = bandwidth.ceiling_share.is_some_and(|share| share * slower < SLOW_SHARE);
    under && row.size >= LARGE_BYTES && row.settings.verify != Some(Verify::Every)
}

/// What was seen to go wrong comes first, then what is set up badly, then the flags that cost speed.
pub fn explain(row: &Row, result: &RunResult, [client, server]: &[Diagnostics; 2]) -> Vec<String> {
    let ends = [("client", &result.local, client), ("server", &result.remote, server)];
    let on = |name: &str, reasons: Vec<String>| {
        reasons.iter().map(|reason| format!("on the {name}: {reason}")).collect::<Vec<_>>()
    };
    let mut reasons: Vec<String> =
        ends.iter().flat_map(|(name, _, diagnostics)| on(name, observed(diagnostics))).collect();
    reasons.extend(ends.iter().flat_map(|(name, end, diagnostics)| on(name, arranged(end, diagnostics))));
    reasons.extend(chosen(row, result));
    if reasons.is_empty() {
        let on_device = ends.iter().any(|(_, end, _)| end.accelerator.is_some());
        let next = match on_device {
            true => "repeat with --mem host --peer-mem host: if that is fast, the GPU's PCIe path is to blame",
            false => "run `loopback` on each end: if both are fast, the cable or the switch is to blame",
        };
        reasons.push(format!("nothing that either machine shows explains it; {next}"));
    }
    reasons
}

fn observed(diagnostics: &Diagnostics) -> Vec<String> {
    let meanings = [
        (Class::Link, "the link has errors; clean, reseat or swap its cable"),
        (Class::Pcie, "the NIC's PCIe link has errors; reseat the card"),
        (Class::Error, "the NIC counted errors or drops"),
        (Class::Retransmit, "packets were lost or sent again; check the cables on the path, and PFC"),
        (Class::Receiver, "a receiver ran out of receives; raise --depth, or free its CPU"),
        (Class::Congestion, "the fabric is congested; check other traffic, ECN and --tclass"),
    ];
    let of_class = |(class, meaning): (Class, &str)| {
        let rises = diagnostics.counters.iter().flat_map(|counters| &counters.rose).filter(|rise| rise.class == class);
        let evidence: Vec<String> = rises.map(|rise| format!("{} +{}", rise.name, rise.by)).collect();
        (!evidence.is_empty()).then(|| format!("{meaning} ({})", evidence.join(", ")))
    };
    let events =
        (!diagnostics.events.is_empty()).then(|| format!("the NIC reported: {}", diagnostics.events.join(", ")));
    events.into_iter().chain(meanings.into_iter().filter_map(of_class)).collect()
}

fn arranged(end: &End, diagnostics: &Diagnostics) -> Vec<String> {
    let apart = end.distance.filter(|distance| matches!(distance, Distance::Root | Distance::Numa | Distance::Far));
    let apart = apart.map(|distance| {
        format!(
            "the GPU and the NIC are {}, so their traffic crosses the CPU; `devices` shows the pairs",
            distance.words()
        )
    });
    diagnostics.faults.iter().cloned().chain(apart).collect()
}

fn chosen(row: &Row, result: &RunResult) -> Vec<String> {
    let Figures::Bw(bandwidth) = &row.figures else { return Vec::new() };
    let uneven =
        bandwidth.worst_interval_gbps.zip(bandwidth.best_interval_gbps).filter(|(worst, best)| *worst < best / 2.0);
    let uneven = uneven.map(|(worst, best)| {
        format!(
            "the rate swung from {} to {} Gb/s: the link flaps, or other work takes the CPU",
            show_number(worst),
            show_number(best)
        )
    });
    let settings = &row.settings;
    let in_flight = bandwidth.in_flight.map_or(u64::MAX, u64::from);
    let one_port = (&result.local.host, &result.local.nic, result.local.port)
        == (&result.remote.host, &result.remote.nic, result.remote.port);
    let by_flags = [
        (settings.bidir && one_port, "both directions share one NIC's PCIe link"),
        (in_flight.saturating_mul(row.size) < 1 << 20, "under 1 MiB was in flight; raise --depth"),
        (bandwidth.seconds < 0.005, "the row lasted under 5 ms; raise --iters or --duration"),
        (settings.qps == Some(1) && !one_port, "one queue pair takes one path through the fabric; try --qps 4"),
        (settings.relaxed_ordering == Some(false), "relaxed ordering is off, which costs much on some CPUs"),
    ];
    uneven
        .into_iter()
        .chain(by_flags.into_iter().filter(|(holds, _)| *holds).map(|(_, reason)| reason.into()))
        .collect()
}
