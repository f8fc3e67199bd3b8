//! A port's error, retransmit and congestion counters.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::netdev;
use super::nic::Nic;
use super::physical::dcb;
use super::sysfs::{Folder, Sysfs};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Counters {
    pub rose: Vec<Rise>,
    /// Counters that could not be read, are stuck at their maximum, or were reset meanwhile.
    pub unknown: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rise {
    pub name: String,
    pub class: Class,
    pub by: u64,
    /// For resends that are part of a transport's normal working, as on EFA: the packets that were sent meanwhile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub of: Option<u64>,
}

impl Rise {
    pub fn is_routine(&self) -> bool {
        self.of.is_some_and(|sent| is_routine(self.by, sent))
    }
}

/// As in "symbol_error +3, link_downed +1".
pub fn show_rises(rises: &[Rise]) -> String {
    let of = |rise: &Rise| rise.of.map_or(String::new(), |sent| format!(" of {sent} sent"));
    Vec::from_iter(rises.iter().map(|rise| format!("{} +{}{}", rise.name, rise.by, of(rise)))).join(", ")
}

/// No limit is published. Under a thousandth, resends cost no bandwidth that a run could measure.
pub fn is_routine(resent: u64, sent: u64) -> bool {
    resent.saturating_mul(1000) < sent
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// Symbol and CRC errors and link flaps, which belong to this port's own cable.
    Link,
    /// Errors on the NIC's PCIe link.
    Pcie,
    /// Any other error or drop.
    Error,
    /// Packets lost or sent again anywhere on the path: both ends count them.
    Retransmit,
    Congestion,
    /// A send found no receive, which is the receiving program's doing and not the network's.
    Receiver,
}

/// Names differ from one driver to the next, so a counter is known by a part of its name. The first match counts.
const CLASSES: [(Class, &[&str]); 7] = [
    (Class::Receiver, &["rnr", "of_buf"]),
    (Class::Error, &["icrc", "invalid_request"]),
    (Class::Link, &["symbol_err", "link_down", "link_error", "link_integrity", "port_rcv_errors", "carrier", "crc"]),
    (Class::Pcie, &["aer_"]),
    (Class::Congestion, &["cnp", "ecn", "xmit_wait", "pause", "slow_restart"]),
    (
        Class::Retransmit,
        &[
            "seq",
            "retrans",
            "retx",
            "retry",
            "retries",
            "timeout",
            "dup",
            "oos",
            "nak",
            "missing_resp",
            "unresponsive",
            "impaired",
        ],
    ),
    (Class::Error, &["_err", "err_", "error", "drop", "discard"]),
];

/// The one counter of the link that every interface has. It says nothing of bit errors.
pub const CARRIER: &str = "carrier_changes";
pub const CORRECTED_PCIE_ERRORS: &str = "aer_dev_correctable";

/// EFA's resends, and the packets that they are a share of.
pub const SRD_RESENDS: &str = "retrans_pkts";
pub const SRD_PACKETS: &str = "tx_pkts";
/// They rise with those resends, and say no more.
const SRD_ROUTINE: [&str; 2] = ["retrans_bytes", "retrans_timeout_events"];

pub fn class_of(name: &str) -> Option<Class> {
    let name = name.to_lowercase();
    CLASSES.iter().find(|(_, parts)| parts.iter().any(|part| name.contains(part))).map(|(class, _)| *class)
}

/// Whether a link counter counts packets that arrived damaged. Those may have been damaged on an earlier link.
pub fn counts_damaged_packets(name: &str) -> bool {
    let name = name.to_lowercase();
    ["rcv_errors", "crc"].iter().any(|part| name.contains(part))
}

/// Whether a link counter counts the times that the link went down.
pub fn counts_flaps(name: &str) -> bool {
    ["link_down", CARRIER].iter().any(|part| name.contains(part))
}

/// InfiniBand's own counters are narrow, and stay at their maximum.
fn is_stuck(name: &str, value: u64) -> bool {
    let bits = match name {
        "local_link_integrity_errors" | "excessive_buffer_overrun_errors" => 4,
        "link_error_recovery" | "link_downed" | "port_xmit_constraint_errors" | "port_rcv_constraint_errors" => 8,
        "port_xmit_wait" => 32,
        _ => 16,
    };
    value == (1 << bits) - 1
}

/// Such a file has a line for each kind of PCIe error, and then one like `TOTAL_ERR_COR 3`.
pub fn aer_total(function: &Folder, name: &str) -> Option<u64> {
    function.text(name)?.lines().find(|line| line.starts_with("TOTAL_"))?.rsplit(' ').next()?.parse().ok()
}

/// The counters of one port at one time. `None` could not be read.
#[derive(Clone, Debug, Default)]
pub struct Snapshot(pub BTreeMap<String, Option<u64>>);

impl Snapshot {
    pub fn read(sysfs: &Sysfs, nic: &Nic, port: u8) -> Self {
        let mut values = BTreeMap::new();
        let is_efa = nic.port(port).is_some_and(|port| port.is_efa());
        let is_kept = |name: &String| match name.as_str() {
            SRD_PACKETS => is_efa,
            name => class_of(name).is_some() && !(is_efa && SRD_ROUTINE.contains(&name)),
        };
        for (list, narrow) in [("counters", true), ("hw_counters", false)] {
            let folder = nic.port_folder(port).join(list);
            for name in folder.children().map(|file| file.name()).filter(is_kept) {
                let value = folder.number(&name).filter(|value| !(narrow && is_stuck(&name, *value)));
                values.insert(name, value);
            }
        }
        // Most RoCE drivers count a cable's errors only on the interface, and a bond's on each member.
        let bond = nic.port(port).and_then(|port| port.bond.as_ref());
        let interfaces: Vec<(String, String)> = match bond {
            Some(bond) => bond.members.iter().map(|it| (it.name.clone(), format!(" of {}", it.name))).collect(),
            None => Vec::from_iter(nic.own_interface(port).or(nic.interface(port)).map(|name| (name, String::new()))),
        };
        for (interface, suffix) in interfaces {
            let folder = netdev::folder(sysfs, &interface);
            let pauses = sysfs.is_live().then(|| dcb::pauses(&netdev::physical(sysfs, &interface))).flatten();
            for (way, count) in ["sent", "received"].iter().zip(pauses.into_iter().flatten()) {
                values.insert(format!("pfc_pauses_{way}{suffix}"), Some(count));
            }
            for (name, list) in [(CARRIER, folder.clone()), ("rx_crc_errors", folder.join("statistics"))] {
                if list.join(name).exists() {
                    values.insert(format!("{name}{suffix}"), list.number(name));
                }
            }
        }
        for name in [CORRECTED_PCIE_ERRORS, "aer_dev_nonfatal", "aer_dev_fatal"] {
            if let Some(function) = nic.function.as_ref().filter(|function| function.folder.join(name).exists()) {
                values.insert(name.into(), aer_total(&function.folder, name));
            }
        }
        Self(values)
    }

    /// `None` when the port has no counters.
    pub fn since(&self, earlier: &Snapshot) -> Option<Counters> {
        let mut counters = Counters::default();
        let rise = |name: &str| (*self.0.get(name)?)?.checked_sub((*earlier.0.get(name)?)?);
        for name in earlier.0.keys().filter(|name| *name != SRD_PACKETS) {
            match (rise(name), class_of(name)) {
                (Some(0), _) => {}
                (Some(by), Some(class)) => {
                    let of = rise(SRD_PACKETS).filter(|_| name == SRD_RESENDS);
                    counters.rose.push(Rise { name: name.clone(), class, by, of });
                }
                _ => counters.unknown.push(name.clone()),
            }
        }
        counters.rose.sort_by_key(|rise| rise.class);
        (!earlier.0.is_empty()).then_some(counters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_drivers_names_are_known_and_volume_is_not_trouble() {
        let named = [
            (Some(Class::Link), "symbol_error port_rcv_errors link_downed rx_crc_errors_phy"),
            (Some(Class::Retransmit), "packet_seq_err to_retransmits resp_rx_outouf_seq oos_drop_count"),
            (Some(Class::Retransmit), "req_transport_retries_exceeded missing_resp"),
            (Some(Class::Retransmit), "retrans_pkts unresponsive_remote_events impaired_remote_conn_events"),
            (Some(Class::Error), "rx_drops rdma_read_wr_err rdma_write_wr_err"),
            (None, "tx_pkts rx_bytes send_wrs rdma_read_resp_bytes rdma_write_recv_bytes"),
            (Some(Class::Error), "res_tx_pci_err res_rx_pci_err req_remote_invalid_request"),
            (Some(Class::Receiver), "out_of_buffer rnr_nak_retry_err resp_rx_outof_buf"),
            (Some(Class::Congestion), "np_cnp_sent rx_rdma_ecn_pkts port_xmit_wait roce_slow_restart_cnps"),
            (Some(Class::Error), "rx_icrc_encapsulated req_cqe_error port_xmit_discards VL15_dropped"),
            (None, "lifespan port_xmit_data rx_write_requests sent_pkts ack_deferred"),
        ];
        for (class, names) in named {
            names.split(' ').for_each(|name| assert_eq!(class_of(name), class, "{name}"));
        }
    }

    #[test]
    fn srds_resends_are_a_share_of_what_was_sent() {
        let snapshot =
            |resent, sent| Snapshot([(SRD_RESENDS.into(), Some(resent)), (SRD_PACKETS.into(), Some(sent))].into());
        let rise = |resent| snapshot(resent, 1_000_100).since(&snapshot(0, 100)).unwrap().rose;
        assert!(matches!(&rise(900)[..], [only] if only.of == Some(1_000_000) && only.is_routine()));
        assert!(!rise(20_000)[0].is_routine());
    }

    #[test]
    fn unreadable_and_reset_are_not_zero() {
        let snapshot = |values: [Option<u64>; 4]| {
            Snapshot(["a_err", "b_err", "c_err", "d_err"].map(String::from).into_iter().zip(values).collect())
        };
        let counters =
            snapshot([Some(9), Some(5), None, Some(0)]).since(&snapshot([Some(2), Some(5), Some(1), Some(3)])).unwrap();
        assert_eq!(counters.rose, [Rise { name: "a_err".into(), class: Class::Error, by: 7, of: None }]);
        assert_eq!(counters.unknown, ["c_err", "d_err"]);
        assert_eq!(Snapshot::default().since(&Snapshot::default()), None);
    }
}
