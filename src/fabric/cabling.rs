//! A cabling plan, as a spreadsheet saves it.

use std::collections::{BTreeMap, HashMap};

use regex_lite::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const COLUMNS: [&str; 4] = ["host", "nic", "switch", "port"];

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlannedCable {
    /// Of the file.
    pub line: u64,
    pub host: String,
    /// An RDMA device, a network interface or a PCI address. Null stands for any of the host's.
    pub nic: Option<String>,
    pub switch: Option<String>,
    pub port: Option<String>,
    /// The plan's other columns.
    pub labels: BTreeMap<String, String>,
}

/// An error names its line.
pub fn read(text: &str) -> Result<Vec<PlannedCable>, String> {
    if text.starts_with("PK\u{3}\u{4}") {
        return Err("it is a workbook; save it as CSV UTF-8".into());
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if let Some(index) = text.lines().position(|line| line.contains(['\u{fffd}', '\0'])) {
        return Err(format!("line {}: it is not UTF-8; save it as CSV UTF-8", index + 1));
    }
    let mut rows = rows(&text)?.into_iter();
    let (line, header) = rows.next().ok_or("it is empty")?;
    let header = Header::new(header).map_err(|why| format!("line {line}: {why}"))?;
    // Excel turns a split port such as 1/2 into a date.
    let date = Regex::new(r"^(\d+[-. ]+[A-Za-z]{3}|(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)-\d+|\d+[-./]\d+[-./]\d{4}|\d{4}-\d+-\d+.*)$").expect("the pattern is sound");
    let cable = |(line, cells)| header.cable(line, cells, &date).map_err(|why| format!("line {line}: {why}"));
    let plan: Vec<PlannedCable> = rows.map(cable).collect::<Result<_, _>>()?;
    if plan.is_empty() {
        return Err(format!("line {line}: no row follows the header"));
    }
    check_for_contradictions(&plan).map(|()| plan)
}

/// The rows that hold anything, each with its line.
fn rows(text: &str) -> Result<Vec<(u64, Vec<String>)>, String> {
    // Where the comma is the decimal sign, spreadsheets separate cells with semicolons.
    let header = text.lines().find(|line| line.to_lowercase().contains("host")).unwrap_or_default();
    let delimiter = [b'\t', b';', b','].into_iter().max_by_key(|it| header.bytes().filter(|byte| byte == it).count());
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(delimiter.unwrap_or(b',')).has_headers(false).flexible(true);
    let mut rows = Vec::new();
    for record in reader.from_reader(text.as_bytes()).records() {
        let record = record.map_err(|error| error.to_string())?;
        let at = record.position().expect("a reader sets it");
        let blank_lines = text[at.byte() as usize..].bytes().take_while(|byte| *byte == b'\n').count();
        let line = at.line() + blank_lines as u64;
        let cells: Vec<String> = record.iter().map(|cell| cell.trim().to_owned()).collect();
        let is_preamble = rows.is_empty() && (cells[0].starts_with("sep=") || cells[0].starts_with('#'));
        if !is_preamble && cells.iter().any(|cell| !cell.is_empty()) {
            rows.push((line, cells));
        }
    }
    match rows.last() {
        Some((line, _)) if text.matches('"').count() % 2 == 1 => Err(format!("line {line}: a quote is never closed")),
        _ => Ok(rows),
    }
}

struct Header {
    names: Vec<String>,
    /// Where each of [`COLUMNS`] stands.
    places: [Option<usize>; 4],
}

impl Header {
    fn new(names: Vec<String>) -> Result<Self, String> {
        let mut seen = std::collections::HashSet::new();
        if let Some(twice) = names.iter().find(|name| !name.is_empty() && !seen.insert(name.to_lowercase())) {
            return Err(format!("two columns are called {twice:?}"));
        }
        let places = COLUMNS.map(|column| names.iter().position(|name| name.eq_ignore_ascii_case(column)));
        match places[0] {
            Some(_) => Ok(Self { names, places }),
            None => {
                Err("no column is called host; the first row names the columns: host, and any of nic, switch and port"
                    .into())
            }
        }
    }

    fn cable(&self, line: u64, cells: Vec<String>, date: &Regex) -> Result<PlannedCable, String> {
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if cells.len() < named {
            return Err(format!("it has {} of the {named} columns, so it is cut short", cells.len()));
        }
        if cells
            .iter()
            .enumerate()
            .any(|(place, cell)| !cell.is_empty() && self.names.get(place).is_none_or(String::is_empty))
        {
            return Err(
                "it has a cell under no column's name; name the column, or quote a cell that holds the separator"
                    .into(),
            );
        }
        let [host, nic, switch, port] =
            self.places.map(|place| Some(cells[place?].clone()).filter(|cell| !cell.is_empty()));
        if let Some(port) = port.as_ref().filter(|port| date.is_match(port)) {
            return Err(format!(
                "the port {port:?} has been turned into a date; format that column as text, and type it again"
            ));
        }
        let others = self.names.iter().zip(cells).enumerate().filter(|(place, _)| !self.places.contains(&Some(*place)));
        let labels =
            others.filter(|(_, (_, cell))| !cell.is_empty()).map(|(_, (name, cell))| (name.clone(), cell)).collect();
        let host = host.ok_or("it has no host; if cells are merged, fill the host in on each row")?;
        Ok(PlannedCable { line, host, nic, switch, port, labels })
    }
}

fn check_for_contradictions(plan: &[PlannedCable]) -> Result<(), String> {
    let (mut by_nic, mut by_port) = (HashMap::new(), HashMap::new());
    for cable in plan {
        let lower = |cell: &Option<String>| cell.as_ref().map(|cell| cell.to_lowercase());
        let (nic, port) = ((host_key(&cable.host), lower(&cable.nic)), (lower(&cable.switch), lower(&cable.port)));
        let line = cable.line;
        if cable.nic.is_some() {
            let (first, planned) = by_nic.entry(nic.clone()).or_insert((line, port.clone()));
            if *planned != port {
                return Err(format!("line {line}: line {first} has the same NIC on another switch or port"));
            }
        }
        if cable.switch.is_some() && cable.port.is_some() {
            let (first, planned) = by_port.entry(port).or_insert((line, nic.clone()));
            if *planned != nic {
                return Err(format!("line {line}: line {first} has another NIC on the same switch port"));
            }
        }
    }
    Ok(())
}

/// What two spellings of one host or switch have in common: the name without user, domain or case.
pub fn host_key(name: &str) -> String {
    let name = name.rsplit('@').next().unwrap_or(name);
    let is_address = name.parse::<std::net::IpAddr>().is_ok();
    name.split('.').next().filter(|_| !is_address).unwrap_or(name).to_lowercase()
}

/// A managed InfiniBand switch describes itself as in `MF0;leaf01:MQM9700/U1`.
pub fn is_same_switch(planned: &str, seen: &str) -> bool {
    let short = seen.split_once(';').and_then(|(_, rest)| rest.split(':').next()).unwrap_or(seen);
    let without_domain = |whole: &str, name: &str| {
        whole
            .to_lowercase()
            .strip_prefix(&name.to_lowercase())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    [seen, short].iter().any(|seen| without_domain(seen, planned) || without_domain(planned, seen))
}

/// `7`, `07`, `7.0` and `swp7` are one port, and so are `Eth1/7` and `Ethernet1/7`.
pub fn is_same_port(planned: &str, seen: &str) -> bool {
    let numbers = |port: &str| -> Vec<u64> {
        let whole = port.strip_suffix(".0").or(port.strip_suffix(",0")).unwrap_or(port);
        whole.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
    };
    planned.eq_ignore_ascii_case(seen) || !numbers(seen).is_empty() && numbers(planned) == numbers(seen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_reads_alike_however_it_was_saved() {
        for text in [
            "host,nic,switch,port,Rack\nn1,mlx5_0,leaf1,7,\"A,1\"\n",
            "sep=;\r\n Host ;NIC;Switch;Port;Rack;;\r\n;;;;;;\r\nn1 ;mlx5_0;leaf1;7;A,1;;",
            "\nRack\tport\thost\tswitch\tnic\rA,1\t7\tn1\tleaf1\tmlx5_0\r\r",
        ] {
            let [cable] = &read(text).unwrap()[..] else { panic!("{text:?}") };
            let cells = [&cable.nic, &cable.switch, &cable.port].map(|cell| cell.as_deref().unwrap());
            assert_eq!((&*cable.host, cells), ("n1", ["mlx5_0", "leaf1", "7"]));
            assert_eq!(cable.labels, BTreeMap::from([("Rack".into(), "A,1".into())]));
        }
    }

    #[test]
    fn a_bad_plan_is_refused_with_its_line() {
        for (rows, message) in [
            ("n1,a,leaf1,1\n\nn2,a,le", "line 4: it has 3 of the 4 columns"),
            ("n1,a,leaf1,1\nn1,a,leaf1,2", "line 3: line 2 has the same NIC"),
            ("n1,a,leaf1,1\nn2,a,LEAF1,1", "line 3: line 2 has another NIC"),
            ("n1,a,leaf1,2-Jan", "line 2: the port \"2-Jan\" has been turned into a date"),
            ("n1,a,leaf1,1\n,b,leaf2,1", "line 3: it has no host"),
            ("n1,a,leaf1,1,A1", "line 2: it has a cell under no column's name"),
            ("n1,a,leaf1,\"1\nn2,a,leaf1,2", "line 2: a quote is never closed"),
            ("n1,a,B\u{fffd}ro,1", "line 2: it is not UTF-8"),
            ("", "line 1: no row follows"),
        ] {
            let error = read(&format!("host,nic,switch,port\n{rows}")).unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
        assert!(read("node,port\nn1,1").unwrap_err().starts_with("line 1: no column is called host"));
    }

    #[test]
    fn names_match_across_their_spellings_and_no_further() {
        assert!(is_same_switch("leaf01", "MF0;leaf01:MQM9700/U1") && is_same_switch("Leaf01", "leaf01.example.net"));
        assert!(!is_same_switch("leaf1", "leaf10") && !is_same_switch("leaf.1", "leaf.2"));
        assert!(is_same_port("7", "swp7") && is_same_port("7.0", "7") && is_same_port("Eth1/7", "Ethernet1/7"));
        assert!(!is_same_port("7", "swp7s0") && !is_same_port("1/7", "7/1") && !is_same_port("left", "right"));
    }
}
