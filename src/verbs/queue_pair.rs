//! Reliable-connected queue pairs, and moving them to RTS.

use std::net::Ipv6Addr;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use anyhow::Result;
use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

use super::completion_queue::CompletionQueue;
use super::library;
use super::path::Path;
use super::{ProtectionDomain, created, succeeded};
use crate::failure::failure;
use crate::plan::{PathOptions, Role};

/// 10 µs. The code 0 would mean 655 ms.
const MIN_RNR_TIMER: u8 = 1;
/// For ever: the run's own deadline ends a wait for receives.
pub(super) const RNR_RETRY: u8 = 7;

/// Soft-RoCE takes 7 to mean for ever.
pub const RETRY_COUNT: u8 = 6;
const HOP_LIMIT: u8 = 255;

pub(super) struct QueuePair {
    raw: NonNull<ibv_qp>,
    pub id: QueueId,
    /// The most bytes that a request can carry inline. A provider may lower what was asked for, and still succeed.
    pub inline: u32,
    _parents: (Arc<ProtectionDomain>, Arc<CompletionQueue>),
}

// SAFETY: libibverbs allows calls on one queue pair from any thread.
unsafe impl Send for QueuePair {}
// SAFETY: as for Send.
unsafe impl Sync for QueuePair {}

/// What the far end must know of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueueId {
    pub number: u32,
    /// Its first packet's sequence number.
    pub psn: u32,
}

/// How this end's queue pairs reach the far end's.
#[derive(Clone, Debug)]
pub struct QpAttrs {
    pub port: u8,
    pub pkey_index: u16,
    pub remote_lid: u16,
    /// Our GID's index and their GID, if packets carry a GRH.
    pub global: Option<(u8, Ipv6Addr)>,
    pub mtu: u32,
    /// Without one, rdma_cm takes the administrator's default.
    pub traffic_class: Option<u8>,
    pub service_level: u8,
    /// Dealt to the queue pairs in turn. Without any, the NIC makes one up from their numbers.
    pub flow_labels: Vec<u32>,
    pub ack_timeout: AckTimeout,
    pub reads_initiated: u8,
    pub reads_served: u8,
}

/// A queue pair's local ACK timeout, which is 4.096 µs times two to this power.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AckTimeout(u8);

impl AckTimeout {
    /// 67 ms, as perftest has it.
    const USUAL: Self = Self(14);

    /// The power 0 would mean for ever, and 31 is the highest.
    pub fn at_least(time: Duration) -> Self {
        (1..31).map(Self).find(|timeout| timeout.duration() >= time).unwrap_or(Self(31))
    }

    /// Shortened until a queue pair with no answer gives up within `time`, but not below the usual one.
    pub fn retried_within(self, time: Duration) -> Self {
        let fits = |timeout: &Self| timeout.duration() * u32::from(RETRY_COUNT + 1) < time;
        (Self::USUAL.0..=self.0).rev().map(Self).find(fits).unwrap_or(Self::USUAL)
    }

    pub fn duration(self) -> Duration {
        Duration::from_nanos(4096 << self.0)
    }
}

impl QpAttrs {
    pub fn new(path: &Path, role: Role, options: &PathOptions, pkey_index: u16) -> Self {
        let (near, far) = (path.side(role), path.side(role.other()));
        Self {
            port: near.port.number,
            pkey_index,
            remote_lid: far.port.lid,
            global: path.global.then_some((near.address.index, far.address.gid)),
            mtu: path.mtu,
            traffic_class: options.traffic_class,
            service_level: options.service_level.unwrap_or(0),
            flow_labels: options.flow_labels.clone(),
            ack_timeout: options.ack_timeout.map_or(AckTimeout::USUAL, AckTimeout::at_least),
            reads_initiated: path.reads_in_flight(role),
            reads_served: path.reads_in_flight(role.other()),
        }
    }
}

pub(super) fn blank_attributes(state: ibv_qp_state::Type) -> ibv_qp_attr {
    // SAFETY: the attributes are plain numbers.
    ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } }
}

