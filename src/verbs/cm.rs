//! Connecting queue pairs through rdma_cm, which iWARP needs.
//!
//! The queue pairs stay ours, and are moved with the attributes that rdma_cm gives: see rdma_establish(3).

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;

use super::device::name_of;
use super::library;
use super::path::PathEnd;
use super::queue_pair::{QueuePair, RETRY_COUNT, RNR_RETRY, blank_attributes};
use super::{Connection, QpAttrs, created, succeeded};
use crate::failure::{fail, failure};

const OPTION_ID: i32 = 0;
const OPTION_ID_TOS: i32 = 0;

/// Where the server listens, and the secret that a request must carry.
#[derive(Clone, Copy, Debug)]
pub struct Rendezvous {
    pub port: u16,
    pub cookie: u64,
}

/// What rdma_cm chose for a connection. iWARP has none of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Negotiated {
    pub gid_index: Option<u8>,
    pub mtu: Option<u32>,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub pkey_index: Option<u16>,
}

pub(super) struct CmChannel {
    channel: NonNull<rdma_event_channel>,
    ids: Vec<*mut rdma_cm_id>,
}

// SAFETY: librdmacm allows calls from any thread, and a shared CmChannel is not used until it is dropped.
unsafe impl Send for CmChannel {}
// SAFETY: as for Send.
unsafe impl Sync for CmChannel {}

struct CmEvent {
    kind: Type,
    id: *mut rdma_cm_id,
    status: i32,
    cookie: Option<u64>,
}

/// One side's part in connecting.
pub struct CmAttempt<'a> {
    pub near: &'a PathEnd,
    pub attrs: &'a QpAttrs,
    pub timeout: Duration,
    /// Fails once the run is over.
    pub check: &'a dyn Fn() -> Result<()>,
}

fn called(call: &str, code: i32) -> Result<()> {
    succeeded(code).map_err(|error| {
        failure!(NoPath, "{call} failed: {error}; rdma_cm needs an IP address on each port, and a route between them")
    })
}

fn socket_address(ip: Option<IpAddr>, port: u16) -> Result<SockaddrStorage> {
    let ip = ip.ok_or_else(|| failure!(NoPath, "rdma_cm needs an IP address on the port; give its interface one"))?;
    Ok(SocketAddr::new(ip, port).into())
}

impl CmChannel {
    fn new() -> Result<Self> {
        // SAFETY: the call takes nothing.
        let channel = created(unsafe { library::rdma_create_event_channel() }).map_err(|error: io::Error| {
            failure!(NoDevice, "cannot start rdma_cm: {error}; install librdmacm1 and run `modprobe rdma_ucm`")
        })?;
        Ok(Self { channel, ids: Vec::new() })
    }

    fn create_id(&mut self) -> Result<*mut rdma_cm_id> {
        let mut id = ptr::null_mut();
        // SAFETY: the channel is open, and `id` outlives the call.
        let code = unsafe {
            library::rdma_create_id(self.channel.as_ptr(), &mut id, ptr::null_mut(), rdma_port_space::RDMA_PS_TCP)
        };
        called("rdma_create_id", code)?;
        self.ids.push(id);
        Ok(id)
    }

    fn next_event(&mut self, attempt: &CmAttempt, deadline: Instant) -> Result<CmEvent> {
        // SAFETY: the descriptor is open as long as the channel.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) };
        while poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], 20u8) != Ok(1) {
            (attempt.check)()?;
            if Instant::now() > deadline {
                fail!(NoPath, "rdma_cm got no answer in time; check that the two ports' addresses can ping each other");
            }
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the event and its private data are read before they are handed back.
        let event = unsafe {
            called("rdma_get_cm_event", library::rdma_get_cm_event(self.channel.as_ptr(), &mut raw))?;
            let kind = (*raw).event;
            let request = (*raw).param.conn;
            let has_cookie = kind == RDMA_CM_EVENT_CONNECT_REQUEST && request.private_data_len >= 8;
            let cookie = has_cookie.then(|| u64::from_be(request.private_data.cast::<u64>().read_unaligned()));
            let event = CmEvent { kind, id: (*raw).id, status: (*raw).status, cookie };
            library::rdma_ack_cm_event(raw);
            event
        };
        if event.kind == RDMA_CM_EVENT_CONNECT_REQUEST {
            self.ids.push(event.id);
        }
        Ok(event)
    }

    /// Waits for an event that `wanted` takes. Other requests are turned away.
    fn expect(&mut self, attempt: &CmAttempt, wanted: impl Fn(&CmEvent) -> bool) -> Result<CmEvent> {
        let deadline = Instant::now() + attempt.timeout;
        loop {
            let event = self.next_event(attempt, deadline)?;
            let words = match event.kind {
                _ if wanted(&event) => return Ok(event),
                RDMA_CM_EVENT_CONNECT_REQUEST => {
                    // SAFETY: the request's id is alive until this channel destroys it.
                    unsafe { library::rdma_reject(event.id, ptr::null(), 0) };
                    continue;
                }
                RDMA_CM_EVENT_ADDR_ERROR => "could not resolve the peer's address",
                RDMA_CM_EVENT_ROUTE_ERROR => "found no route to the peer",
                RDMA_CM_EVENT_UNREACHABLE => "could not reach the peer",
                RDMA_CM_EVENT_REJECTED => "was rejected by the peer",
                _ => "could not connect",
            };
            let kind = event.kind;
            let status = event.status;
            fail!(
                NoPath,
                "rdma_cm {words} (event {kind}, status {status}); check that the two ports can ping each other"
            );
        }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: every event has been handed back, and each id is destroyed once, before its channel.
        unsafe {
            for id in self.ids.iter().rev() {
                library::rdma_destroy_id(*id);
            }
            library::rdma_destroy_event_channel(self.channel.as_ptr());
        }
    }
}

