//! What a switch says of itself over LLDP, from its frames or from lldpd.

use serde::{Deserialize, Serialize};
use serde_json::Value;

const ETHERNET_HEADER_BYTES: usize = 14;
const MAC_CHASSIS: u8 = 4;
const MAC_PORT: u8 = 3;
/// The bit of the system capabilities by which a host, or a NIC's firmware, says that it is no switch.
const STATION_ONLY: u8 = 0x80;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub chassis: String,
    pub name: Option<String>,
    pub port: String,
    /// How long it says that this holds, which is a few times the time between its frames.
    pub lifetime_seconds: u16,
}

/// `None` for a frame that is malformed, withdraws its sender, or is not a switch's.
pub fn from_frame(frame: &[u8]) -> Option<Neighbour> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_matches(['\0', ' ']).to_owned();
    let mac = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":");
    let mut rest = frame.get(ETHERNET_HEADER_BYTES..)?;
    let (mut neighbour, mut port_is_a_mac) = (Neighbour::default(), false);
    while let [high, low, after @ ..] = rest {
        let (value, after) = after.split_at_checked(usize::from(high & 1) << 8 | usize::from(*low))?;
        match (high >> 1, value) {
            (0, _) => break,
            (1, [MAC_CHASSIS, id @ ..]) => neighbour.chassis = mac(id),
            (1, [_, id @ ..]) => neighbour.chassis = text(id),
            (2, [MAC_PORT, id @ ..]) => (neighbour.port, port_is_a_mac) = (mac(id), true),
            (2, [_, id @ ..]) => neighbour.port = text(id),
            (3, [high, low]) => neighbour.lifetime_seconds = u16::from_be_bytes([*high, *low]),
            (4, [_, ..]) if port_is_a_mac => neighbour.port = text(value),
            (5, [_, ..]) => neighbour.name = Some(text(value)),
            (7, [_, _, 0, STATION_ONLY]) if neighbour.name.is_none() => return None,
            _ => {}
        }
        rest = after;
    }
    (neighbour.lifetime_seconds > 0 && !neighbour.chassis.is_empty() && !neighbour.port.is_empty()).then_some(neighbour)
}

/// Each interface's neighbours, from what `lldpcli -f json0 show neighbors` prints.
pub fn from_lldpcli(json: &str) -> Option<Vec<(String, Neighbour)>> {
    let all: Value = serde_json::from_str(json).ok()?;
    let neighbour = |entry: &Value| {
        let text = |pointer: &str| Some(entry.pointer(pointer)?.as_str()?.to_owned());
        let described = text("/port/0/descr/0/value").filter(|_| text("/port/0/id/0/type").as_deref() == Some("mac"));
        let neighbour = Neighbour {
            chassis: text("/chassis/0/id/0/value")?,
            name: text("/chassis/0/name/0/value"),
            port: described.or_else(|| text("/port/0/id/0/value"))?,
            lifetime_seconds: text("/port/0/ttl/0/value").and_then(|ttl| ttl.parse().ok()).unwrap_or(120),
        };
        Some((text("/name")?, neighbour))
    };
    Some(
        all.pointer("/lldp/0/interface")
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .filter_map(neighbour)
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(fields: &[(u8, &[u8])]) -> Vec<u8> {
        let field = |(kind, value): &(u8, &[u8])| [&[kind << 1, value.len() as u8], *value].concat();
        [0; ETHERNET_HEADER_BYTES].into_iter().chain(fields.iter().flat_map(field)).collect()
    }

    fn leaf(port: &str) -> Neighbour {
        Neighbour {
            chassis: "02:00:00:00:00:0a".into(),
            name: Some("leaf".into()),
            port: port.into(),
            lifetime_seconds: 120,
        }
    }

    #[test]
    fn a_port_goes_by_its_id_unless_that_is_a_mac() {
        let with = |port: &[u8], lifetime: u8| {
            frame(&[
                (1, &[4, 2, 0, 0, 0, 0, 10]),
                (2, port),
                (3, &[0, lifetime]),
                (4, b"Eth1/7"),
                (5, b"leaf"),
                (0, &[]),
            ])
        };
        assert_eq!(from_frame(&with(b"\x05swp7", 120)), Some(leaf("swp7")));
        assert_eq!(from_frame(&with(&[3, 2, 0, 0, 0, 0, 11], 120)), Some(leaf("Eth1/7")));
        assert_eq!(from_frame(&with(b"\x05swp7", 0)), None);
        assert_eq!(from_frame(&with(b"\x05swp7", 120)[..26]), None);
    }

    #[test]
    fn lldpd_gives_the_same() {
        let json = r#"{"lldp":[{"interface":[{"name":"eth2","chassis":[{"id":[{"type":"mac","value":"02:00:00:00:00:0a"}],
            "name":[{"value":"leaf"}]}],"port":[{"id":[{"type":"ifname","value":"swp7"}],"ttl":[{"value":"120"}]}]}]}]}"#;
        assert_eq!(from_lldpcli(json), Some(vec![("eth2".into(), leaf("swp7"))]));
        assert_eq!(from_lldpcli(r#"{"lldp":[{}]}"#), Some(vec![]));
    }
}
