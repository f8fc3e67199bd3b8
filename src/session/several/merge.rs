//! The results of several NICs as one, held against the links that they share.

use crate::machine::ceiling::Ceiling;
use crate::measure::result::{Ends, RunResult};
use crate::measure::row::{Bandwidth, Figures, History, Loss, NicPart, Row, RowSettings};
use crate::measure::series::Point;
use crate::plan::Role;
use crate::session::reasons::SLOW_SHARE;
use crate::statistics::fair_shares;

/// Windows that start together and differ by less than this are one. Each closes at a completion of its own.
const SAME_WINDOW: f64 = 0.98;

/// There is at least one part. It has the rows that all of them have.
pub fn merge(parts: &[RunResult]) -> RunResult {
    let shared = shared_ceiling(parts);
    let count = parts.iter().map(|part| part.results.len()).min().unwrap_or(0);
    let mut warnings: Vec<String> = Vec::new();
    for warning in parts.iter().flat_map(|part| &part.warnings) {
        warnings.extend((!warnings.contains(warning)).then(|| warning.clone()));
    }
    RunResult {
        per_nic: parts.iter().map(|part| Ends { local: part.local.clone(), remote: part.remote.clone() }).collect(),
        results: (0..count).filter_map(|at| row(parts, at, shared.as_ref())).collect(),
        ceiling: shared.map(|(ceiling, _)| ceiling),
        warnings,
        error: None,
        ..parts[0].clone()
    }
}

/// With each NIC's fair share of it.
fn shared_ceiling(parts: &[RunResult]) -> Option<(Ceiling, Vec<f64>)> {
    let mut capacities = parts.iter().map(|part| Some(part.ceiling.as_ref()?.gbps)).collect::<Option<Vec<f64>>>()?;
    let alone: f64 = capacities.iter().sum();
    let mut links: Vec<String> = Vec::new();
    let mut crossed = Vec::new();
    for (number, part) in parts.iter().enumerate() {
        let mut own = vec![number];
        for (role, end) in [(Role::Client, &part.local), (Role::Server, &part.remote)] {
            let pcie = end
                .route
                .iter()
                .filter(|link| link.is_real)
                .map(|link| (format!("the PCIe link of {}", link.device), link.gbps));
            let port = end
                .rate_gbps
                .zip(end.nic.as_ref())
                .map(|(gbps, nic)| (format!("{nic}:{}", end.port.unwrap_or(1)), gbps));
            for (link, gbps) in pcie.chain(port) {
                let link = format!("{link} on the {role}");
                let known = links.iter().position(|known| *known == link).unwrap_or_else(|| {
                    links.push(link);
                    capacities.push(gbps);
                    links.len() - 1
                });
                own.push(parts.len() + known);
            }
        }
        crossed.push(own);
    }
    let shares = fair_shares(&crossed, &capacities);
    let gbps: f64 = shares.iter().sum();
    let users =
        |link: usize| (0..parts.len()).filter(|nic| crossed[*nic].contains(&(parts.len() + link))).collect::<Vec<_>>();
    let is_full = |link: &usize| {
        users(*link).iter().map(|nic| shares[*nic]).sum::<f64>() >= 0.999 * capacities[parts.len() + link]
    };
    let limit = match (0..links.len()).filter(|link| users(*link).len() > 1).find(is_full).filter(|_| gbps < alone) {
        Some(link) => format!("{}, which {} NICs share", links[link], users(link).len()),
        None => format!("the ceilings of {} NICs", parts.len()),
    };
    Some((Ceiling { gbps, limit }, shares))
}

/// The sum of the series, as far as all have points, and every NIC's dips.
fn history(parts: &[&Bandwidth]) -> History {
    let sum = |at: usize| {
        let points: Option<Vec<Point>> = parts.iter().map(|part| part.history.series.get(at).copied()).collect();
        points?.into_iter().reduce(Point::beside)
    };
    let mut dips: Vec<_> = parts.iter().flat_map(|part| part.history.dips.clone()).collect();
    dips.sort_by_key(|found| found.dip.started);
    let further_dips = parts.iter().filter_map(|part| part.history.further_dips).reduce(|a, b| a + b);
    History { series: (0..).map_while(sum).collect(), dips, further_dips }
}

