//! What a counter counts. Apart from the exceptions of [`crate::drivers`], only this table interprets a counter's name.

use base::words::words;

words! {
    /// Where to look for the cause.
    Class {
        /// Symbol and CRC errors and link flaps, which belong to this port's own cable.
        Link,
        /// Errors on the NIC's PCIe link.
        Pcie,
        /// Any other error or drop.
        Error,
        /// Packets lost or retransmitted anywhere on the path: both ends count them.
        Retransmit,
        Congestion,
        /// A send found no receive, which is the receiving program's doing and not the network's.
        Receiver,
    }

    /// What a counter counts, whatever its driver calls it.
    Meaning {
        /// The link went down.
        LinkFlap,
        /// The network interface lost or regained its carrier. Every interface counts this link flap.
        CarrierChange,
        /// A packet arrived damaged. The damage may have been done on an earlier link.
        DamagedPacket,
        /// A symbol error, or another error that only this port's own cable can cause.
        LinkError,
        CorrectedPcieError,
        UncorrectedPcieError,
        /// Any other error or drop.
        OtherError,
        /// A retransmit, a timeout or a packet out of sequence.
        Retransmit,
        /// A retransmit of SRD, of which a healthy network has a few.
        SrdRetransmit,
        /// A PFC pause frame.
        Pause,
        /// An InfiniBand port had data to send and no credits.
        CreditWait,
        /// An ECN mark or a CNP.
        EcnMark,
        /// The NIC lowered its own rate after a loss.
        SlowRestart,
        /// A send found no receive posted.
        ReceiverNotReady,
    }
}

/// Drivers and InfiniBand's management tools name the same counter differently, so a counter is recognised by a part
/// of its name in lower case. The first match counts.
const NAMES: &[(Meaning, &[&str])] = &[
    (Meaning::ReceiverNotReady, &["rnr", "of_buf"]),
    (Meaning::OtherError, &["icrc", "invalid_request"]),
    (Meaning::LinkFlap, &["link_down", "linkdowned"]),
    (Meaning::CarrierChange, &["carrier_changes"]),
    (Meaning::DamagedPacket, &["port_rcv_errors", "portrcverrors", "crc"]),
    (Meaning::LinkError, &["symbol_err", "link_error", "link_integrity", "carrier"]),
    (Meaning::LinkError, &["symbolerror", "linkerror", "linkintegrity"]),
    (Meaning::CorrectedPcieError, &["aer_dev_correctable"]),
    (Meaning::UncorrectedPcieError, &["aer_"]),
    (Meaning::Pause, &["pause"]),
    (Meaning::CreditWait, &["xmit_wait"]),
    (Meaning::SlowRestart, &["slow_restart"]),
    (Meaning::EcnMark, &["cnp", "ecn"]),
    (Meaning::Retransmit, &["seq", "retrans", "retx", "retry", "retries", "timeout", "dup", "oos", "nak"]),
    (Meaning::Retransmit, &["missing_resp", "unresponsive", "impaired"]),
    (Meaning::OtherError, &["_err", "err_", "error", "drop", "discard"]),
];

impl Meaning {
    /// `None` for a counter that shows no trouble, such as one of bytes.
    pub fn of(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        NAMES.iter().find(|(_, parts)| parts.iter().any(|part| name.contains(part))).map(|(meaning, _)| *meaning)
    }

    pub fn class(self) -> Class {
        match self {
            Self::LinkFlap | Self::CarrierChange | Self::DamagedPacket | Self::LinkError => Class::Link,
            Self::CorrectedPcieError | Self::UncorrectedPcieError => Class::Pcie,
            Self::OtherError => Class::Error,
            Self::Retransmit | Self::SrdRetransmit => Class::Retransmit,
            Self::Pause | Self::CreditWait | Self::EcnMark | Self::SlowRestart => Class::Congestion,
            Self::ReceiverNotReady => Class::Receiver,
        }
    }

    pub fn is_flap(self) -> bool {
        matches!(self, Self::LinkFlap | Self::CarrierChange)
    }
}

/// The value at which one of InfiniBand's own counters stops, since they are narrow and do not wrap.
pub fn saturation(name: &str) -> u64 {
    let bits = match name {
        "local_link_integrity_errors" | "excessive_buffer_overrun_errors" => 4,
        "link_error_recovery" | "link_downed" | "port_xmit_constraint_errors" | "port_rcv_constraint_errors" => 8,
        "port_xmit_wait" => 32,
        _ => 16,
    };
    (1 << bits) - 1
}

#[cfg(test)]
mod tests {
    use super::Meaning::{self, *};

    #[test]
    fn each_drivers_names_are_known_and_volume_is_not_trouble() {
        let named = [
            (Some(LinkFlap), "link_downed LinkDownedCounter"),
            (Some(CarrierChange), "carrier_changes"),
            (Some(DamagedPacket), "port_rcv_errors rx_crc_errors_phy PortRcvErrors"),
            (Some(LinkError), "symbol_error link_error_recovery SymbolErrorCounter LocalLinkIntegrityErrors"),
            (Some(CorrectedPcieError), "aer_dev_correctable"),
            (Some(UncorrectedPcieError), "aer_dev_nonfatal aer_dev_fatal"),
            (Some(Retransmit), "packet_seq_err to_retransmits resp_rx_outouf_seq oos_drop_count"),
            (Some(Retransmit), "req_transport_retries_exceeded missing_resp"),
            (Some(Retransmit), "unresponsive_remote_events impaired_remote_conn_events"),
            (Some(OtherError), "rx_drops rdma_read_wr_err rdma_write_wr_err"),
            (Some(OtherError), "res_tx_pci_err res_rx_pci_err req_remote_invalid_request"),
            (Some(OtherError), "rx_icrc_encapsulated req_cqe_error port_xmit_discards VL15_dropped"),
            (Some(ReceiverNotReady), "out_of_buffer rnr_nak_retry_err resp_rx_outof_buf"),
            (Some(EcnMark), "np_cnp_sent rx_rdma_ecn_pkts"),
            (Some(Pause), "pfc_pauses_received"),
            (Some(CreditWait), "port_xmit_wait"),
            (Some(SlowRestart), "roce_slow_restart_cnps"),
            (None, "tx_pkts rx_bytes send_wrs rdma_read_resp_bytes rdma_write_recv_bytes"),
            (None, "lifespan port_xmit_data rx_write_requests sent_pkts ack_deferred"),
        ];
        for (meaning, names) in named {
            for name in names.split(' ') {
                assert_eq!(Meaning::of(name), meaning, "{name}");
            }
        }
    }
}
