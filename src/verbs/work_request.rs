//! Work requests that are built once and chained, and posting them.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::{io, mem, ptr};

use rdma_sys::{ibv_post_recv, ibv_qp, ibv_recv_wr, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, rdma_t};

use super::{Connection, MemoryRegion, RemoteAddr};

const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opcode {
    Write,
    WriteWithImmediate,
    Read,
    Send,
}

/// Work requests of type `W`, each linked to the next and to a scatter entry of its own.
/// They point at each other, so they sit in cells and are never borrowed mutably, which would void those pointers.
struct Chain<W> {
    requests: Vec<UnsafeCell<W>>,
    entries: Vec<UnsafeCell<ibv_sge>>,
}

/// A chain of send requests for one queue pair. Any tail of it can be posted.
pub struct SendChain {
    qp: *mut ibv_qp,
    call: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    chain: Chain<ibv_send_wr>,
    length: u32,
    flags: u32,
    connection: Arc<Connection>,
}

/// A chain of receives for one queue pair.
pub struct ReceiveChain {
    qp: *mut ibv_qp,
    chain: Chain<ibv_recv_wr>,
    length: u32,
    connection: Arc<Connection>,
}

// SAFETY: its pointers lead into its own vectors and into the connection that it holds.
unsafe impl Send for SendChain {}
// SAFETY: as for SendChain.
unsafe impl Send for ReceiveChain {}

impl<W> Chain<W> {
    /// `request` is given the next request, or null, and the scatter entry.
    fn new(count: usize, entry: ibv_sge, request: impl Fn(*mut W, *mut ibv_sge) -> W) -> Self {
        assert!(count > 0);
        let entries: Vec<_> = (0..count).map(|_| UnsafeCell::new(entry)).collect();
        let requests: Vec<_> =
            entries.iter().map(|entry| UnsafeCell::new(request(ptr::null_mut(), entry.get()))).collect();
        for (pair, entry) in requests.windows(2).zip(&entries) {
            // SAFETY: nothing else refers to the cell yet.
            unsafe { pair[0].get().write(request(pair[1].get(), entry.get())) };
        }
        Self { requests, entries }
    }
}

impl SendChain {
    /// `count` unsignalled requests for the payload's first `length` bytes. They are inline where they can be.
    pub fn new(connection: &Arc<Connection>, queue: usize, opcode: Opcode, length: u32, count: usize) -> Self {
        Self::over(connection, &connection.payload, queue, opcode, length, count)
    }

    /// One signalled read of a byte at `remote` into the connection's scratch memory, if it has any.
    pub fn read_to_scratch(connection: &Arc<Connection>, queue: usize, remote: RemoteAddr, id: u64) -> Option<Self> {
        let mut read = Self::over(connection, connection.scratch.as_ref()?, queue, Opcode::Read, 1, 1);
        read.set_remote(0, remote);
        read.signal(0, Some(id));
        Some(read)
    }

    fn over(
        connection: &Arc<Connection>,
        memory: &MemoryRegion,
        queue: usize,
        opcode: Opcode,
        length: u32,
        count: usize,
    ) -> Self {
        let (opcode, may_inline) = match opcode {
            Opcode::Write => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, true),
            Opcode::WriteWithImmediate => (ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM, true),
            Opcode::Read => (ibv_wr_opcode::IBV_WR_RDMA_READ, false),
            Opcode::Send => (ibv_wr_opcode::IBV_WR_SEND, true),
        };
        let inline = may_inline && length <= connection.inline && memory.is_host_memory();
        let flags = if inline { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        let chain = Chain::new(count, memory.entry(0, length), |next, sg_list| ibv_send_wr {
            next,
            sg_list,
            num_sge: 1,
            opcode,
            send_flags: flags,
            // SAFETY: the rest of a request is numbers and pointers that may be null.
            ..unsafe { mem::zeroed() }
        });
        let qp = connection.queues[queue].raw();
        // SAFETY: the queue pair and its context are alive.
        let call = unsafe { (*(*qp).context).ops.post_send }.expect("every provider can post");
        Self { qp, call, chain, length, flags, connection: connection.clone() }
    }

