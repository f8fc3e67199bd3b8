//! The technician's list: a row for each part, in the order of the racks, as CSV and as Markdown for a ticket.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use base::hosts::compress;
use base::text::{natural_key, printable};
use fabric::graph::{End, show_link};
use judge::evidence::Measurement;
use judge::verdict::{Acceptance, Cause, Finding, Grade, NicVerdict, Part};

use super::repairs::labels;
use super::summary::{caveats, omission, tally};
use crate::report::{Cell, Sheet};

const COLUMNS: [&str; 18] = [
    "rack",
    "host",
    "status",
    "part",
    "nic",
    "slot",
    "pci",
    "serial",
    "guid",
    "switch",
    "port",
    "far_end",
    "cable_serial",
    "labels",
    "seen",
    "evidence",
    "action",
    "retest",
];
/// A retest that needs more hosts than this is not narrowed.
const MOST_HOSTS_NAMED: usize = 32;

pub fn csv(result: &Acceptance) -> Result<String> {
    crate::report::csv::write(&sheet(result))
}

/// Without the columns that are empty throughout.
pub fn markdown(result: &Acceptance) -> Result<String> {
    let sheet = sheet(result);
    let shown = Vec::from_iter((0..COLUMNS.len()).filter(|at| sheet.rows.iter().any(|row| row[*at] != Cell::Empty)));
    let line = |cell: &dyn Fn(usize) -> String| {
        format!("| {} |\n", Vec::from_iter(shown.iter().map(|at| cell(*at))).join(" | "))
    };
    let row = |row: &Vec<Cell>| {
        line(&|at| match &row[at] {
            Cell::Empty => String::new(),
            // A table's bar is escaped even in code.
            command if COLUMNS[at] == "retest" => as_code(&command.shown()).replace('|', "\\|"),
            cell => as_text(&cell.shown()),
        })
    };
    let table = match sheet.rows.is_empty() {
        true => "Nothing to repair.\n".into(),
        false => {
            line(&|at| COLUMNS[at].replace('_', " "))
                + &line(&|_| "---".into())
                + &String::from_iter(sheet.rows.iter().map(row))
        }
    };
    let paragraphs = [format!("Verdict: {}. {}.", result.verdict, tally(result))].into_iter().chain(caveats(result));
    let paragraphs = paragraphs.chain(result.not_checked.iter().map(|it| format!("Not checked: {}.", omission(it))));
    let sign_off = (!sheet.rows.is_empty() && !result.evidence.settings.is_a_check).then(|| {
        let command = quoted([retest_of_all(result), vec!["--out".into(), "after-repairs.json".into()]].concat());
        match needs_a_new_run(result) {
            true => "\nWhen all are repaired, start a new run: this one could not use the GPUs.\n".into(),
            false => format!("\nWhen all are repaired, test them together: {}\n", as_code(&command)),
        }
    });
    let table = table + &sign_off.unwrap_or_default();
    Ok(format!("# Repair list\n\n{}{table}", String::from_iter(paragraphs.map(|text| as_text(&text) + "\n\n"))))
}

/// An underscore inside a word means nothing, and is left as it is.
fn as_text(text: &str) -> String {
    let text: Vec<char> = printable(text).chars().collect();
    let is_in_a_word =
        |at: usize| at > 0 && text[at - 1].is_alphanumeric() && text.get(at + 1).is_some_and(|c| c.is_alphanumeric());
    let escaped = |(at, c): (usize, &char)| match c {
        '_' if is_in_a_word(at) => c.to_string(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '$' | '@' | '#' => format!("\\{c}"),
        _ => c.to_string(),
    };
    text.iter().enumerate().map(escaped).collect()
}

/// Between more backticks than it holds.
fn as_code(text: &str) -> String {
    let fence = "`".repeat(text.matches('`').count() + 1);
    let space = if text.contains('`') { " " } else { "" };
    format!("{fence}{space}{}{space}{fence}", printable(text))
}

fn rack(finding: &Finding) -> Option<&String> {
    let is_a_rack = |column: &str| column.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| word == "rack");
    let exact = finding.labels.iter().find(|(column, _)| column.eq_ignore_ascii_case("rack"));
    exact.or_else(|| finding.labels.iter().find(|(column, _)| is_a_rack(column))).map(|(_, rack)| rack)
}

/// The findings of each part, the gravest first. A change that only warns is no work for a technician.
fn parts(result: &Acceptance) -> Vec<Vec<&Finding>> {
    let mut parts: Vec<Vec<&Finding>> = Vec::new();
    let mut places = HashMap::new();
    let is_work = |found: &&Finding| found.status > Grade::Warn || found.cause != Some(Cause::Changed);
    let firsts = (0..result.findings.len()).filter(|index| super::repairs::first_of_its_swap(result, *index).is_none());
    for finding in firsts.map(|index| &result.findings[index]).filter(is_work) {
        let key = (&finding.host, &finding.nic, &finding.gpu, finding.part, &finding.links);
        let place = *places.entry(key).or_insert(parts.len());
        parts.resize(parts.len().max(place + 1), Vec::new());
        parts[place].push(finding);
    }
    let order = |name: Option<&String>| (name.is_none(), name.map(|name| natural_key(name)));
    let switch = |finding: &Finding| finding.links.first().and_then(|[near, _]| near.switch.clone());
    parts.sort_by_cached_key(|part| {
        [rack(part[0]), part[0].host.as_ref(), part[0].nic.as_ref(), switch(part[0]).as_ref()].map(order)
    });
    parts
}

