//! Completion queues, and polling them for work completions.

use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use nix::poll::{PollFd, PollFlags, poll};
use rdma_sys::{ibv_comp_channel, ibv_cq, ibv_req_notify_cq, ibv_wc, ibv_wc_status};

use super::{Connection, Device, Posting, WorkId, created, library, mlx5};

pub(super) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    channel: Option<Channel>,
    _device: Arc<Device>,
}

struct Channel(NonNull<ibv_comp_channel>);

// SAFETY: libibverbs allows calls on one queue from any thread.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for Send.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// With `events`, it has a completion channel.
    pub fn new(device: &Arc<Device>, entries: i32, events: bool) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let channel = events.then(|| created(unsafe { library::ibv_create_comp_channel(device.raw()) }).map(Channel));
        let channel = channel.transpose()?;
        let notified = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.0.as_ptr());
        // SAFETY: the context is open, and the channel outlives the queue.
        let raw = created(unsafe { library::ibv_create_cq(device.raw(), entries, ptr::null_mut(), notified, 0) })?;
        Ok(Arc::new(Self { raw, channel, _device: device.clone() }))
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold an Arc of it, so none is left. Every event has been acknowledged.
        unsafe { library::ibv_destroy_cq(self.raw()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queue has been destroyed, or was never made.
        unsafe { library::ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}

/// One thread's way of polling its completion queue.
pub struct Poller {
    cq: *mut ibv_cq,
    call: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    direct: Option<mlx5::Completions>,
    channel: Option<NonNull<ibv_comp_channel>>,
    /// An event has been asked for, and not yet read.
    is_armed: bool,
    entries: [WorkCompletion; Self::AT_ONCE],
    _connection: Arc<Connection>,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct WorkCompletion(pub(super) ibv_wc);

// SAFETY: its pointers lead into the connection that it holds.
unsafe impl Send for Poller {}

impl Poller {
    pub const AT_ONCE: usize = 16;
    /// A thread that sleeps for a completion wakes after this long at the latest, to look at its deadlines.
    pub const LONGEST_SLEEP: Duration = Duration::from_millis(2);

    pub fn new(connection: &Arc<Connection>, thread: usize) -> io::Result<Self> {
        let queue = &connection.completion_queues[thread];
        let cq = queue.raw();
        let is_direct = connection.config.posting == Posting::Direct;
        // SAFETY: the queue and its context are alive, and a completion is plain numbers.
        let (call, entries) = unsafe { ((*(*cq).context).ops.poll_cq, mem::zeroed()) };
        Ok(Self {
            cq,
            call: call.expect("every provider can poll"),
            direct: is_direct.then(|| mlx5::Completions::new(connection, thread)).transpose()?,
            channel: queue.channel.as_ref().map(|channel| channel.0),
            is_armed: false,
            entries,
            _connection: connection.clone(),
        })
    }

    /// `None` when the queue itself has failed. With `may_sleep`, a queue that has a channel is waited for a little.
    #[inline(always)]
    pub fn poll(&mut self, may_sleep: bool) -> Option<&[WorkCompletion]> {
        let mut count = self.take();
        if count == 0
            && may_sleep
            && let Some(channel) = self.channel
        {
            count = self.sleep(channel.as_ptr());
        }
        self.entries.get(..count as usize)
    }

    #[inline(always)]
    fn take(&mut self) -> i32 {
        match &mut self.direct {
            Some(direct) => direct.take(&mut self.entries) as i32,
            // SAFETY: the queue is alive, and there is room for that many completions.
            None => unsafe { (self.call)(self.cq, Self::AT_ONCE as i32, self.entries.as_mut_ptr().cast()) },
        }
    }

    #[inline(never)]
    fn sleep(&mut self, channel: *mut ibv_comp_channel) -> i32 {
        if !mem::replace(&mut self.is_armed, true) {
            // SAFETY: the queue is alive.
            if unsafe { ibv_req_notify_cq(self.cq, 0) } != 0 {
                return -1;
            }
            // A completion that came before the request raises no event.
            match self.take() {
                0 => {}
                count => return count,
            }
        }
        // SAFETY: the descriptor is open as long as the channel.
        let descriptor = unsafe { BorrowedFd::borrow_raw((*channel).fd) };
        if poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], Self::LONGEST_SLEEP.as_millis() as u8) != Ok(1) {
            return 0;
        }
        // SAFETY: the channel has this one queue, and the out-parameters outlive the call.
        unsafe {
            if library::ibv_get_cq_event(channel, &mut ptr::null_mut(), &mut ptr::null_mut()) != 0 {
                return -1;
            }
            library::ibv_ack_cq_events(self.cq, 1);
        }
        self.is_armed = false;
        self.take()
    }
}

impl WorkCompletion {
    #[inline]
    pub fn id(&self) -> WorkId {
        WorkId(self.0.wr_id)
    }

    /// The bytes that a receive took.
    #[inline]
    pub fn bytes(&self) -> u32 {
        self.0.byte_len
    }

    /// The immediate data that a receive took.
    #[inline]
    pub fn immediate(&self) -> u32 {
        // SAFETY: both fields of the union are a plain word.
        u32::from_be(unsafe { self.0.imm_data_invalidated_rkey_union.imm_data })
    }

    /// The status and the vendor's own code, unless it succeeded.
    #[inline]
    pub fn fault(&self) -> Option<(u32, u32)> {
        (self.0.status != ibv_wc_status::IBV_WC_SUCCESS).then_some((self.0.status, self.0.vendor_err))
    }
}
