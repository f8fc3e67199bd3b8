//! A run as a page: what was chosen, charts against size, and the rows.

use super::chart::{Line, Scale, draw};
use super::text;
use crate::failure::Status;
use crate::measure::row::{Bandwidth, Distribution, Figures, Row};
use crate::peer::result::RunResult;
use crate::plan::Op;
use crate::plan::units::show_size;
use crate::report::Sheet;
use crate::report::html::{escape, table};

const OPS: [Op; 3] = [Op::Write, Op::Read, Op::Send];

pub fn write(result: &RunResult) -> String {
    let (class, verdict) = match result.outcome() {
        Status::Passed => ("pass", if result.limits.any() { "Passed" } else { "Measured" }),
        Status::Failed => ("fail", "Failed"),
        _ => ("warn", "Incomplete"),
    };
    let warnings = result.warnings.iter().map(|warning| ("warning", warning.clone()));
    let error = result.error.iter().map(|error| ("error", error.message.clone()));
    let facts = error.chain(text::facts(result)).chain(warnings).chain(text::incidents(result));
    let facts: String =
        facts.map(|(label, text)| format!("<tr><th>{label}</th><td>{}</td></tr>\n", escape(&text))).collect();
    let tables: String = result.results.chunk_by(text::alike).map(section).collect();
    format!(
        "<h1 class=\"{class}\">{verdict}</h1>\n<table>{facts}</table>\n<div class=\"charts\">{}</div>\n{tables}",
        charts(&result.results)
    )
}

fn charts(rows: &[Row]) -> String {
    let line = |op: Op, name: String, value: &dyn Fn(&Figures) -> Option<f64>| {
        let points =
            rows.iter().filter(|row| row.op == Some(op)).filter_map(|row| Some((row.size, value(&row.figures)?)));
        Line { name, points: points.collect() }
    };
    let rate = |op, name, value: fn(&Bandwidth) -> Option<f64>| {
        line(op, name, &|figures| if let Figures::Bw(bw) = figures { value(bw) } else { None })
    };
    let time = |op, name, value: fn(&Distribution) -> Option<f64>| {
        line(op, name, &|figures| if let Figures::Lat(lat) = figures { value(&lat.latency_us) } else { None })
    };
    let rates = OPS.iter().flat_map(|&op| {
        [rate(op, op.to_string(), |bw| Some(bw.gbps)), rate(op, format!("{op} reverse"), |bw| bw.reverse_gbps)]
    });
    let medians = OPS.map(|op| time(op, op.to_string(), |us| Some(us.p50)));
    let tail = |op: Op| {
        let lines = vec![
            time(op, "p50".into(), |us| Some(us.p50)),
            time(op, "p99".into(), |us| us.p99),
            time(op, "p99.9".into(), |us| us.p99_9),
            time(op, "max".into(), |us| Some(us.max)),
        ];
        draw(&format!("The tail of {op} latency in µs"), lines, Scale::Logarithmic)
    };
    draw("Bandwidth in Gb/s", rates.collect(), Scale::FromZero)
        + &draw("Median latency in µs", medians.into(), Scale::Logarithmic)
        + &OPS.map(tail).concat()
}

fn section(rows: &[Row]) -> String {
    let names: Vec<&str> = text::cells(&rows[0]).into_iter().map(|(name, _)| name).collect();
    let sheet = Sheet::new(&names, rows.iter().map(|row| text::cells(row).into_iter().map(|(_, cell)| cell).collect()));
    let notes = |row: &Row| {
        let notes =
            row.violations.iter().map(|note| ("fail", note)).chain(row.reasons.iter().map(|note| ("warn", note)));
        notes
            .map(|(class, note)| format!("<li class=\"{class}\">{}: {}</li>\n", show_size(row.size), escape(note)))
            .collect::<String>()
    };
    format!(
        "<h2>{}</h2>\n{}<ul>{}</ul>\n",
        escape(&text::title(&rows[0])),
        table(&sheet),
        rows.iter().map(notes).collect::<String>()
    )
}
