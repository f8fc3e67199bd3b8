//! The program's types as they go over the wire. The names here are frozen, and those that they mirror are free to change.
//!
//! The words of flags, and the types of the JSON result, are frozen already and go as they are.
//! A server refuses a field of a plan that it does not know. So a new one is left out unless it was asked for, and
//! needs a [`Capability`](super::capability::Capability).

use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU64;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::measure::{payload, workers};
use crate::plan::{
    self, Class, Connect, Memory, NicChoice, Notify, Op, Post, QpType, Register, Test, TransportKind, Verify,
};
use crate::transport::rdma;
use crate::verbs::{self, LinkLayer, PortState, path};

/// Declares a struct of the wire, and its conversions from and to the program's own. A field that is added to that one
/// fails to compile until it is listed here. `lists` and `options` hold further types of the wire, and `local` fields
/// are not sent.
macro_rules! mirror {
    ($(
        $(#[$about:meta])*
        $name:ident = $own:path { $($(#[$how:meta])* $field:ident: $kind:ty),* $(,)? }
        $(lists { $($list:ident: $item:ty),+ })?
        $(options { $($option:ident: $some:ty),+ })?
        $(local { $($local:ident),+ })?;
    )+) => {$(
        #[derive(Debug, Serialize, Deserialize)]
        $(#[$about])*
        pub struct $name {
            $($(#[$how])* $field: $kind,)*
            $($($list: Vec<$item>,)+)?
            $($($option: Option<$some>,)+)?
        }

        impl From<$own> for $name {
            fn from(own: $own) -> Self {
                Self {
                    $($field: own.$field.into(),)*
                    $($($list: own.$list.into_iter().map(Into::into).collect(),)+)?
                    $($($option: own.$option.map(Into::into),)+)?
                }
            }
        }

        impl From<$name> for $own {
            fn from(wire: $name) -> Self {
                Self {
                    $($field: wire.$field.into(),)*
                    $($($list: wire.$list.into_iter().map(Into::into).collect(),)+)?
                    $($($option: wire.$option.map(Into::into),)+)?
                    $($($local: Default::default(),)+)?
                }
            }
        }
    )+};
}

/// The same for an enum.
macro_rules! mirror_enum {
    ($($name:ident = $module:ident::$own:ident { $($variant:ident $(($value:ident: $kind:ty))?),+ };)+) => {$(
        #[derive(Debug, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($variant $(($kind))?),+ }

        impl From<$module::$own> for $name {
            fn from(own: $module::$own) -> Self {
                match own { $($module::$own::$variant $(($value))? => Self::$variant $(($value))?),+ }
            }
        }

        impl From<$name> for $module::$own {
            fn from(wire: $name) -> Self {
                match wire { $($name::$variant $(($value))? => Self::$variant $(($value))?),+ }
            }
        }
    )+};
}

mirror_enum! {
    Length = plan::Length { Time(time: Duration), Count(count: u64) };
    GidType = verbs::GidType { Ib, RoceV1, RoceV2 };
}

mirror! {
    #[serde(deny_unknown_fields)]
    PathOptions = plan::PathOptions {
        transport: TransportKind,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        qp_type: Option<QpType>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        post: Option<Post>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        events: bool,
        connect: Option<Connect>,
        mtu: Option<u32>,
        traffic_class: Option<u8>,
        service_level: Option<u8>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        flow_labels: Vec<u32>,
        relaxed_ordering: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ack_timeout: Option<Duration>,
        timeout: Duration,
    };

    #[serde(deny_unknown_fields)]
    Placement = plan::Placement {
        memory: Option<Memory>,
        pool: Option<String>,
        nic: Option<NicChoice>,
        gid_index: Option<u8>,
        pkey_index: Option<u16>,
        cpus: Vec<usize>,
        huge_pages: bool,
        register: Option<Register>,
    } local { pcie_mapping, data_direct, registers_as_told };

    #[serde(deny_unknown_fields)]
    RowPlan = plan::RowPlan {
        op: Op,
        test: Test,
        size: u64,
        length: Length,
        qps: u32,
        threads: u32,
        bidir: bool,
        notify: Option<Notify>,
        verify: Verify,
        tuning: Tuning,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        min_dip: Option<Duration>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rate: Option<f64>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        blocks: Option<u32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        probe: Option<Class>,
        seed: u64,
    } local { qp_type, class, interval };

    #[serde(deny_unknown_fields)]
    Tuning = plan::Tuning {
        depth: Option<u32>,
        batch: Option<u32>,
        signal_every: Option<u32>,
        inline: Option<u32>,
        span: Option<u64>,
    } local { receive_depth };

    Offer = path::Offer { gid_forced: bool, hint: Option<IpAddr> } lists { ports: PortAttributes };

    Path = path::Path { client: PathEnd, server: PathEnd, connect: Connect, global: bool, mtu: u32 };

    PathEnd = path::PathEnd { port: PortAttributes, address: Address };

    PortAttributes = verbs::PortAttributes {
        nic: String,
        number: u8,
        state: PortState,
        link_layer: LinkLayer,
        iwarp: bool,
        rate_gbps: Option<f64>,
        mtu: u32,
        max_message: u32,
        lid: u16,
        grh_required: bool,
        reads_initiated: u8,
        reads_served: u8,
        #[serde(default)]
        atomics: bool,
        rank: u8,
    } lists { addresses: Address } options { efa: EfaCaps };

    EfaCaps = verbs::EfaCaps { reads: bool, writes: bool, rnr_retry: bool, max_rdma: u32 };

    Address = verbs::Address { index: u8, gid: Ipv6Addr, kind: GidType, ip: Option<IpAddr>, prefix: Option<u8> };

    RdmaAddress = rdma::RdmaAddress {
        keys: MrKeys,
        relaxed_ordering: Option<bool>,
    } lists { queues: QueueId } options { rendezvous: Rendezvous };

    QueueId = verbs::QueueId { number: u32, psn: u32 };

    MrKeys = verbs::MrKeys { address: u64, step: NonZeroU64, keys: Vec<u32> };

    RemoteAddr = verbs::RemoteAddr { address: u64, key: u32 };

    Rendezvous = verbs::Rendezvous { port: u16, cookie: u64 };

    Throughput = workers::Throughput {
        messages: u64,
        seconds: f64,
        #[serde(default)]
        off_cpu_seconds: f64,
        #[serde(default)]
        starved_seconds: f64,
    } options { intervals: Intervals } local { cpus_busy };

    Intervals = workers::Intervals { seconds: f64, worst_gbps: f64, best_gbps: f64 };

    PayloadCheck = payload::PayloadCheck { bytes: u64, mismatch: Option<String> };
}
