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
fn gbps_while_fed(figures: &Bandwidth) -> f64 {
    match figures.share_lost_off_cpu().zip(figures.best_interval_gbps) {
        Some((lost, best)) => (figures.gbps / (1.0 - lost)).min(best).max(figures.gbps),
        None => figures.gbps,
    }
}