fn sheet(result: &Acceptance) -> Sheet {
    let nics: HashMap<_, &NicVerdict> =
        result.nics.iter().map(|nic| ((Some(&nic.host), Some(&nic.nic)), nic)).collect();
    let partners = partners(result);
    let row = |part: Vec<&Finding>| {
        let first = part[0];
        let nic = nics.get(&(first.host.as_ref(), first.nic.as_ref()));
        let name = |end: &End| end.switch.clone().or(end.address.map(|it| it.to_string())).or(end.switch_id.clone());
        let (switch, port, far_end) = match (&first.host, &first.links[..]) {
            (None, [[near, far]]) if name(near).is_some() => {
                (name(near), near.port_names().next().cloned(), Some(far.to_string()))
            }
            (Some(_), [.., [_, End { switch, label: Some(label), .. }]]) => (switch.clone(), Some(label.clone()), None),
            (None, links @ [_, ..]) => (None, None, Some(Vec::from_iter(links.iter().map(show_link)).join("; "))),
            _ => (nic.and_then(|nic| nic.switch.clone()), nic.and_then(|nic| nic.switch_port.clone()), None),
        };
        let evidence =
            Vec::from_iter(part.iter().map(|found| found.evidence.replace(". On ", "; on ").replace(". ", "; ")));
        let cells = [
            rack(first).cloned(),
            first.host.clone(),
            Some(first.status.to_string()),
            Some(first.part.to_string()),
            first.nic.clone(),
            first.identity.slot.clone(),
            first.gpu.clone().or(first.pci.clone()),
            first.identity.serial.clone(),
            first.identity.guid.clone().or(nic.and_then(|nic| nic.identity.guid.clone())),
            switch,
            port,
            far_end,
            first
                .identity
                .cable_serial
                .clone()
                .filter(|_| matches!(first.part, Part::Cable | Part::Port | Part::Undetermined)),
            labels(first),
            first.time.map(|time| time.to_the_second().to_string()),
            Some(evidence.join("; ")),
            Some(first.action.clone()),
            Some(retest(result, first, &partners)).filter(|_| !needs_a_new_run(result)),
        ];
        cells.map(Cell::from).into()
    };
    Sheet::new(&COLUMNS, parts(result).into_iter().map(row))
}

/// For each host with a finding, those that it was measured with.
fn partners(result: &Acceptance) -> HashMap<&str, BTreeSet<&str>> {
    let named = result.findings.iter().filter_map(|finding| finding.host.as_deref());
    let mut partners: HashMap<&str, BTreeSet<&str>> = named.map(|host| (host, BTreeSet::new())).collect();
    let evidence = &result.evidence;
    let shown = evidence.open_findings.iter().flat_map(|open| &open.shown_by);
    for Measurement { from, to, .. } in evidence.all_measurements().chain(&evidence.incast_measurements).chain(shown) {
        for (own, other) in [(from, to), (to, from)].into_iter().filter(|_| from.host != to.host) {
            partners.entry(&own.host).and_modify(|hosts| _ = hosts.insert(&other.host));
        }
    }
    partners
}

/// A failure clears only with the partners that showed it, so the command names them too.
fn retest(result: &Acceptance, finding: &Finding, partners: &HashMap<&str, BTreeSet<&str>>) -> String {
    let mut words = retest_of_all(result);
    let host = finding.host.as_deref();
    let others = host.map(|host| &partners[host]).filter(|others| (1..MOST_HOSTS_NAMED).contains(&others.len()));
    if let Some(others) = others {
        let mut hosts =
            Vec::from_iter(others.iter().copied().chain(host).chain(finding.swapped_with.iter().map(|it| &*it.host)));
        hosts.sort_by_cached_key(|host| natural_key(host));
        hosts.dedup();
        words.extend(["--hosts".into(), compress(hosts)]);
    }
    quoted(words)
}

/// A retest keeps the memory of its first run.
fn needs_a_new_run(result: &Acceptance) -> bool {
    !result.evidence.settings.is_a_check && result.evidence.lacked_its_gpus()
}

fn retest_of_all(result: &Acceptance) -> Vec<String> {
    let command: &[&str] = if result.evidence.settings.is_a_check { &["check"] } else { &["accept", "--retest"] };
    let command = ["rdma-gpu-bench"].iter().chain(command).map(|word| word.to_string());
    command.chain(result.retest_words.iter().cloned()).collect()
}

fn quoted(words: Vec<String>) -> String {
    shlex::Quoter::new().allow_nul(true).join(words.iter().map(String::as_str)).expect("only a NUL could be refused")
}
