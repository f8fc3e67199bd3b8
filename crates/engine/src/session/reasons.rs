//! What must be said beside a row: where it is not all that was asked for, and why it is well under its ceiling.

use machine::counters::{Class, Meaning, Rise};
use machine::pairing::Distance;
use plan::units::{show_number, show_size};
use plan::{FlowSpec, Length, QpType, Verify};

use crate::endpoint::Diagnostics;
use crate::measure::result::{End, RunResult};
use crate::measure::row::{Figures, Row};

/// Smaller messages are bound by the message rate, not by the path.
const LARGE_BYTES: u64 = 64 << 10;
/// A healthy path reaches about nine tenths of a PCIe ceiling, which counts no packet headers.
pub(super) const SLOW_SHARE: f64 = 0.8;

/// The two ends start within some tenths of a millisecond of each other.
const LEAST_OVERLAP_SECONDS: f64 = 0.02;

pub fn caveats(plan: &FlowSpec, row: &Row) -> Vec<String> {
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
    let short = row.settings.rate_gbps.filter(|limit| bandwidth.gbps < 0.99 * limit && !row.cut_short).map(|limit| {
        format!("{name} reached {} Gb/s of the {} of --rate", show_number(bandwidth.gbps), show_number(limit))
    });
    lowered.into_iter().chain(brief).chain(short).collect()
}

pub fn is_slow(row: &Row) -> bool {
    let Figures::Bw(bandwidth) = &row.figures else { return false };
    let slower = bandwidth.reverse_gbps.map_or(1.0, |reverse| (reverse / bandwidth.gbps).min(1.0));
    let under = bandwidth.ceiling_share.is_some_and(|share| share * slower < SLOW_SHARE);
    let is_limited = row.settings.rate_gbps.is_some_and(|limit| bandwidth.gbps * slower >= SLOW_SHARE * limit);
    under && !is_limited && row.size >= LARGE_BYTES && row.settings.verify != Some(Verify::Every)
}

/// What was seen to go wrong comes first, then what is set up badly, then what follows from either, and then the flags
/// that cost speed.
pub fn explain(row: &Row, result: &RunResult, [client, server]: &[Diagnostics; 2]) -> Vec<String> {
    let mut reasons = by_end(observed(row, client), observed(row, server));
    reasons.extend(by_end(arranged(&result.local, client), arranged(&result.remote, server)));
    reasons.extend(by_end(held_back(client), held_back(server)));
    reasons.extend(chosen(row, result));
    if reasons.is_empty() {
        let on_device = result.local.accelerator.is_some() || result.remote.accelerator.is_some();
        let next = match on_device {
            true => "repeat with --mem host --peer-mem host: if that is fast, the GPU's PCIe path is to blame",
            false => "run `loopback` on each end: if both are fast, the cable or the switch is to blame",
        };
        reasons.push(format!("nothing that either machine shows explains it; {next}"));
    }
    reasons
}

/// What both ends have in common is said once.
fn by_end(client: Vec<String>, server: Vec<String>) -> Vec<String> {
    let place = |reason: &String| if server.contains(reason) { "at both ends" } else { "on the client" };
    let of_server = server.iter().filter(|reason| !client.contains(reason));
    let of_client = client.iter().map(|reason| format!("{}: {reason}", place(reason)));
    of_client.chain(of_server.map(|reason| format!("on the server: {reason}"))).collect()
}

/// InfiniBand counts every wait for credits, whatever holds the traffic back further on.
fn is_wait_for_credits(rise: &Rise) -> bool {
    rise.meaning == Meaning::CreditWait
}

/// `meaning` with the counters that show it, if any of them rose.
fn with_counters(meaning: &str, diagnostics: &Diagnostics, shows_it: impl Fn(&Rise) -> bool) -> Option<String> {
    let rises = diagnostics.counters.iter().flat_map(|counters| &counters.rose).filter(|rise| shows_it(rise));
    let evidence: Vec<String> = rises.map(|rise| format!("{} +{}", rise.name, rise.by)).collect();
    (!evidence.is_empty()).then(|| format!("{meaning} ({})", evidence.join(", ")))
}

fn held_back(diagnostics: &Diagnostics) -> Vec<String> {
    let meaning =
        "back-pressure held the port up: the receiver's PCIe or GPU path, or a link on the way, is slower or shared";
    Vec::from_iter(with_counters(meaning, diagnostics, is_wait_for_credits))
}

/// A message waited in the queues for longer than the ACK timeout, so a resend need not mean a loss.
fn outlasts_ack_timeout(row: &Row) -> Option<bool> {
    let Figures::Bw(bandwidth) = &row.figures else { return None };
    Some(f64::from(bandwidth.in_flight?) / bandwidth.mpps > row.settings.ack_timeout_us?)
}

