//! Completion queues and reliable-connected queue pairs.

use std::net::Ipv6Addr;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem};

use anyhow::Result;
use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;
use serde::{Deserialize, Serialize};

use super::path::Path;
use super::{Device, Domain, created, succeeded};
use crate::failure::failure;
use crate::plan::{Fabric, Role};

/// 10 µs. The code 0 would mean 655 ms.
const MIN_RNR_TIMER: u8 = 1;
/// For ever: the run's own deadline ends a wait for receives.
pub(super) const RNR_RETRY: u8 = 7;
/// 67 ms.
const ACK_TIMEOUT: u8 = 14;
/// Soft-RoCE takes 7 to mean for ever.
pub(super) const RETRY_COUNT: u8 = 6;
const HOP_LIMIT: u8 = 255;

pub(super) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    _device: Arc<Device>,
}

pub(super) struct QueuePair {
    raw: NonNull<ibv_qp>,
    pub id: QueueId,
    _parents: (Arc<Domain>, Arc<CompletionQueue>),
}

// SAFETY: libibverbs allows calls on one queue from any thread.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for Send.
unsafe impl Sync for CompletionQueue {}
// SAFETY: as for CompletionQueue.
unsafe impl Send for QueuePair {}
// SAFETY: as for CompletionQueue.
unsafe impl Sync for QueuePair {}

/// What the far end must know of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueId {
    pub number: u32,
    /// Its first packet's sequence number.
    pub psn: u32,
}

/// How this end's queue pairs reach the far end's.
#[derive(Clone, Debug)]
pub struct Wiring {
    pub port: u8,
    pub pkey_index: u16,
    pub remote_lid: u16,
    /// Our GID's index and their GID, if packets carry a GRH.
    pub global: Option<(u8, Ipv6Addr)>,
    pub mtu: u32,
    pub traffic_class: u8,
    pub service_level: u8,
    pub reads_initiated: u8,
    pub reads_served: u8,
}

impl Wiring {
    pub fn new(path: &Path, role: Role, fabric: &Fabric, pkey_index: u16) -> Self {
        let (near, far) = (path.side(role), path.side(role.other()));
        Self {
            port: near.port.number,
            pkey_index,
            remote_lid: far.port.lid,
            global: path.global.then_some((near.address.index, far.address.gid)),
            mtu: path.mtu,
            traffic_class: fabric.traffic_class.unwrap_or(0),
            service_level: fabric.service_level.unwrap_or(0),
            reads_initiated: path.reads_in_flight(role),
            reads_served: path.reads_in_flight(role.other()),
        }
    }
}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, entries: i32) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open, and the optional arguments are left out.
        let raw = created(unsafe { ibv_create_cq(device.raw(), entries, ptr::null_mut(), ptr::null_mut(), 0) })?;
        Ok(Arc::new(Self { raw, _device: device.clone() }))
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold an Arc of it, so none is left.
        unsafe { ibv_destroy_cq(self.raw()) };
    }
}

pub(super) fn blank_attributes(state: ibv_qp_state::Type) -> ibv_qp_attr {
    // SAFETY: the attributes are plain numbers.
    ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } }
}

impl QueuePair {
    pub fn new(domain: &Arc<Domain>, cq: &Arc<CompletionQueue>, cap: ibv_qp_cap) -> io::Result<Self> {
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
        let raw = created(unsafe { ibv_create_qp(domain.raw(), &mut attributes) })?;
        // SAFETY: the queue pair was just made.
        let number = unsafe { raw.as_ref() }.qp_num;
        Ok(Self { raw, id: QueueId { number, psn }, _parents: (domain.clone(), cq.clone()) })
    }

    pub fn raw(&self) -> *mut ibv_qp {
        self.raw.as_ptr()
    }

    /// Moves to `attributes.qp_state`. Whatever `mask` covers of access, timers and retries is set here.
    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let access = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        attributes.qp_access_flags |= access.0;
        (attributes.min_rnr_timer, attributes.rnr_retry) = (MIN_RNR_TIMER, RNR_RETRY);
        (attributes.timeout, attributes.retry_cnt) = (ACK_TIMEOUT, RETRY_COUNT);
        // SAFETY: the queue pair is alive, and the attributes outlive the call.
        succeeded(unsafe { ibv_modify_qp(self.raw(), &mut attributes, mask.0 as i32) })
    }

    pub fn connect(&self, wiring: &Wiring, remote: QueueId) -> Result<()> {
        let refused = |state: &'static str| {
            move |error: io::Error| {
                let route = match wiring.global {
                    Some((index, gid)) => format!("from GID index {index} to {}", gid.to_canonical()),
                    None => format!("to LID {}", wiring.remote_lid),
                };
                failure!(
                    NoPath,
                    "cannot move a queue pair to {state}, {route}: {error}; check that this address answers a ping \
                     from that port, or choose others with --gid-index and --peer-gid-index"
                )
            }
        };
        let init = ibv_qp_attr {
            pkey_index: wiring.pkey_index,
            port_num: wiring.port,
            ..blank_attributes(ibv_qp_state::IBV_QPS_INIT)
        };
        let mask = Mask::IBV_QP_STATE | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        self.modify(init, mask).map_err(refused("INIT"))?;

        let mask = Mask::IBV_QP_STATE | Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let mask = mask | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.modify(ready_to_receive(wiring, remote), mask).map_err(refused("RTR"))?;

        let send = ibv_qp_attr {
            sq_psn: self.id.psn,
            max_rd_atomic: wiring.reads_initiated,
            ..blank_attributes(ibv_qp_state::IBV_QPS_RTS)
        };
        let mask = Mask::IBV_QP_STATE | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        let mask = mask | Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.modify(send, mask).map_err(refused("RTS"))
    }
}

fn ready_to_receive(wiring: &Wiring, remote: QueueId) -> ibv_qp_attr {
    let mut attributes = ibv_qp_attr {
        path_mtu: (wiring.mtu / 128).checked_ilog2().unwrap_or(0),
        dest_qp_num: remote.number,
        rq_psn: remote.psn,
        max_dest_rd_atomic: wiring.reads_served,
        ..blank_attributes(ibv_qp_state::IBV_QPS_RTR)
    };
    let route = &mut attributes.ah_attr;
    (route.port_num, route.dlid, route.sl) = (wiring.port, wiring.remote_lid, wiring.service_level);
    if let Some((sgid_index, gid)) = wiring.global {
        let (dgid, traffic_class) = (ibv_gid { raw: gid.octets() }, wiring.traffic_class);
        route.is_global = 1;
        route.grh = ibv_global_route { dgid, flow_label: 0, sgid_index, hop_limit: HOP_LIMIT, traffic_class };
    }
    attributes
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: whatever posts to it holds an Arc of its connection, so none is left.
        unsafe { ibv_destroy_qp(self.raw()) };
    }
}
