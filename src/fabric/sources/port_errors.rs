//! What `ibqueryerrors` prints: the counters that are not zero, for each port of a subnet.

use serde::{Deserialize, Serialize};

use super::{hexadecimal, pattern};

pub const LINK_DOWNED: &str = "LinkDownedCounter";
/// The counters that tell of a port's own cable, each with the value at which it sticks. Discards and waits tell of
/// congestion, and are left out.
const OF_THE_CABLE: [(&str, u64); 6] = [
    ("SymbolErrorCounter", 0xffff),
    ("PortRcvErrors", 0xffff),
    ("LinkErrorRecoveryCounter", 0xff),
    (LINK_DOWNED, 0xff),
    ("LocalLinkIntegrityErrors", 0xf),
    ("ExcessiveBufferOverrunErrors", 0xf),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortErrors {
    /// A switch's own, or that of an adapter's port.
    pub guid: u64,
    pub port: u8,
    pub counter: String,
    pub count: u64,
}

impl PortErrors {
    pub fn is_stuck(&self) -> bool {
        OF_THE_CABLE.contains(&(&self.counter, self.count))
    }
}

pub fn read(text: &str) -> Vec<PortErrors> {
    let (port_line, counter) = (pattern(r"^\s+GUID (0x\w+) port (\d+):(.*)"), pattern(r"\[(\w+) == (\d+)"));
    let mut errors = Vec::new();
    for line in text.lines().filter_map(|line| port_line.captures(line)) {
        let Some((guid, port)) = hexadecimal(&line[1]).zip(line[2].parse().ok()) else { continue };
        let counters =
            counter.captures_iter(&line[3]).filter(|it| OF_THE_CABLE.iter().any(|(name, _)| *name == &it[1]));
        errors.extend(
            counters
                .filter_map(|it| Some(PortErrors { guid, port, counter: it[1].into(), count: it[2].parse().ok()? })),
        );
    }
    errors
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cables_counters_are_read_and_sums_and_waits_are_not() {
        let errors = super::read(
            "Errors for 0xb1 \"leaf\"\n   GUID 0xb1 port ALL: [SymbolErrorCounter == 65535]\n   \
             GUID 0xb1 port 33: [SymbolErrorCounter == 65535] [PortXmitWait == 9 (9.000)] [LinkDownedCounter == 2]\n",
        );
        let read: Vec<_> = errors.iter().map(|it| (it.guid, it.port, &*it.counter, it.is_stuck())).collect();
        assert_eq!(read, [(0xb1, 33, "SymbolErrorCounter", true), (0xb1, 33, "LinkDownedCounter", false)]);
    }
}
