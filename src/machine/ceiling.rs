//! The most that a path can carry.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pci::{Function, PcieLink};
use crate::verbs::path::PathEnd;
use crate::verbs::{GidType, LinkLayer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ceiling {
    /// Payload, in one direction.
    pub gbps: f64,
    /// What sets it.
    pub limit: String,
}

impl Ceiling {
    pub fn lowest(ceilings: impl IntoIterator<Item = Self>) -> Option<Self> {
        ceilings.into_iter().min_by(|a, b| a.gbps.total_cmp(&b.gbps))
    }

    /// A port's rate, less line coding and each packet's headers.
    pub fn of_port(side: &PathEnd, mtu: u32) -> Option<Self> {
        let rate = side.port.rate_gbps?;
        let ipv6 = side.address.ip.is_some_and(|ip| ip.is_ipv6());
        let (coding, headers) = match side.port.link_layer {
            // Up to QDR the rate is that of 8b/10b symbols, and FDR's of 64b/66b.
            LinkLayer::InfiniBand if rate <= 40.0 && rate != 25.0 => (0.8, 26.0),
            LinkLayer::InfiniBand if rate == 56.0 => (64.0 / 66.0, 26.0),
            LinkLayer::InfiniBand | LinkLayer::Unknown => (1.0, 26.0),
            // Preamble, gap, Ethernet and its CRC take 38 bytes, and the transport header and ICRC 16.
            LinkLayer::Ethernet if side.address.kind == GidType::RoceV1 => (1.0, 54.0 + 40.0),
            LinkLayer::Ethernet => (1.0, 54.0 + 8.0 + if ipv6 { 40.0 } else { 20.0 }),
        };
        let gbps = rate * coding * f64::from(mtu) / (f64::from(mtu) + headers);
        Some(Self { gbps, limit: format!("the port's {rate} Gb/s at MTU {mtu}") })
    }

    /// The narrowest link between a NIC and its memory: the host's, or a GPU's.
    pub fn of_pcie(nic: &Function, gpu: Option<&Function>) -> Option<Self> {
        let shared = &nic.bridges[..gpu.map_or(0, |gpu| gpu.shared_bridges(nic))];
        let sides = [(nic, false)].into_iter().chain(gpu.map(|gpu| (gpu, true)));
        let hops = sides.flat_map(|(function, idles)| function.hops().into_iter().map(move |hop| (hop, idles)));
        Self::lowest(hops.filter(|(hop, _)| !shared.contains(&hop.address)).filter_map(|(hop, idles)| {
            let trained = hop.trained?;
            // An idle GPU lowers its link's speed, and raises it again under load.
            let link = if idles { PcieLink { speed: hop.best.or(hop.own_best)?.speed, ..trained } } else { trained };
            Some(Self { gbps: link.gbps(), limit: format!("the PCIe link of {} at {link}", hop.address) })
        }))
    }
}
