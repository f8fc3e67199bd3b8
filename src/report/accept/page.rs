//! The page for sign-off.

use super::{Repair, caveats, heat_map, histogram, method, rails, remark, repairs, tally};
use crate::cluster::verdict::{Acceptance, Remark};
use crate::report::html::{escape, table};

/// A longer list would push the rest of the page out of sight, so its tail is folded.
const REPAIRS_IN_SIGHT: usize = 12;

pub fn write(result: &Acceptance) -> String {
    let (verdict, repairs) = (result.verdict.name(), repairs(result));
    let paragraphs = |class: &str, lines: Vec<String>| -> String {
        lines.iter().map(|line| format!("<p class=\"{class}\">{}</p>\n", escape(line))).collect()
    };
    [
        format!("<style>{}</style>\n", include_str!("page.css")),
        format!("<h1><span class=\"badge is-{verdict}\">{verdict}</span> {}</h1>\n", escape(&tally(result))),
        paragraphs("caveat", caveats(result)),
        format!("<h2>Repair list</h2>\n{}", repair_list(&repairs)),
        heat_map::write(result, &repairs),
        histogram::write(result),
        remarks("Differences between hosts", &result.differences),
        remarks("Notes", &result.notes),
        format!("<h2>Rails</h2>\n{}", table(&rails(result))),
        paragraphs("faint", method(result)),
        "<p class=\"sign\"><span>Accepted by</span><span>Date</span></p>\n".into(),
    ]
    .concat()
}

fn repair_list(repairs: &[Repair]) -> String {
    let rows: Vec<String> = repairs.iter().zip(1..).map(|(repair, number)| row(repair, number)).collect();
    let list = |rows: &[String]| {
        let head = ["#", "Status", "Host", "NIC", "Part", "Evidence and action"].map(|name| format!("<th>{name}</th>"));
        format!(
            "<div class=\"scroll\"><table class=\"repairs\"><tr>{}</tr>\n{}</table></div>\n",
            head.concat(),
            rows.concat()
        )
    };
    match rows.split_at_checked(REPAIRS_IN_SIGHT).filter(|(_, rest)| !rest.is_empty()) {
        _ if rows.is_empty() => "<p>Nothing to repair.</p>\n".into(),
        Some((first, rest)) => {
            format!("{}<details><summary>{} more</summary>{}</details>\n", list(first), rest.len(), list(rest))
        }
        None => list(&rows),
    }
}

fn row(repair: &Repair, number: usize) -> String {
    let finding = repair.finding;
    let text = |text: Option<String>| escape(&text.unwrap_or_default());
    format!(
        "<tr id=\"repair-{number}\"><td>{number}</td><td><span class=\"badge is-{status}\">{status}</span></td>\
         <td><b>{}</b></td><td>{}<br><span class=\"faint\">{}</span></td><td><b>{}</b></td>\
         <td>{}<br><span class=\"faint\">{}</span></td></tr>\n",
        text(repair.hosts()),
        text(repair.nic()),
        text(finding.pci.clone()),
        finding.part.name(),
        escape(&finding.evidence),
        escape(&finding.action),
        status = finding.status.name(),
    )
}

fn remarks(title: &str, remarks: &[Remark]) -> String {
    let items: String = remarks.iter().map(|item| format!("<li>{}</li>\n", escape(&remark(item)))).collect();
    if items.is_empty() { items } else { format!("<h2>{title}</h2>\n<ul>{items}</ul>\n") }
}
