//! A NIC's port.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::left_out::LeftOut;
use super::netdev::Bond;
use super::sysfs::Folder;
use crate::verbs::{LinkLayer, PortAttributes, PortState};

/// A port, by sysfs and libibverbs together. Null is what neither tells.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Port {
    /// Counted from 1. A cluster's result of release 0.1.0 lacks it.
    #[serde(rename = "port", skip_serializing_if = "is_unknown")]
    pub number: u8,
    pub state: Option<PortState>,
    pub link_layer: Option<LinkLayer>,
    pub rate_gbps: Option<f64>,
    /// The active MTU in bytes.
    pub mtu: Option<u32>,
    /// Why it is not taken for a part of the fabric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_out: Option<LeftOut>,
    /// On InfiniBand.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lid: Option<u16>,
    /// On InfiniBand, the port's GUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// On Ethernet, the address at which other hosts reach it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(skip)]
    pub bond: Option<Bond>,
    /// All that libibverbs says of it, if that lists it. It is not saved.
    #[serde(skip)]
    pub verbs: Option<PortAttributes>,
}

fn is_unknown(number: &u8) -> bool {
    *number == 0
}

impl Port {
    pub(super) fn read(folder: &Folder) -> Option<Self> {
        // As in `4: ACTIVE`.
        let state = folder.text("state").and_then(|text| Some(text.split_once(": ")?.1.to_lowercase()));
        Some(Self {
            number: folder.name().parse().ok()?,
            state: state.map(|name| name.parse().unwrap_or(PortState::Unknown)),
            link_layer: folder.text("link_layer").map(|name| name.parse().unwrap_or(LinkLayer::Unknown)),
            rate_gbps: folder.quantity("rate"),
            lid: folder.number("lid").and_then(|lid| lid.try_into().ok()).filter(|lid| *lid != 0),
            ..Self::default()
        })
    }

    pub fn is_active(&self) -> bool {
        self.state == Some(PortState::Active)
    }

    pub fn is_infiniband(&self) -> bool {
        self.link_layer == Some(LinkLayer::InfiniBand)
    }

    pub fn is_efa(&self) -> bool {
        self.link_layer == Some(LinkLayer::Efa)
    }

    pub fn may_be_up(&self) -> bool {
        self.state.is_none() || self.is_active()
    }

    pub fn megabits(&self) -> Option<u64> {
        self.rate_gbps.map(|gbps| (gbps * 1e3) as u64)
    }
}