/// With several ports in one subnet, the kernel's routes may lead through another.
fn check_device(id: *mut rdma_cm_id, near: &PathEnd) -> Result<()> {
    // SAFETY: the id is alive, and has been bound to a device or to none.
    let bound =
        unsafe { (*id).verbs.as_ref().map(|context| format!("{}:{}", name_of(context.device), (*id).port_num)) };
    match bound {
        Some(bound) if bound == near.port.label() => Ok(()),
        bound => fail!(
            NoPath,
            "rdma_cm chose {} in place of {}; give each port its own subnet or source route, or use --connect direct",
            bound.as_deref().unwrap_or("no port"),
            near.port.label()
        ),
    }
}

fn advance(
    id: *mut rdma_cm_id,
    queue: &QueuePair,
    states: &[ibv_qp_state::Type],
    attrs: &QpAttrs,
) -> Result<Negotiated> {
    let mut chosen = Negotiated::default();
    for &state in states {
        let mut attributes = blank_attributes(state);
        let mut mask = 0;
        // SAFETY: the id is alive, and the out-parameters outlive the call.
        called("rdma_init_qp_attr", unsafe { library::rdma_init_qp_attr(id, &mut attributes, &mut mask) })?;
        let mask = ibv_qp_attr_mask(mask as u32);
        if mask.0 & ibv_qp_attr_mask::IBV_QP_PKEY_INDEX.0 != 0 {
            chosen.pkey_index = Some(attributes.pkey_index);
        }
        if mask.0 & ibv_qp_attr_mask::IBV_QP_PATH_MTU.0 != 0 {
            let route = &attributes.ah_attr;
            chosen = Negotiated {
                gid_index: (route.is_global != 0).then_some(route.grh.sgid_index),
                mtu: Some(128 << attributes.path_mtu),
                traffic_class: (route.is_global != 0).then_some(route.grh.traffic_class),
                service_level: Some(route.sl),
                ..chosen
            };
        }
        (attributes.max_rd_atomic, attributes.max_dest_rd_atomic) = (attrs.reads_initiated, attrs.reads_served);
        queue
            .modify(attributes, mask, attrs.ack_timeout)
            .map_err(|error| failure!(NoPath, "cannot ready a queue pair for rdma_cm: {error}"))?;
    }
    Ok(chosen)
}

fn parameters(queue: &QueuePair, attrs: &QpAttrs) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources: attrs.reads_served,
        initiator_depth: attrs.reads_initiated,
        retry_count: RETRY_COUNT,
        rnr_retry_count: RNR_RETRY,
        qp_num: queue.id.number,
        // SAFETY: the rest is numbers, and a pointer that may be null.
        ..unsafe { mem::zeroed() }
    }
}

/// Setting it at all, even to 0, overrides the administrator's `default_roce_tos`.
fn set_type_of_service(id: *mut rdma_cm_id, value: Option<u8>) -> Result<()> {
    let Some(mut value) = value else { return Ok(()) };
    // SAFETY: the id is alive, and the option is one byte that outlives the call.
    called("rdma_set_option", unsafe {
        library::rdma_set_option(id, OPTION_ID, OPTION_ID_TOS, (&raw mut value).cast(), 1)
    })
}

