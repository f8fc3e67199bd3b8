//! Copies that an accelerator's own copy engines make, without a NIC.

use crate::{Buffer, Result};

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// Pinned host memory.
    Host,
    /// The memory of the accelerator with this index.
    Device(usize),
}

/// What a [`Copier`] is to copy. At least one end is an accelerator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CopyRequest {
    /// Where the source lives.
    pub from: Place,
    /// Where the target lives.
    pub to: Place,
    /// The size of both buffers, and of each copy.
    pub bytes: u64,
    /// The pool of each end that is an accelerator. `None` is the default one.
    pub pool: Option<String>,
    /// Stripe each copy over this many SDMA engines (ROCm only). `None` leaves the choice to the runtime.
    pub engines: Option<u32>,
}

impl CopyRequest {
    /// A copy of `bytes` between default pools, on engines that the runtime chooses.
    pub fn new(from: Place, to: Place, bytes: u64) -> Self {
        Self { from, to, bytes, pool: None, engines: None }
    }
}

/// A source buffer, a target buffer and a queue that copies between them. Copiers can run in parallel threads.
pub trait Copier: Send {
    /// The buffer that is read.
    fn source(&self) -> &dyn Buffer;

    /// The buffer that is written.
    fn target(&self) -> &dyn Buffer;

    /// The name of the vendor's copy function, followed by the engines if the request chose any.
    fn method(&self) -> String;

    /// Copies the whole source `times` times, back to back, and returns once every copy has arrived.
    fn copy(&mut self, times: u64) -> Result<()>;
}
