//! The result of `collective`, in the columns of nccl-tests.

use askama::Template;
use base::failure::Status;
use base::hosts::compress;
use base::text::{count, printable};
use cluster::collective::result::{CollectiveFigures, CollectiveResult, Placed};
use engine::measure::comparison::Comparison;
use judge::verdict::{Grade, Remark};
use plan::Collective;
use plan::units::{show_number, show_size};

use super::accept::library::{both_units, ring, transport};
use super::accept::{omission, repair_lines};
use super::chart::{Chart, Line, Scale, draw};
use super::html::Table;
use super::run::page::verdict;
use super::table::labelled_lines;
use super::{Cell, Report, Sheet, table};

const COLUMNS: [&str; 12] = [
    "collective",
    "library",
    "ranks",
    "size",
    "count",
    "placement",
    "time_us",
    "algbw_gbps",
    "busbw_gbps",
    "wrong",
    "verified",
    "error",
];

#[derive(Template)]
#[template(path = "collective.html")]
struct Page {
    class: &'static str,
    answer: String,
    facts: Vec<(&'static str, String)>,
    repairs: Vec<String>,
    charts: Vec<Chart>,
    table: Table,
}

impl Report for CollectiveResult {
    const KIND: &'static str = "collective";

    fn status(&self) -> Status {
        self.outcome()
    }

    fn text(&self) -> String {
        let rows = if self.results.is_empty() { String::new() } else { table::write(&rows(self)) + "\n" };
        let repairs = String::from_iter(repair_lines(&self.findings).iter().map(|line| printable(line) + "\n"));
        let (notes, answer) = (labelled_lines(notes(self)), labelled_lines(vec![("answer", answer(self))]));
        let apart = |text: String| if text.is_empty() { text } else { text + "\n" };
        [apart(labelled_lines(head(self))), rows, apart(notes), apart(repairs), answer].concat()
    }

    fn baseline(&self) -> Option<&Comparison> {
        self.baseline.as_ref()
    }

    fn sheet(&self) -> Sheet {
        let of_the_run = || [Cell::text(self.collective), self.library.clone().into(), (self.ranks as u64).into()];
        let rows = self.results.iter().flat_map(|row| {
            row.placements().map(move |(name, it)| {
                let figures = [it.time_us, it.algbw_gbps, it.busbw_gbps].map(Cell::from);
                let checked = [it.wrong.into(), (it.wrong == 0).into(), Cell::Empty];
                [&of_the_run()[..], &[row.size.into(), row.count.into(), name.into()], &figures, &checked].concat()
            })
        });
        let last =
            self.error.iter().map(|error| [&of_the_run()[..], &vec![Cell::Empty; 8], &[Cell::text(error)]].concat());
        Sheet::new(&COLUMNS, rows.chain(last))
    }

