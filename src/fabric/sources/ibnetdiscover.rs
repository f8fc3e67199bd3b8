//! What `ibnetdiscover` prints: a record for each node, with a line for each of its ports that is up.

use std::collections::HashSet;

use super::{hexadecimal, link_gbps, numbered, pattern};
use crate::fabric::subnet::{Adapter, NodePort, Subnet, show_guid};

pub fn read(text: &str, subnet: &mut Subnet) -> Result<(), String> {
    let record = pattern(r#"^(Switch|Ca|Rt)\s+\d+\s+"[SHR]-([0-9a-fA-F]+)"\s*#\s*"(.*)""#);
    let port_line = pattern(concat!(
        r#"^\[(\d+)\](?:\[ext \d+\])?(?:\(([0-9a-fA-F]+)\))?\s*"[SHR]-([0-9a-fA-F]+)"\[(\d+)\]"#,
        r#"[^#]*#\s*(?:lid (\d+))?.*"\s*lid \d+\s+(\S+?)x(\w+|\?+)"#
    ));
    let mut node: Option<(u64, bool, String)> = None;
    let mut listed: HashSet<NodePort> = HashSet::new();
    let mut far_ends: Vec<(usize, NodePort)> = Vec::new();
    for (number, line) in numbered(text) {
        let unreadable = || format!("line {number}: it is cut short, or is not as ibnetdiscover prints it");
        if ["Switch", "Ca", "Rt"].contains(&line.split_whitespace().next().unwrap_or_default()) {
            let found = record.captures(line).ok_or_else(unreadable)?;
            let (guid, is_switch) = (hexadecimal(&found[2]).ok_or_else(unreadable)?, &found[1] == "Switch");
            if is_switch {
                subnet.switches.insert(guid, found[3].trim().into());
            }
            node = Some((guid, is_switch, found[3].into()));
        } else if line.starts_with('[') {
            let (found, (guid, is_switch, description)) =
                port_line.captures(line).zip(node.as_ref()).ok_or_else(unreadable)?;
            let near = (*guid, found[1].parse().map_err(|_| unreadable())?);
            let far = hexadecimal(&found[3]).zip(found[4].parse().ok()).ok_or_else(unreadable)?;
            subnet
                .connect(near, far, link_gbps(&found[6], &found[7]))
                .map_err(|why| format!("line {number}: {why}"))?;
            if !is_switch {
                let port_guid = found.get(2).and_then(|guid| hexadecimal(guid.as_str())).ok_or_else(unreadable)?;
                let lid = found.get(5).and_then(|lid| lid.as_str().parse().ok()).unwrap_or(0);
                subnet
                    .adapters
                    .insert(near, Adapter { port_guid, lid, description: description.clone(), line: number });
            }
            listed.insert(near);
            far_ends.push((number, far));
        }
    }
    match far_ends.iter().find(|(_, far)| !listed.contains(far)) {
        Some((number, (guid, port))) => Err(format!(
            "line {number}: its cable leads to port {port} of {}, which no record lists, so the file is cut short",
            show_guid(*guid)
        )),
        None if listed.is_empty() => Err(format!("line {}: it ends before its first cable", numbered(text).count())),
        None => Ok(()),
    }
}