impl Connection {
    /// The server's first step.
    pub fn listen(&mut self, attempt: &CmAttempt) -> Result<Rendezvous> {
        let channel = self.cm.insert(CmChannel::new()?);
        let id = channel.create_id()?;
        let address = socket_address(attempt.near.address.ip, 0)?;
        set_type_of_service(id, attempt.attrs.traffic_class)?;
        // SAFETY: the id is alive, and the address is only read. The port has one offset in both families.
        let port = unsafe {
            called("rdma_bind_addr", library::rdma_bind_addr(id, address.as_ptr().cast_mut()))?;
            called("rdma_listen", library::rdma_listen(id, 8))?;
            u16::from_be((*id).route.addr.src_addr_union.src_sin.sin_port)
        };
        check_device(id, attempt.near)?;
        Ok(Rendezvous { port, cookie: getrandom::u64()? })
    }

    /// The server's second step.
    pub fn accept(&mut self, attempt: &CmAttempt, rendezvous: Rendezvous) -> Result<Negotiated> {
        let channel = self.cm.as_mut().expect("listen comes first");
        let mut chosen = Negotiated::default();
        let mut early = 0;
        for queue in &self.queues {
            // The client's next request can arrive before the ESTABLISHED event of its last one.
            let id = loop {
                let event = channel
                    .expect(attempt, |e| e.cookie == Some(rendezvous.cookie) || e.kind == RDMA_CM_EVENT_ESTABLISHED)?;
                match event.kind {
                    RDMA_CM_EVENT_ESTABLISHED => early += 1,
                    _ => break event.id,
                }
            };
            check_device(id, attempt.near)?;
            chosen = advance(id, queue, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS], attempt.attrs)?;
            // SAFETY: the id is alive, and the parameters outlive the call.
            called("rdma_accept", unsafe { library::rdma_accept(id, &mut parameters(queue, attempt.attrs)) })?;
        }
        for _ in early..self.queues.len() {
            channel.expect(attempt, |event| event.kind == RDMA_CM_EVENT_ESTABLISHED)?;
        }
        Ok(chosen)
    }

    /// The client's only step.
    pub fn dial(&mut self, attempt: &CmAttempt, far: Option<IpAddr>, rendezvous: Rendezvous) -> Result<Negotiated> {
        let channel = self.cm.insert(CmChannel::new()?);
        let (from, to) = (socket_address(attempt.near.address.ip, 0)?, socket_address(far, rendezvous.port)?);
        let milliseconds = attempt.timeout.as_millis() as i32;
        let cookie = rendezvous.cookie.to_be_bytes();
        let mut chosen = Negotiated::default();
        for queue in &self.queues {
            let id = channel.create_id()?;
            set_type_of_service(id, attempt.attrs.traffic_class)?;
            // SAFETY: the id is alive, and the addresses are only read.
            let code = unsafe {
                library::rdma_resolve_addr(id, from.as_ptr().cast_mut(), to.as_ptr().cast_mut(), milliseconds)
            };
            called("rdma_resolve_addr", code)?;
            channel.expect(attempt, |event| event.kind == RDMA_CM_EVENT_ADDR_RESOLVED)?;
            check_device(id, attempt.near)?;
            // SAFETY: the id is alive.
            called("rdma_resolve_route", unsafe { library::rdma_resolve_route(id, milliseconds) })?;
            channel.expect(attempt, |event| event.kind == RDMA_CM_EVENT_ROUTE_RESOLVED)?;
            advance(id, queue, &[IBV_QPS_INIT], attempt.attrs)?;
            let private_data = cookie.as_ptr().cast();
            let mut request = rdma_conn_param { private_data, private_data_len: 8, ..parameters(queue, attempt.attrs) };
            // SAFETY: the id is alive, and the request and its cookie outlive the call.
            called("rdma_connect", unsafe { library::rdma_connect(id, &mut request) })?;
            let answered =
                |event: &CmEvent| [RDMA_CM_EVENT_CONNECT_RESPONSE, RDMA_CM_EVENT_ESTABLISHED].contains(&event.kind);
            // iWARP's driver readies the queue pair by itself, and says ESTABLISHED at once.
            if channel.expect(attempt, answered)?.kind == RDMA_CM_EVENT_CONNECT_RESPONSE {
                chosen = advance(id, queue, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS], attempt.attrs)?;
                // SAFETY: the id is alive.
                called("rdma_establish", unsafe { library::rdma_establish(id) })?;
            }
        }
        Ok(chosen)
    }
}