    fn html(&self) -> impl Template {
        let line = |name: &str, gigabytes: fn(&CollectiveFigures) -> Option<f64>| Line {
            name: name.into(),
            points: self.results.iter().filter_map(|row| Some((row.size, gigabytes(row)? / 8.0))).collect(),
        };
        let lines = vec![
            line("out of place", |row| Some(row.out_of_place.busbw_gbps)),
            line("in place", |row| Some(row.in_place.as_ref()?.busbw_gbps)),
        ];
        let expected = self.ring.and_then(|ring| Some(("a ring's expectation", ring.expected_gbps? / 8.0)));
        let is_judged = self.limits.any() || self.ring.is_some_and(|ring| ring.meets_it.is_some());
        Page {
            class: verdict(self.outcome(), is_judged).0,
            answer: answer(self),
            facts: [head(self), notes(self)].concat(),
            repairs: repair_lines(&self.findings),
            charts: Vec::from_iter(draw("Bus bandwidth in GB/s", lines, Scale::Under(expected))),
            table: Table::new(rows(self)),
        }
    }
}

fn head(result: &CollectiveResult) -> Vec<(&'static str, String)> {
    let how = match result.collective {
        Collective::AllReduce | Collective::ReduceScatter => ", sum",
        Collective::Broadcast => ", from rank 0",
        _ => "",
    };
    let (ranks, hosts) = (count(result.ranks, "rank"), compress(result.hosts.iter().map(String::as_str)));
    let what = format!(
        "{} of floats{how}: {ranks} on {hosts}; each time is the mean of {}",
        result.collective,
        count(result.iterations as usize, "call")
    );
    let used = transport(result.transport, result.network.as_deref(), &result.nics, result.gpudirect);
    let settings = Vec::from_iter(result.settings.iter().map(|(name, value)| format!("{name}={value}"))).join(" ");
    let lines = [
        ("test", Some(what).filter(|_| result.ranks > 0)),
        ("library", result.library.as_ref().filter(|_| result.ranks > 0).map(|library| format!("{library}, {used}"))),
        ("settings", Some(settings).filter(|all| !all.is_empty())),
    ];
    lines.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

fn rows(result: &CollectiveResult) -> Sheet {
    let figures = |it: Option<&Placed>| {
        let rates = [it.map(|it| it.time_us), it.map(|it| it.algbw_gbps / 8.0), it.map(|it| it.busbw_gbps / 8.0)];
        rates.map(Cell::from).into_iter().chain([it.map(|it| it.wrong).into()])
    };
    let row = |row: &CollectiveFigures| {
        let subject = [Cell::Figure(show_size(row.size)), row.count.into()].into_iter();
        subject.chain(figures(Some(&row.out_of_place))).chain(figures(row.in_place.as_ref())).collect()
    };
    let columns =
        ["size", "count", "time µs", "algbw GB/s", "busbw GB/s", "#wrong", "in place: µs", "algbw", "busbw", "#wrong"];
    Sheet::new(&columns, result.results.iter().map(row))
}

fn notes(result: &CollectiveResult) -> Vec<(&'static str, String)> {
    let all = || result.results.iter().flat_map(CollectiveFigures::placements).map(|(_, it)| it);
    let mean = all().map(|it| it.busbw_gbps).sum::<f64>() / all().count() as f64;
    let mean = (all().count() > 0).then(|| ("average", format!("bus bandwidth {}, over all rows", both_units(mean))));
    let waited = all().filter(|it| it.is_disturbed()).count();
    let waited = (waited > 0)
        .then(|| format!("in {} a rank waited for a CPU for over a tenth of the time", count(waited, "figure")));
    let emulated =
        result.emulated.as_ref().map(|by| format!("emulated by a {by}: these are not the figures of hardware"));
    // A shell takes what follows the hash for a comment, so the whole line can be pasted.
    let variable = |Remark { text, hosts }: &Remark| {
        ("set", format!("{text}  # on {}", compress(hosts.iter().map(String::as_str))))
    };
    (mean.into_iter())
        .chain(result.ring.map(|held| ("ring", ring(&held))))
        .chain(result.variables.iter().map(variable))
        .chain(waited.into_iter().chain(emulated).map(|note| ("note", note)))
        .chain(result.not_checked.iter().map(|it| ("not checked", omission(it))))
        .chain(result.untested.iter().map(|why| ("untested", why.clone())))
        .chain(result.violations.iter().map(|violation| ("FAIL", violation.clone())))
        .collect()
}

fn answer(result: &CollectiveResult) -> String {
    let gravest = result.findings.first().filter(|it| it.status > Grade::Warn).map(|it| match &it.host {
        Some(host) => format!("{host}: {}", it.evidence),
        None => it.evidence.clone(),
    });
    let error = result.error.as_ref().map(ToString::to_string);
    let best =
        result.results.iter().map(|row| (row.size, row.out_of_place.busbw_gbps)).max_by(|a, b| a.1.total_cmp(&b.1));
    let best =
        best.map_or(String::new(), |(size, gbps)| format!("{} GB/s at {}", show_number(gbps / 8.0), show_size(size)));
    match result.outcome() {
        Status::Passed if result.ranks == 1 => {
            "The data is intact. One rank has no bus, and so no bus bandwidth.".into()
        }
        Status::Passed if result.ring.is_some_and(|ring| ring.meets_it == Some(true)) => {
            format!("Healthy. The bus bandwidth reaches {best} with intact data, and a ring reaches what it should.")
        }
        Status::Passed => {
            format!("The bus bandwidth reaches {best} with intact data. Whether that is right was not checked.")
        }
        Status::Failed => {
            let failed = gravest.filter(|_| result.findings[0].status == Grade::Fail);
            let why = failed.or(result.violations.first().cloned()).or(error);
            format!("FAIL. {}.", why.unwrap_or("It is slower than the baseline".into()))
        }
        _ => format!("INCOMPLETE: {}.", error.or(gravest).or(result.untested.first().cloned()).unwrap_or_default()),
    }
}
