//! `opensm-subnet.lst` and ibdiagnet's `.lst`: a line for each cable. Its numbers are all hexadecimal.

use std::collections::HashSet;

use super::{hexadecimal, link_gbps, numbered, pattern};
use crate::subnet::{Adapter, NodePort, Subnet, SubnetSwitch};

pub fn read(text: &str, subnet: &mut Subnet) -> Result<(), String> {
    let end = r"\{ *(\w+)(?:-SM)? [^{]*NodeGUID:(\w+) PortGUID:(\w+) [^{]*\{(.*?)\} LID:(\w+) PN:(\w+) *\}";
    let cable = pattern(&format!(r"^{end} *{end} *PHY=(\S+?)x? LOG=(\w+)(?: SPD=(\S+)|$)"));
    let mut listed: HashSet<NodePort> = HashSet::new();
    let mut far_ends = Vec::new();
    for (number, line) in numbered(text).filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
        let unreadable = || format!("line {number}: it is cut short, or is not a cable of a subnet's list");
        let found = cable.captures(line).ok_or_else(unreadable)?;
        let mut end = |first: usize| {
            let [guid, port_guid, lid, port] = [1, 2, 4, 5].map(|field| hexadecimal(&found[first + field]));
            let field =
                |name: &str| hexadecimal(line[found.get(first)?.start()..].split_once(name)?.1.split(' ').next()?);
            let (port, description) = ((guid?, u8::try_from(port?).ok()?), found[first + 3].trim().to_owned());
            if &found[first] == "SW" {
                let (device_id, ports) =
                    (field("DevID:").map(|id| if id > 0xffff { id >> 16 } else { id }), field("Ports:"));
                let ports = ports.and_then(|ports| ports.try_into().ok());
                subnet.switches.insert(port.0, SubnetSwitch { description, device_id, ports });
            } else {
                subnet.adapters.insert(
                    port,
                    Adapter { port_guid: port_guid?, lid: lid?.try_into().ok()?, description, line: number },
                );
            }
            Some(port)
        };
        let (near, far) = end(1).zip(end(7)).ok_or_else(unreadable)?;
        subnet
            .connect(near, far, found.get(15).and_then(|speed| link_gbps(&found[13], speed.as_str())))
            .map_err(|why| format!("line {number}: {why}"))?;
        listed.insert(near);
        far_ends.push((number, far));
    }
    // OpenSM lists each cable from both ends, and ibdiagnet from one.
    let (both_ways, one_way): (Vec<_>, Vec<_>) = far_ends.into_iter().partition(|(_, far)| listed.contains(far));
    match one_way.first().filter(|_| !both_ways.is_empty()) {
        Some((number, _)) => {
            Err(format!("line {number}: its cable is not listed from its other end, so the file is cut short"))
        }
        None => Ok(()),
    }
}
