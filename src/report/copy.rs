//! The result of `copy`: matrices for a reader, and flat rows for CSV.

use base::failure::{Failure, Status};
use base::text::printable;
use engine::measure::copy::{CopyLatency, CopyResult, CopyRow, Way};
use plan::units::show_size;

use engine::measure::comparison::Comparison;

use super::{Cell, Report, Sheet, html, table};

const COLUMNS: [&str; 12] = [
    "test",
    "from",
    "to",
    "size",
    "copies",
    "seconds",
    "gbps",
    "both_ways_gbps",
    "p50_us",
    "p99_us",
    "method",
    "verified",
];

impl Report for CopyResult {
    const KIND: &'static str = "copy";

    fn status(&self) -> Status {
        let intact = self.results.iter().all(|row| row.verified) && self.latencies.iter().all(|row| row.verified);
        let has_fallen = self.baseline.iter().any(|baseline| baseline.under_the_baseline().next().is_some());
        let rows = if intact && !has_fallen && self.violations.is_empty() { Status::Passed } else { Status::Failed };
        rows.max(self.error.as_ref().map_or(Status::Passed, Failure::status))
    }

    fn text(&self) -> String {
        let section = |(title, sheet): &(String, Sheet)| format!("{}\n{}\n", printable(title), table::write(sheet));
        let notes = notes(self).into_iter().map(|note| printable(&note) + "\n");
        sections(self).iter().map(section).chain(notes).collect()
    }

    fn baseline(&self) -> Option<&Comparison> {
        self.baseline.as_ref()
    }

    fn sheet(&self) -> Sheet {
        Sheet::new(&COLUMNS, self.results.iter().map(bandwidth_cells).chain(self.latencies.iter().map(latency_cells)))
    }

    fn html(&self) -> impl askama::Template {
        let tables = sections(self).into_iter().map(|(title, sheet)| (title, html::Table::new(sheet))).collect();
        let error = self.error.as_ref().map(|error| format!("error: {error}"));
        html::Sections { tables, notes: notes(self).into_iter().chain(error).collect() }
    }
}

fn cells(test: &str, way: &Way, size: u64, figures: [Cell; 6], method: &str, verified: bool) -> Vec<Cell> {
    let subject = [test.into(), Cell::text(&way.from), Cell::text(&way.to), size.into()];
    subject.into_iter().chain(figures).chain([method.into(), verified.into()]).collect()
}

fn bandwidth_cells(row: &CopyRow) -> Vec<Cell> {
    let (rate, both_ways) = (row.one_way, row.both_ways.map(|rate| rate.gbps));
    let figures =
        [rate.copies.into(), rate.seconds.into(), rate.gbps.into(), both_ways.into(), Cell::Empty, Cell::Empty];
    cells("bw", &row.way, row.size, figures, &row.method, row.verified)
}

fn latency_cells(row: &CopyLatency) -> Vec<Cell> {
    let (p50, p99) = (row.latency_us.p50, row.latency_us.p99);
    let figures = [row.samples.into(), Cell::Empty, Cell::Empty, Cell::Empty, p50.into(), p99.into()];
    cells("lat", &row.way, row.size, figures, &row.method, row.verified)
}

/// The speed of a copy that did not arrive intact is not shown.
fn figure(value: f64, verified: bool) -> Cell {
    if verified { value.into() } else { "CORRUPT".into() }
}

/// Each value once, in the order of its first appearance.
fn distinct<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<T> {
    values.fold(Vec::new(), |mut seen, value| {
        if !seen.contains(&value) {
            seen.push(value);
        }
        seen
    })
}

/// The cards, and each matrix that has a figure, under their titles.
fn sections(result: &CopyResult) -> Vec<(String, Sheet)> {
    let cards = result.cards.iter().map(|card| {
        vec![Cell::text(&card.memory), Cell::text(&card.name), card.pci.clone().into(), card.pool.clone().into()]
    });
    let cards = Sheet::new(&["memory", "name", "pci", "pool"], cards);
    let mut sections = Vec::from_iter((!cards.rows.is_empty()).then(|| ("Cards".to_owned(), cards)));
    for size in distinct(result.results.iter().map(|row| row.size)) {
        let rows = result.results.iter().filter(move |row| row.size == size);
        let size = show_size(size);
        let alone = rows.clone().map(|row| (&row.way, figure(row.one_way.gbps, row.verified)));
        let both = rows.filter_map(|row| Some((&row.way, figure(row.both_ways?.gbps, row.verified))));
        sections.extend(matrix(result, format!("Copies of {size}, one way: Gb/s"), alone.collect()));
        sections.extend(matrix(result, format!("Copies of {size}, both ways: Gb/s in each direction"), both.collect()));
    }
    if let Some(first) = result.latencies.first() {
        let medians = result.latencies.iter().map(|row| (&row.way, figure(row.latency_us.p50, row.verified)));
        sections.extend(matrix(result, format!("Latency of {}-byte copies: median µs", first.size), medians.collect()));
    }
    sections
}

fn matrix(result: &CopyResult, title: String, figures: Vec<(&Way, Cell)>) -> Option<(String, Sheet)> {
    let places: Vec<_> = ["host"].into_iter().chain(result.cards.iter().map(|card| &*card.memory)).collect();
    let cell = |from: &str, to: &str| {
        let is_here = |way: &Way| way.from == from && way.to == to;
        match figures.iter().find(|(way, _)| is_here(way)) {
            Some((_, cell)) => cell.clone(),
            None => result.unlinked.iter().any(is_here).then_some("no link").into(),
        }
    };
    let row = |from: &&str| [Cell::text(from)].into_iter().chain(places.iter().map(|to| cell(from, to))).collect();
    let sheet = Sheet::new(&[&["from \\ to"], &places[..]].concat(), places.iter().map(row));
    (!figures.is_empty()).then_some((title, sheet))
}

fn notes(result: &CopyResult) -> Vec<String> {
    let mut notes: Vec<_> = result.runtime.iter().map(|(name, value)| format!("{name}: {value}")).collect();
    if !result.results.is_empty() {
        notes.push(format!("method: {}", distinct(result.results.iter().map(|row| &*row.method)).join(", ")));
        let intact = result.results.iter().filter(|row| row.verified).count();
        notes.push(format!("{intact} of {} bandwidths verified. 8 Gb/s is 1 GB/s.", result.results.len()));
    }
    notes.extend(result.violations.iter().map(|violation| format!("FAIL: {violation}")));
    notes
}