fn observed(row: &Row, diagnostics: &Diagnostics) -> Vec<String> {
    let resent = match outlasts_ack_timeout(row) {
        _ if row.settings.qp_type == Some(QpType::Srd) => "SRD sent packets again: its paths are congested or impaired",
        Some(true) => {
            "packets were lost, or queued for longer than the ACK timeout; raise --ack-timeout before checking cables"
        }
        _ => "packets were lost or sent again; check the cables on the path, and on RoCE PFC",
    };
    let meanings = [
        (Class::Link, "the link has errors; clean, reseat or swap its cable"),
        (Class::Pcie, "the NIC's PCIe link has errors; reseat the card"),
        (Class::Error, "the NIC counted errors or drops"),
        (Class::Retransmit, resent),
        (Class::Receiver, "a receiver ran out of receives; raise --depth, or free its CPU"),
        (Class::Congestion, "the fabric is congested; check other traffic, ECN and --tclass"),
    ];
    let of_class = |(class, meaning): (Class, &str)| {
        with_counters(meaning, diagnostics, |rise| {
            rise.class == class && !is_wait_for_credits(rise) && !rise.is_routine()
        })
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
    let pointed = |fault: &String| format!("{fault}; `doctor` has the fix");
    diagnostics.faults.iter().map(pointed).chain(apart).collect()
}

fn chosen(row: &Row, result: &RunResult) -> Vec<String> {
    let Figures::Bw(bandwidth) = &row.figures else { return Vec::new() };
    let uneven =
        bandwidth.worst_undisturbed_gbps.zip(bandwidth.best_interval_gbps).filter(|(worst, best)| *worst < best / 2.0);
    let uneven = uneven.map(|(worst, best)| {
        format!(
            "the rate swung from {} to {} Gb/s: the link flaps, or other traffic comes and goes",
            show_number(worst),
            show_number(best)
        )
    });
    let settings = &row.settings;
    let in_flight = bandwidth.in_flight.map_or(u64::MAX, u64::from);
    let one_port = (&result.local.host, &result.local.nic, result.local.port)
        == (&result.remote.host, &result.remote.nic, result.remote.port);
    let unfilled = bandwidth.round_trip_seconds.filter(|seconds| in_flight as f64 / seconds < 1.25e6 * bandwidth.mpps);
    let unfilled = unfilled.map(|seconds| {
        format!(
            "{in_flight} messages cannot fill a round trip of {} ms; raise --depth or --qps",
            show_number(seconds * 1e3)
        )
    });
    let was_off_cpu = bandwidth.starved_share().is_some_and(|share| share > (1.0 - SLOW_SHARE) / 2.0);
    let by_flags = [
        (was_off_cpu, "other work took this run's CPU; stop that, or choose a free CPU with --cpu"),
        (settings.bidir && one_port, "both directions share one NIC's PCIe link"),
        (in_flight.saturating_mul(row.size) < 1 << 20, "under 1 MiB was in flight; raise --depth"),
        (bandwidth.seconds < 0.005, "the row lasted under 5 ms; raise --iters or --duration"),
        (
            row.loss.is_some_and(|loss| 10 * loss.lost > loss.sent),
            "messages were lost; if no counter shows why, the receiver fell behind",
        ),
        (
            settings.qps == Some(1) && !one_port && settings.qp_type != Some(QpType::Srd),
            "one queue pair takes one path through the fabric; try --qps 4",
        ),
        (settings.relaxed_ordering == Some(false), "relaxed ordering is off, which costs much on some CPUs"),
    ];
    uneven
        .into_iter()
        .chain(unfilled)
        .chain(by_flags.into_iter().filter(|(holds, _)| *holds).map(|(_, reason)| reason.into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use machine::counters::Counters;
    use plan::{Limits, Op, TransportKind};

    use super::*;
    use crate::measure::row::{Bandwidth, RowSettings};

    fn saw(name: &str, meaning: Meaning, faults: &[&str]) -> Diagnostics {
        let counters = Counters { rose: vec![Rise::new(name, meaning, 7)], unknown: Vec::new() };
        Diagnostics {
            counters: Some(counters),
            events: Vec::new(),
            faults: faults.iter().map(|fault| fault.to_string()).collect(),
        }
    }

    /// Of a row with 512 messages in flight.
    fn reasons(mpps: f64, ends: [Diagnostics; 2]) -> Vec<String> {
        let bandwidth = Bandwidth { seconds: 1.0, mpps, in_flight: Some(512), ..Bandwidth::default() };
        let settings = RowSettings { ack_timeout_us: Some(67e3), ..RowSettings::default() };
        let row = Row::new(Some(Op::Write), 1 << 20, Figures::Bw(bandwidth), settings);
        explain(&row, &RunResult::new(TransportKind::Verbs, Limits::default()), &ends)
    }

    #[test]
    fn a_wait_for_credits_is_back_pressure_and_follows_the_receivers_slot() {
        let narrow = Diagnostics { faults: vec!["pcie-link mlx5_0: x8 of x16".into()], ..Diagnostics::default() };
        let found = reasons(0.02, [saw("port_xmit_wait", Meaning::CreditWait, &[]), narrow]);
        assert_eq!((found.len(), &*found[0]), (2, "on the server: pcie-link mlx5_0: x8 of x16; `doctor` has the fix"));
        assert!(found[1].starts_with("on the client: back-pressure") && found[1].ends_with("(port_xmit_wait +7)"));
    }

    #[test]
    fn what_both_ends_show_is_said_once_and_a_resend_is_not_always_the_cables() {
        let at = |mpps| reasons(mpps, [(); 2].map(|()| saw("duplicate_request", Meaning::Retransmit, &[])));
        assert!(matches!(&at(0.02)[..], [only] if only.starts_with("at both ends: packets were lost or sent again")));
        assert!(at(0.002)[0].contains("raise --ack-timeout"));
    }
}
