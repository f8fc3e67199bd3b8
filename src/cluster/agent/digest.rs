//! The part of each result that the judge needs: a thousand hosts send it to one.

use crate::cluster::evidence::{Code, Counter, Reading, Side, UnreadCounter};
use crate::machine::counters::{Class, Counters, class_of};
use crate::measure::result::RunResult;
use crate::measure::row::{Bandwidth, Figures, Method};

pub fn reading(result: &RunResult) -> Reading {
    let mut reading = Reading { error: result.error.clone().map(Box::new), ..Reading::default() };
    // A row that an error ended is kept for its series, and its figures say less than that error does.
    for row in result.results.iter().filter(|row| !row.cut_short || result.was_interrupted) {
        reading.verified = reading.verified.into_iter().chain(row.verified).min();
        reading.cut_short |= row.cut_short;
        match &row.figures {
            Figures::Bw(figures) => {
                reading.off_cpu_share = figures.share_lost_off_cpu();
                // With both directions at once, the worse one counts.
                reading.gbps = figures.reverse_gbps.into_iter().chain([gbps_while_fed(figures)]).reduce(f64::min);
                let worst = figures.worst_interval_gbps.into_iter().chain(figures.reverse_worst_interval_gbps);
                reading.worst_interval_gbps = worst.reduce(f64::min);
            }
            Figures::Lat(figures) => {
                let trips = if figures.method == Method::RoundTrip { 1.0 } else { 2.0 };
                reading.latency_us = Some(trips * figures.latency_us.p50);
            }
            Figures::Reg(_) | Figures::Transfer(_) => {}
        }
    }
    reading.error.take_if(|error| reading.cut_short && matches!(error.code, Code::Interrupted | Code::PeerLost));
    for (at, end) in [(Side::From, &result.local), (Side::To, &result.remote)] {
        let Counters { rose, unknown } = end.counters.clone().unwrap_or_default();
        let matters = |name: &String| matches!(class_of(name), Some(Class::Link | Class::Pcie));
        reading.unread_counters.extend(unknown.into_iter().filter(matters).map(|name| UnreadCounter { at, name }));
        reading.counters.extend(rose.into_iter().map(|rise| Counter {
            at,
            name: rise.name,
            class: rise.class,
            by: rise.by,
            of: rise.of,
        }));
    }
    reading
}

/// A stall of our own thread is not the link's. The link gets no more credit than an interval has shown it to deserve.
/// Past its port's rate, where a loopback may go, every interval must have shown it.
fn gbps_while_fed(figures: &Bandwidth) -> f64 {
    let Some((lost, best)) = figures.share_lost_off_cpu().zip(figures.best_interval_gbps) else { return figures.gbps };
    let port = figures.line_rate_share.map_or(best, |share| figures.gbps / share);
    let most = port.max(figures.worst_interval_gbps.unwrap_or(0.0)).min(best);
    (figures.gbps / (1.0 - lost)).min(most).max(figures.gbps)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On a port of 100 Gb/s, with the sender away for a fifth of the time.
    fn credited(gbps: f64, worst: f64, best: f64) -> f64 {
        let figures = Bandwidth {
            gbps,
            seconds: 1.0,
            worst_interval_gbps: Some(worst),
            best_interval_gbps: Some(best),
            off_cpu_seconds: Some(0.2),
            starved_seconds: Some(0.2),
            line_rate_share: Some(gbps / 100.0),
            ..Bandwidth::default()
        };
        gbps_while_fed(&figures).round()
    }

    #[test]
    fn a_held_up_sender_is_credited_with_no_more_than_its_link_has_shown_or_its_port_carries() {
        assert_eq!(credited(76.0, 60.0, 99.0), 95.0);
        assert_eq!(credited(38.0, 39.0, 40.0), 40.0);
        assert_eq!(credited(99.0, 99.0, 110.0), 100.0);
    }

    #[test]
    fn a_loopback_that_is_faster_than_its_port_keeps_its_credit() {
        assert_eq!(credited(160.0, 198.0, 201.0), 198.0);
    }
}