fn row(parts: &[RunResult], at: usize, shared: Option<&(Ceiling, Vec<f64>)>) -> Option<Row> {
    let rows: Vec<&Row> = parts.iter().map(|part| &part.results[at]).collect();
    let figures = rows.iter().map(|row| if let Figures::Bw(bw) = &row.figures { Some(bw) } else { None });
    let figures: Vec<&Bandwidth> = figures.collect::<Option<_>>()?;
    let longest = |of: fn(&Bandwidth) -> Option<f64>| figures.iter().filter_map(|bw| of(bw)).reduce(f64::max);
    let seconds = longest(|bw| Some(bw.seconds))?;
    // Rates add up only over one window, so a NIC that was done early counts as idle for the rest of it.
    let in_window = |bw: &Bandwidth| if bw.seconds < SAME_WINDOW * seconds { bw.seconds / seconds } else { 1.0 };
    let rate =
        |of: fn(&Bandwidth) -> Option<f64>| figures.iter().map(|bw| Some(of(bw)? * in_window(bw))).sum::<Option<f64>>();
    let part_of = |(part, bw): (&RunResult, &&Bandwidth)| NicPart {
        nic: part.local.nic.clone(),
        gpu: part.local.accelerator_pci.clone(),
        gbps: bw.gbps * in_window(bw),
    };
    let gbps = rate(|bw| Some(bw.gbps))?;
    let probes = figures.iter().filter_map(|bw| bw.probe.clone());
    let bandwidth = Bandwidth {
        messages: figures.iter().map(|bw| bw.messages).sum(),
        seconds,
        gbps,
        reverse_gbps: rate(|bw| bw.reverse_gbps),
        mpps: rate(|bw| Some(bw.mpps))?,
        in_flight: figures.iter().map(|bw| bw.in_flight).sum(),
        off_cpu_seconds: longest(|bw| bw.off_cpu_seconds),
        starved_seconds: longest(|bw| bw.starved_seconds),
        cpu_percent: figures.iter().map(|bw| bw.cpu_percent).sum(),
        round_trip_seconds: longest(|bw| bw.round_trip_seconds),
        line_rate_share: parts.iter().map(RunResult::line_rate_gbps).sum::<Option<f64>>().map(|rate| gbps / rate),
        ceiling_share: shared.map(|(ceiling, _)| gbps / ceiling.gbps),
        per_nic: parts.iter().zip(&figures).map(part_of).collect(),
        probe: probes
            .max_by(|a, b| a.p50_ratio.unwrap_or(f64::INFINITY).total_cmp(&b.p50_ratio.unwrap_or(f64::INFINITY))),
        history: history(&figures),
        ..Bandwidth::default()
    };
    // A NIC that has its share of a link is not slow.
    let is_slow = |nic: &usize| shared.is_none_or(|(_, shares)| figures[*nic].gbps < SLOW_SHARE * shares[*nic]);
    let name = |nic: usize| parts[nic].local.nic.as_deref().unwrap_or_default();
    let reasons = (0..rows.len())
        .filter(is_slow)
        .flat_map(|nic| rows[nic].reasons.iter().map(move |reason| format!("{}: {reason}", name(nic))));
    let losses = |of: fn(&Row) -> Option<Loss>| rows.iter().filter_map(|row| of(row)).reduce(Loss::plus);
    let mut row = Row {
        figures: Figures::Bw(bandwidth),
        settings: RowSettings {
            rate_gbps: rows.iter().map(|row| row.settings.rate_gbps).sum(),
            ..rows[0].settings.clone()
        },
        loss: losses(|row| row.loss),
        reverse_loss: losses(|row| row.reverse_loss),
        cut_short: rows.iter().any(|row| row.cut_short),
        verified: rows
            .iter()
            .map(|row| row.verified)
            .min_by_key(|verified| verified.map_or(1, |is_intact| 2 * u8::from(is_intact)))?,
        checked_bytes: rows.iter().map(|row| row.checked_bytes).sum(),
        reasons: reasons.collect(),
        ..rows[0].clone()
    };
    row.judge(&parts[0].limits);
    Some(row)
}