impl QueuePair {
    pub fn new(domain: &Arc<ProtectionDomain>, cq: &Arc<CompletionQueue>, cap: ibv_qp_cap) -> io::Result<Self> {
        let mut attributes = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: cq.raw(),
            recv_cq: cq.raw(),
            srq: ptr::null_mut(),
            cap,
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        let psn = getrandom::u32().map_err(io::Error::other)? & 0xff_ffff;
        // SAFETY: the domain and the completion queue are alive, and the queue pair keeps them so.
        let raw = created(unsafe { library::ibv_create_qp(domain.raw(), &mut attributes) })?;
        // SAFETY: the queue pair was just made.
        let number = unsafe { raw.as_ref() }.qp_num;
        let inline = cap.max_inline_data.min(attributes.cap.max_inline_data);
        Ok(Self { raw, id: QueueId { number, psn }, inline, _parents: (domain.clone(), cq.clone()) })
    }

    pub fn raw(&self) -> *mut ibv_qp {
        self.raw.as_ptr()
    }

    /// Moves to `attributes.qp_state`. Whatever `mask` covers of access, timers and retries is set here.
    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: Mask, ack_timeout: AckTimeout) -> io::Result<()> {
        let access = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        attributes.qp_access_flags |= access.0;
        attributes.min_rnr_timer = MIN_RNR_TIMER;
        attributes.rnr_retry = RNR_RETRY;
        attributes.timeout = ack_timeout.0;
        attributes.retry_cnt = RETRY_COUNT;
        // SAFETY: the queue pair is alive, and the attributes outlive the call.
        succeeded(unsafe { library::ibv_modify_qp(self.raw(), &mut attributes, mask.0 as i32) })
    }

    pub fn connect(&self, attrs: &QpAttrs, remote: QueueId) -> Result<()> {
        let refused = |state: &'static str| {
            move |error: io::Error| {
                let route = match attrs.global {
                    Some((index, gid)) => format!("from GID index {index} to {}", gid.to_canonical()),
                    None => format!("to LID {}", attrs.remote_lid),
                };
                failure!(
                    NoPath,
                    "cannot move a queue pair to {state}, {route}: {error}; check that this address answers a ping \
                     from that port, or choose others with --gid-index and --peer-gid-index"
                )
            }
        };
        let init = ibv_qp_attr {
            pkey_index: attrs.pkey_index,
            port_num: attrs.port,
            ..blank_attributes(ibv_qp_state::IBV_QPS_INIT)
        };
        let mask = Mask::IBV_QP_STATE | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.modify(init, mask, attrs.ack_timeout).map_err(refused("INIT"))?;

        let mask = Mask::IBV_QP_STATE | Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let mask = mask | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.modify(ready_to_receive(attrs, remote), mask, attrs.ack_timeout).map_err(refused("RTR"))?;

        let send = ibv_qp_attr {
            sq_psn: self.id.psn,
            max_rd_atomic: attrs.reads_initiated,
            ..blank_attributes(ibv_qp_state::IBV_QPS_RTS)
        };
        let mask = Mask::IBV_QP_STATE | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        let mask = mask | Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.modify(send, mask, attrs.ack_timeout).map_err(refused("RTS"))
    }
}

fn ready_to_receive(attrs: &QpAttrs, remote: QueueId) -> ibv_qp_attr {
    let mut attributes = ibv_qp_attr {
        path_mtu: (attrs.mtu / 128).checked_ilog2().unwrap_or(0),
        dest_qp_num: remote.number,
        rq_psn: remote.psn,
        max_dest_rd_atomic: attrs.reads_served,
        ..blank_attributes(ibv_qp_state::IBV_QPS_RTR)
    };
    let route = &mut attributes.ah_attr;
    route.port_num = attrs.port;
    route.dlid = attrs.remote_lid;
    route.sl = attrs.service_level;
    if let Some((sgid_index, gid)) = attrs.global {
        let dgid = ibv_gid { raw: gid.octets() };
        route.is_global = 1;
        route.grh = ibv_global_route {
            dgid,
            flow_label: attrs.flow_labels.first().copied().unwrap_or(0),
            sgid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: attrs.traffic_class.unwrap_or(0),
        };
    }
    attributes
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: whatever posts to it holds an Arc of its connection, so none is left.
        unsafe { library::ibv_destroy_qp(self.raw()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ack_timeout_is_rounded_up_to_one_that_a_queue_pair_takes() {
        let powers = [1, 67_000, 68_000, 1_000_000].map(|us| AckTimeout::at_least(Duration::from_micros(us)).0);
        assert_eq!(powers, [1, 14, 15, 18]);
    }
}
