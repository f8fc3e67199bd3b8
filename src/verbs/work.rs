//! Work requests that are built once and chained, and the calls that the timed loops make.

use std::sync::Arc;
use std::{io, mem, ptr};

use rdma_sys::*;

use super::{Connection, Place};

const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opcode {
    Write,
    WriteWithImmediate,
    Read,
    Send,
}

/// A chain of requests for one queue pair. Any tail of it can be posted.
pub struct Sender {
    qp: *mut ibv_qp,
    call: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    requests: Vec<ibv_send_wr>,
    entries: Vec<ibv_sge>,
    flags: u32,
    _connection: Arc<Connection>,
}

/// A chain of receives for one queue pair.
pub struct Receiver {
    qp: *mut ibv_qp,
    requests: Vec<ibv_recv_wr>,
    entries: Vec<ibv_sge>,
    _connection: Arc<Connection>,
}

/// One thread's completion queue.
pub struct Completions {
    cq: *mut ibv_cq,
    call: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    entries: [Completion; Self::AT_ONCE],
    _connection: Arc<Connection>,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Completion(ibv_wc);

// SAFETY: its pointers lead into its own vectors and into the connection that it holds.
unsafe impl Send for Sender {}
// SAFETY: as for Sender.
unsafe impl Send for Receiver {}
// SAFETY: as for Sender.
unsafe impl Send for Completions {}

impl Sender {
    /// `count` unsignalled requests of `length` bytes, which are not yet aimed. They are inline where they can be.
    pub fn new(connection: &Arc<Connection>, queue: usize, opcode: Opcode, length: u32, count: usize) -> Self {
        assert!(count > 0);
        let inline = opcode != Opcode::Read && length <= connection.inline;
        let opcode = match opcode {
            Opcode::Write => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            Opcode::WriteWithImmediate => ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
            Opcode::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
            Opcode::Send => ibv_wr_opcode::IBV_WR_SEND,
        };
        let flags = if inline { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        let mut entries = vec![ibv_sge { addr: 0, length, lkey: 0 }; count];
        let mut requests = Vec::<ibv_send_wr>::with_capacity(count);
        let (first, first_entry) = (requests.as_mut_ptr(), entries.as_mut_ptr());
        requests.extend((0..count).map(|at| ibv_send_wr {
            next: if at + 1 < count { first.wrapping_add(at + 1) } else { ptr::null_mut() },
            sg_list: first_entry.wrapping_add(at),
            num_sge: 1,
            opcode,
            send_flags: flags,
            // SAFETY: the rest of a request is numbers and pointers that may be null.
            ..unsafe { mem::zeroed() }
        }));
        let qp = connection.queues[queue].raw();
        // SAFETY: the queue pair and its context are alive.
        let call = unsafe { (*(*qp).context).ops.post_send }.expect("every provider can post");
        Self { qp, call, requests, entries, flags, _connection: connection.clone() }
    }

    /// `local` comes from the connection's own keys: the CPU reads it if the request is inline.
    #[inline]
    pub fn aim(&mut self, at: usize, local: Place, remote: Place) {
        (self.entries[at].addr, self.entries[at].lkey) = (local.address, local.key);
        self.requests[at].wr.rdma = rdma_t { remote_addr: remote.address, rkey: remote.key };
    }

    /// Has a request complete under `id`, or silently.
    #[inline]
    pub fn signal(&mut self, at: usize, id: Option<u64>) {
        let request = &mut self.requests[at];
        request.send_flags = self.flags | if id.is_some() { SIGNALLED } else { 0 };
        request.wr_id = id.unwrap_or(0);
    }

    /// Posts the whole chain, `times` over.
    #[inline(always)]
    pub fn post(&mut self, times: u32) -> io::Result<()> {
        self.post_from(0, times)
    }

    /// Posts the chain from request `first` on.
    #[inline]
    pub fn post_tail(&mut self, first: usize) -> io::Result<()> {
        assert!(first < self.requests.len());
        self.post_from(first, 1)
    }

    #[inline(always)]
    fn post_from(&mut self, first: usize, times: u32) -> io::Result<()> {
        let (call, qp, chain) = (self.call, self.qp, self.requests.as_mut_ptr().wrapping_add(first));
        let mut refused = mem::MaybeUninit::uninit();
        for _ in 0..times {
            // SAFETY: the chain is well formed, and the NIC checks its places against the connection's registrations.
            let code = unsafe { call(qp, chain, refused.as_mut_ptr()) };
            if code != 0 {
                return Err(io::Error::from_raw_os_error(code.abs()));
            }
        }
        Ok(())
    }
}

impl Receiver {
    /// `count` receives that complete under `id`, with room for `length` bytes each.
    pub fn new(connection: &Arc<Connection>, queue: usize, id: u64, length: u32, count: usize) -> Self {
        let mut entries = vec![ibv_sge { addr: 0, length, lkey: 0 }; count];
        let mut requests = Vec::<ibv_recv_wr>::with_capacity(count);
        let (first, first_entry) = (requests.as_mut_ptr(), entries.as_mut_ptr());
        requests.extend((0..count).map(|at| ibv_recv_wr {
            wr_id: id,
            next: if at + 1 < count { first.wrapping_add(at + 1) } else { ptr::null_mut() },
            sg_list: first_entry.wrapping_add(at),
            num_sge: 1,
        }));
        Self { qp: connection.queues[queue].raw(), requests, entries, _connection: connection.clone() }
    }

    /// Posts the whole chain, each receive aimed at the next place.
    #[inline]
    pub fn post(&mut self, mut next_place: impl FnMut() -> Place) -> io::Result<()> {
        for entry in &mut self.entries {
            let place = next_place();
            (entry.addr, entry.lkey) = (place.address, place.key);
        }
        // SAFETY: the chain is well formed, and the NIC checks its places against the connection's registrations.
        match unsafe { ibv_post_recv(self.qp, self.requests.as_mut_ptr(), &mut ptr::null_mut()) } {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code.abs())),
        }
    }
}

impl Completions {
    pub const AT_ONCE: usize = 16;

    pub fn new(connection: &Arc<Connection>, thread: usize) -> Self {
        let cq = connection.completions[thread].raw();
        // SAFETY: the queue and its context are alive, and a completion is plain numbers.
        let (call, entries) = unsafe { ((*(*cq).context).ops.poll_cq, mem::zeroed()) };
        Self { cq, call: call.expect("every provider can poll"), entries, _connection: connection.clone() }
    }

    /// `None` when the queue itself has failed.
    #[inline]
    pub fn poll(&mut self) -> Option<&[Completion]> {
        // SAFETY: the queue is alive, and there is room for that many completions.
        let count = unsafe { (self.call)(self.cq, Self::AT_ONCE as i32, self.entries.as_mut_ptr().cast()) };
        self.entries.get(..count as usize)
    }
}

impl Completion {
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The bytes that a receive took.
    #[inline]
    pub fn bytes(&self) -> u32 {
        self.0.byte_len
    }

    /// The status and the vendor's own code, unless it succeeded.
    #[inline]
    pub fn fault(&self) -> Option<(u32, u32)> {
        (self.0.status != ibv_wc_status::IBV_WC_SUCCESS).then_some((self.0.status, self.0.vendor_err))
    }
}
