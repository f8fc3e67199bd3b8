//! Hosts by rails. A few hosts get a table with figures; many get strips of small squares.

use std::collections::HashMap;

use super::Repair;
use crate::cluster::evidence::Host;
use crate::cluster::verdict::{Acceptance, Grade, NicVerdict, RailSummary};
use crate::plan::units::show_number;
use crate::report::html::escape;

const HOSTS_IN_A_TABLE: usize = 32;
const HOSTS_IN_A_STRIP: usize = 128;
const HOSTS_PER_LABEL: usize = 16;

struct Map<'a> {
    result: &'a Acceptance,
    nics: HashMap<(&'a str, &'a str), &'a NicVerdict>,
    /// By finding, its number in the repair list.
    numbers: HashMap<usize, usize>,
}

pub fn write(result: &Acceptance, repairs: &[Repair]) -> String {
    if result.nics.is_empty() {
        return String::new();
    }
    let nics = result.nics.iter().map(|nic| ((nic.host.as_str(), nic.rail.as_str()), nic)).collect();
    let numbers =
        repairs.iter().zip(1..).flat_map(|(repair, number)| repair.indices.iter().map(move |index| (*index, number)));
    let (map, hosts) = (Map { result, nics, numbers: numbers.collect() }, &result.evidence.hosts);
    let grid = match hosts.len() <= HOSTS_IN_A_TABLE {
        true => map.table(hosts),
        false => hosts.chunks(HOSTS_IN_A_STRIP).map(|hosts| map.strip(hosts)).collect(),
    };
    let keys = [
        ("is-pass", "pass"),
        ("is-low", "pass, over 2% under its rail's median"),
        ("is-warn", "warn"),
        ("is-fail", "fail"),
        ("is-untested", "untested"),
    ];
    let legend = keys.map(|(class, meaning)| format!("<i class=\"{class}\"></i>{meaning}")).concat();
    format!(
        "<h2>Hosts by rails</h2>\n<p class=\"legend faint\">Gb/s in each NIC's slower direction.{legend}</p>\n\
         <div class=\"scroll\">{grid}</div>\n"
    )
}

impl Map<'_> {
    fn table(&self, hosts: &[Host]) -> String {
        let rails = &self.result.rails;
        let head: String = rails.iter().map(|rail| format!("<th>{}</th>", escape(&rail.name))).collect();
        let row = |host: &Host| {
            let cells: String = rails.iter().map(|rail| format!("<td>{}</td>", self.cell(host, rail, true))).collect();
            format!("<tr><th>{}</th>{cells}</tr>\n", escape(&host.name))
        };
        format!("<table class=\"heat\"><tr><th></th>{head}</tr>\n{}</table>", hosts.iter().map(row).collect::<String>())
    }

    fn strip(&self, hosts: &[Host]) -> String {
        let labels: String =
            hosts.iter().step_by(HOSTS_PER_LABEL).map(|host| format!("<span>{}</span>", escape(&host.name))).collect();
        let row = |rail: &RailSummary| {
            let cells: String = hosts.iter().map(|host| self.cell(host, rail, false)).collect();
            format!("<div><b>{}</b>{cells}</div>\n", escape(&rail.name))
        };
        format!(
            "<div class=\"strip\"><div><b></b>{labels}</div>\n{}</div>\n",
            self.result.rails.iter().map(row).collect::<String>()
        )
    }

    fn cell(&self, host: &Host, rail: &RailSummary, is_roomy: bool) -> String {
        let Some(nic) = self.nics.get(&(host.name.as_str(), rail.name.as_str())) else { return "<a></a>".into() };
        let is_low = nic.gbps().zip(rail.median_gbps).is_some_and(|(gbps, median)| gbps < 0.98 * median);
        let class = if nic.status == Grade::Pass && is_low { "low" } else { nic.status.name() };
        let (figure, part) =
            (nic.gbps().map(show_number), self.result.finding_of(nic).map(|finding| finding.part.name()));
        let words: Vec<&str> = figure.as_deref().into_iter().chain(part).collect();
        let words = if words.is_empty() { nic.status.name().into() } else { words.join(" · ") };
        let number = nic.finding.and_then(|index| self.numbers.get(&index));
        let link = number.map_or(String::new(), |number| format!(" href=\"#repair-{number}\""));
        let title = escape(&format!("{} {}: {words}", nic.host, nic.nic));
        format!("<a class=\"is-{class}\"{link} title=\"{title}\">{}</a>", if is_roomy { &words } else { "" })
    }
}
