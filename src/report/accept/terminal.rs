//! For a terminal: the repair list first, and the verdict last, where the eye comes to rest.

use base::text::printable;
use judge::verdict::Acceptance;

use super::repairs::{Repair, labels, repairs};
use super::summary::{caveats, dips, method, omission, rails, remark, sources, tally};
use crate::report::table;

pub fn write(result: &Acceptance) -> String {
    let repairs: Vec<String> = repairs(result).iter().flat_map(entry).collect();
    let section = |title: &str, lines: Vec<String>| match lines.is_empty() {
        true => String::new(),
        false => {
            format!("{title}\n{}\n", lines.iter().map(|line| format!("  {}\n", printable(line))).collect::<String>())
        }
    };
    let closing = method(result).into_iter().chain(caveats(result));
    let verdict = format!("Verdict: {}. {}.", result.verdict.to_string().to_uppercase(), tally(result));
    [
        if repairs.is_empty() { "Nothing to repair.\n\n".into() } else { section("Repair list", repairs) },
        section("Not checked", result.not_checked.iter().map(omission).collect()),
        section("Dips in the soak", dips(result)),
        section("Differences between hosts", result.differences.iter().map(remark).collect()),
        section("Notes", result.notes.iter().map(remark).collect()),
        section("The fabric", sources(result)),
        if result.rails.is_empty() { String::new() } else { table::write(&rails(result)) + "\n" },
        closing.chain([verdict]).map(|line| printable(&line) + "\n").collect(),
    ]
    .concat()
}

fn entry(repair: &Repair) -> Vec<String> {
    let Repair { number, finding, .. } = repair;
    let place = repair.place();
    let place = if place.is_empty() { "all rails".into() } else { place.join(" ") };
    let indent = " ".repeat(number.to_string().len() + 2);
    let title = format!("{number}. {} {place}: {}", finding.status.to_string().to_uppercase(), finding.part);
    let lines = [Some(finding.evidence.clone()), labels(finding), repair.particulars(), Some(finding.action.clone())];
    [title].into_iter().chain(lines.into_iter().flatten().map(|line| format!("{indent}{line}"))).collect()
}