    /// Has request `at` move the bytes at `offset` of the payload to or from `remote`.
    ///
    /// # Panics
    /// If those bytes leave the payload.
    #[inline]
    pub fn aim(&mut self, at: usize, offset: u64, remote: RemoteAddr) {
        let entry = self.connection.payload.entry(offset, self.length);
        // SAFETY: a provider reads the chain only during a post, and `self` is borrowed mutably.
        unsafe { *self.chain.entries[at].get() = entry };
        self.set_remote(at, remote);
    }

    #[inline]
    fn set_remote(&mut self, at: usize, remote: RemoteAddr) {
        // SAFETY: as in `aim`.
        unsafe { (*self.chain.requests[at].get()).wr.rdma = rdma_t { remote_addr: remote.address, rkey: remote.key } };
    }

    /// Has a request complete under `id`, or silently.
    #[inline]
    pub fn signal(&mut self, at: usize, id: Option<u64>) {
        let request = self.chain.requests[at].get();
        // SAFETY: as in `aim`.
        unsafe {
            (*request).send_flags = self.flags | if id.is_some() { SIGNALLED } else { 0 };
            (*request).wr_id = id.unwrap_or(0);
        }
    }

    /// Posts the whole chain, `times` over.
    #[inline(always)]
    pub fn post(&mut self, times: u32) -> io::Result<()> {
        // A chain is never empty, so the timed loop needs no bounds check here.
        self.post_from(UnsafeCell::raw_get(self.chain.requests.as_ptr()), times)
    }

    /// Posts the chain from request `first` on.
    #[inline]
    pub fn post_tail(&mut self, first: usize) -> io::Result<()> {
        self.post_from(self.chain.requests[first].get(), 1)
    }

    #[inline(always)]
    fn post_from(&mut self, first: *mut ibv_send_wr, times: u32) -> io::Result<()> {
        let Self { call, qp, .. } = *self;
        let mut refused = mem::MaybeUninit::uninit();
        for _ in 0..times {
            // SAFETY: the chain is well formed. Every local address lies in a buffer that the connection keeps alive,
            // and that buffer is host memory if the request is inline. The peer's NIC checks the remote ones.
            let code = unsafe { call(qp, first, refused.as_mut_ptr()) };
            if code != 0 {
                return Err(io::Error::from_raw_os_error(code.abs()));
            }
        }
        Ok(())
    }
}

impl ReceiveChain {
    /// `count` receives that complete under `id`, with room for `length` bytes each.
    pub fn new(connection: &Arc<Connection>, queue: usize, id: u64, length: u32, count: usize) -> Self {
        let entry = connection.payload.entry(0, length);
        let chain = Chain::new(count, entry, |next, sg_list| ibv_recv_wr { wr_id: id, next, sg_list, num_sge: 1 });
        Self { qp: connection.queues[queue].raw(), chain, length, connection: connection.clone() }
    }

    /// Posts the whole chain, each receive at the next offset of the payload.
    ///
    /// # Panics
    /// If a receive would leave the payload.
    #[inline]
    pub fn post(&mut self, mut next_offset: impl FnMut() -> u64) -> io::Result<()> {
        for entry in &self.chain.entries {
            // SAFETY: a provider reads the chain only during a post, and `self` is borrowed mutably.
            unsafe { *entry.get() = self.connection.payload.entry(next_offset(), self.length) };
        }
        // SAFETY: the chain is well formed, and every address lies in a buffer that the connection keeps alive.
        match unsafe { ibv_post_recv(self.qp, self.chain.requests[0].get(), &mut ptr::null_mut()) } {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code.abs())),
        }
    }
}
