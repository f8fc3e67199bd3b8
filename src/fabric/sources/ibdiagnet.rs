//! ibdiagnet's `db_csv`: tables of CSV, each between `START_NAME` and `END_NAME`.

use std::collections::HashMap;

use super::numbered;
use crate::fabric::subnet::{Adapter, NodePort, Subnet, show_guid};
use crate::machine::sysfs::parse_number;

const SWITCH: u64 = 2;

pub fn read(text: &str, subnet: &mut Subnet) -> Result<(), String> {
    let mut nodes = HashMap::new();
    for (line, [description, kind, guid]) in table(text, "NODES", ["NodeDesc", "NodeType", "NodeGUID"])? {
        let guid = number(line, &guid)?;
        if number::<u64>(line, &kind)? == SWITCH {
            subnet.switches.insert(guid, description.clone());
        }
        nodes.insert(guid, description);
    }
    let mut rates: HashMap<NodePort, Option<f64>> = HashMap::new();
    let columns = ["NodeGuid", "PortGuid", "PortNum", "LID", "LinkWidthActv", "LinkSpeedActv"];
    for (line, [guid, port_guid, port, lid, width, speed]) in table(text, "PORTS", columns)? {
        let port: NodePort = (number(line, &guid)?, number(line, &port)?);
        rates.insert(port, gbps(&width, &speed));
        if let Some(description) = nodes.get(&port.0).filter(|_| !subnet.switches.contains_key(&port.0)) {
            let (port_guid, lid) = (number(line, &port_guid)?, number(line, &lid).unwrap_or(0));
            subnet.adapters.insert(port, Adapter { port_guid, lid, description: description.clone(), line });
        }
    }
    for (line, [a, a_port, b, b_port]) in table(text, "LINKS", ["NodeGuid1", "PortNum1", "NodeGuid2", "PortNum2"])? {
        let (a, b): (NodePort, NodePort) =
            ((number(line, &a)?, number(line, &a_port)?), (number(line, &b)?, number(line, &b_port)?));
        if let Some((guid, _)) = [a, b].into_iter().find(|(guid, _)| !nodes.contains_key(guid)) {
            return Err(format!("line {line}: {} is not among the NODES", show_guid(guid)));
        }
        subnet.connect(a, b, rates.get(&a).copied().flatten()).map_err(|why| format!("line {line}: {why}"))?;
    }
    Ok(())
}

fn number<T: TryFrom<u64>>(line: usize, cell: &str) -> Result<T, String> {
    parse_number(cell)
        .and_then(|it| it.try_into().ok())
        .ok_or(format!("line {line}: {cell:?} is not a number that fits there"))
}

/// The extended speeds of PortInfo stand in the second byte.
fn gbps(width: &str, speed: &str) -> Option<f64> {
    let of = |codes: &[(u64, f64)], cell: &str| {
        codes.iter().find(|(code, _)| Some(*code) == parse_number(cell)).map(|it| it.1)
    };
    let lanes = of(&[(1, 1.0), (2, 4.0), (4, 8.0), (8, 12.0), (16, 2.0)], width)?;
    Some(
        lanes
            * of(&[(1, 2.5), (2, 5.0), (4, 10.0), (0x100, 14.0), (0x200, 25.0), (0x400, 50.0), (0x800, 100.0)], speed)?,
    )
}

/// These `columns` of each row of one table, with its line.
fn table<const N: usize>(text: &str, name: &str, columns: [&str; N]) -> Result<Vec<(usize, [String; N])>, String> {
    let (start, end) = (format!("START_{name}"), format!("END_{name}"));
    let mut lines = numbered(text).skip_while(|(_, line)| *line != start).skip(1).filter(|(_, line)| !line.is_empty());
    let (Some((header_line, header)), true) = (lines.next(), numbered(text).any(|(_, line)| line == end)) else {
        return Err(format!("line {}: it ends without {end}, so it is cut short", numbered(text).count()));
    };
    let place = |column: &str| {
        let place = header.split(',').position(|name| name.trim().eq_ignore_ascii_case(column));
        place.ok_or(format!("line {header_line}: the table {name} has no column {column}"))
    };
    let places: Vec<usize> = columns.into_iter().map(place).collect::<Result<_, _>>()?;
    let mut rows = Vec::new();
    for (number, line) in lines.take_while(|(_, line)| *line != end) {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).buffer_capacity(256).from_reader(line.as_bytes());
        let cells = reader.records().next().and_then(Result::ok).unwrap_or_default();
        if places.iter().any(|place| *place >= cells.len()) {
            return Err(format!("line {number}: it is cut short"));
        }
        rows.push((number, std::array::from_fn(|column| cells[places[column]].trim().to_owned())));
    }
    Ok(rows)
}
