//! A run as a page: the answer, what was chosen, charts against size, and the rows.

use askama::Template;
use base::failure::Status;
use clap::ValueEnum;
use engine::measure::result::RunResult;
use engine::measure::row::{Bandwidth, Distribution, Figures, Row};
use engine::measure::summary::Condition;
use plan::Op;
use plan::units::show_size;

use super::{sweeps, text};
use crate::report::Sheet;
use crate::report::chart::{Chart, Line, Scale, draw, draw_over_time};
use crate::report::html::Table;

#[derive(Template)]
#[template(path = "run.html")]
pub struct RunPage<'a> {
    class: &'static str,
    verdict: &'static str,
    answer: Option<&'a str>,
    facts: Vec<(&'static str, String)>,
    charts: Vec<Chart>,
    sections: Vec<Section<'a>>,
}

struct Section<'a> {
    title: String,
    table: Table,
    rows: &'a [Row],
}

/// A heading's class and word.
pub fn verdict(status: Status, has_limits: bool) -> (&'static str, &'static str) {
    match status {
        Status::Passed if has_limits => ("pass", "Passed"),
        Status::Passed => ("plain", "Measured"),
        Status::Failed => ("fail", "Failed"),
        _ => ("warn", "Incomplete"),
    }
}

pub fn of(result: &RunResult) -> RunPage<'_> {
    let (class, verdict) = match (result.outcome(), result.summary.as_ref().map(|it| it.status)) {
        (Status::Passed, Some(Condition::Slow)) => ("warn", "Slow"),
        (Status::Passed, Some(Condition::Ok)) => ("pass", "Healthy"),
        (status, _) => verdict(status, result.limits.any()),
    };
    let answer = result.summary.as_ref().map(|it| &*it.text);
    let warnings = result.warnings.iter().map(|warning| ("warning", warning.clone()));
    let error = result.error.iter().map(|error| ("error", error.message.clone()));
    let facts = error
        .chain(text::grounds(result))
        .chain(text::facts(result))
        .chain(text::class(result))
        .chain(warnings)
        .chain(text::incidents(result))
        .chain(sweeps::advice(&result.results));
    let sections = result.results.chunk_by(text::alike).map(section).collect();
    RunPage { class, verdict, answer, facts: facts.collect(), charts: charts(result), sections }
}

fn charts(result: &RunResult) -> Vec<Chart> {
    let rows = &result.results;
    let expected = result.summary.as_ref().and_then(|it| it.expected_gbps);
    let ceiling = expected.map(|gbps| ("ceiling: what the path should carry", gbps));
    let ops = || Op::value_variants().iter().copied();
    let line = |op: Op, name: String, value: &dyn Fn(&Figures) -> Option<f64>| {
        let points = rows
            .iter()
            .filter(|row| row.op == Some(op) && row.settings.swept.is_empty())
            .filter_map(|row| Some((row.size, value(&row.figures)?)));
        Line { name, points: points.collect() }
    };
    let rate = |op, name, value: fn(&Bandwidth) -> Option<f64>| {
        line(op, name, &|figures| if let Figures::Bw(bw) = figures { value(bw) } else { None })
    };
    let time = |op, name, value: fn(&Distribution) -> Option<f64>| {
        line(op, name, &|figures| if let Figures::Lat(lat) = figures { value(&lat.latency_us) } else { None })
    };
    let rates = ops().flat_map(|op| {
        [rate(op, op.to_string(), |bw| Some(bw.gbps)), rate(op, format!("{op} reverse"), |bw| bw.reverse_gbps)]
    });
    let medians = ops().map(|op| time(op, op.to_string(), |us| Some(us.p50)));
    let tail = |op: Op| {
        let lines = vec![
            time(op, "p50".into(), |us| Some(us.p50)),
            time(op, "p99".into(), |us| us.p99),
            time(op, "p99.9".into(), |us| us.p99_9),
            time(op, "max".into(), |us| Some(us.max)),
        ];
        draw(&format!("The tail of {op} latency in µs"), lines, Scale::Logarithmic)
    };
    let transfers = ops().map(|op| {
        line(op, op.to_string(), &|figures| {
            if let Figures::Transfer(transfer) = figures { Some(transfer.gbps) } else { None }
        })
    });
    let overviews = [
        draw("Transfers of scattered blocks in Gb/s", transfers.collect(), Scale::Under(ceiling)),
        draw("Bandwidth in Gb/s", rates.collect(), Scale::Under(ceiling)),
        draw("Median latency in µs", medians.collect(), Scale::Logarithmic),
    ];
    let series = |row: &Row| {
        let Figures::Bw(bandwidth) = &row.figures else { return None };
        let points = bandwidth.history.series.iter().map(|point| (point.time, point.gbps));
        draw_over_time("Bandwidth over time in Gb/s", vec![(&text::name(row), points.collect())])
    };
    rows.iter().map(series).chain(overviews).chain(ops().map(tail)).flatten().chain(sweeps::charts(rows)).collect()
}

fn section(rows: &[Row]) -> Section<'_> {
    let names: Vec<&str> = text::cells(&rows[0]).into_iter().map(|(name, _)| name).collect();
    let sheet = Sheet::new(&names, rows.iter().map(|row| text::cells(row).into_iter().map(|(_, cell)| cell).collect()));
    Section { title: text::title(&rows[0]), table: Table::new(sheet), rows }
}
