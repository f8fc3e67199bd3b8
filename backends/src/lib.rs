//! Buffers in host and accelerator memory that an RDMA NIC can register.
//!
//! [`open`] loads a vendor's library at run time and gives a [`Backend`], which allocates [`Buffer`]s.
//! A buffer's address is a number, not a pointer: the CPU may crash on an accelerator's address.
//!
//! ```
//! use rdma_gpu_bench_backends::{Kind, Request, open};
//!
//! let buffer = open(Kind::Host)?.allocate(&Request::new(0, 4096))?;
//! buffer.write(8, b"payload")?;
//! let mut found = [0; 7];
//! buffer.read(8, &mut found)?;
//! assert_eq!(&found, b"payload");
//! # Ok::<(), rdma_gpu_bench_backends::Error>(())
//! ```
#![deny(missing_docs)]

mod atomic_copy;
mod copy;
#[cfg(feature = "cuda")]
mod cuda;
mod error;
mod host;
#[cfg(feature = "mlu")]
mod mlu;
#[cfg(feature = "rocm")]
mod rocm;
#[cfg(any(feature = "rocm", feature = "mlu", feature = "cuda"))]
mod vendor;

use std::fmt;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::str::FromStr;
use std::sync::Arc;

pub use copy::{Copier, CopyRequest, Place};
pub use error::{Error, ErrorKind, Result};

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Kind {
    /// Ordinary memory.
    Host,
    /// AMD GPUs and Hygon DCUs.
    Rocm,
    /// Cambricon cards.
    Mlu,
    /// NVIDIA GPUs.
    Cuda,
}

impl Kind {
    /// Every kind except `Host`, including those left out of this build.
    pub const ACCELERATORS: &[Kind] = &[Kind::Rocm, Kind::Mlu, Kind::Cuda];

    /// The name that users type.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Host => "host",
            Kind::Rocm => "rocm",
            Kind::Mlu => "mlu",
            Kind::Cuda => "cuda",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut kinds = [Kind::Host].iter().chain(Kind::ACCELERATORS).copied();
        kinds.find(|kind| kind.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("{text:?} is no kind of memory; use host, rocm, mlu or cuda"))
        })
    }
}

/// An accelerator, as its runtime describes it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Device {
    /// Its index in the runtime's list, which variables such as `CUDA_VISIBLE_DEVICES` may reorder.
    pub index: usize,
    /// The product's name.
    pub name: String,
    /// Its PCI address: `dddd:bb:dd.f` in lower case, as sysfs spells it.
    pub pci: Option<String>,
    /// The size of its memory.
    pub memory_bytes: Option<u64>,
    /// The names that [`Request::pool`] takes, the default first.
    pub pools: Vec<String>,
    /// Other properties, keyed by snake_case name: `gfx`, `compute_units` and the like.
    pub details: Vec<(&'static str, String)>,
    /// Its links to the other cards.
    pub links: Vec<Link>,
    /// Why a NIC cannot access its memory, if the runtime reports a reason. Use it to explain a failed registration,
    /// not to skip one: only trying to register shows whether RDMA works.
    pub rdma_obstacle: Option<String>,
    /// Only one process at a time can allocate on it, as in CUDA's exclusive-process compute mode.
    pub is_exclusive: bool,
}

/// A peer-to-peer link from one card to another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Link {
    /// The other card's index.
    pub to: usize,
    /// `xgmi`, `xhcl`, `pcie`, or `peer` where the runtime does not say.
    pub kind: &'static str,
    /// How many such links, if the runtime says.
    pub count: Option<u32>,
}

/// What to allocate.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// The minimum size of the buffer.
    pub bytes: u64,
    /// The accelerator's index. The host ignores it.
    pub device: usize,
    /// One of the backend's pools, by name. `None` is its default.
    pub pool: Option<String>,
    /// The NUMA node to prefer for host memory.
    pub numa_node: Option<u32>,
    /// Take host memory from the reserved huge pages.
    pub huge_pages: bool,
    /// On CUDA, export through PCIe even where the card has a C2C link to the CPU. Other backends ignore it.
    pub pcie_mapping: bool,
}

impl Request {
    /// A request for `bytes` in the default pool of `device`.
    pub fn new(device: usize, bytes: u64) -> Self {
        Self { device, bytes, ..Self::default() }
    }
}

/// A buffer exported as a dma-buf.
#[derive(Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The dma-buf, which may cover more than the buffer. It can be closed once the memory region is registered.
    pub fd: OwnedFd,
    /// Where the buffer starts in `fd`.
    pub offset: u64,
}

/// One kind of memory. Any thread may call it.
pub trait Backend: Send + Sync {
    /// The kind of memory that it allocates.
    fn kind(&self) -> Kind;

    /// The runtime's library, version and relevant environment variables, keyed by snake_case name.
    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// The accelerators that the runtime sees. The host has none.
    fn devices(&self) -> &[Device];

    /// A buffer whose contents are undefined: it may hold another tenant's data.
    fn allocate(&self, request: &Request) -> Result<Box<dyn Buffer>>;

    /// Host memory that `device` copies to and from at full speed.
    fn allocate_pinned(&self, device: usize, bytes: u64) -> Result<Box<dyn Buffer>>;

    /// Allocates two buffers and a queue that copies one to the other. [`ErrorKind::Unsupported`] means that there is
    /// no direct path between the two places, or none with that many engines.
    fn copier(&self, _request: &CopyRequest) -> Result<Box<dyn Copier>> {
        Err(Error::new(ErrorKind::Unsupported, format!("{} has no copy engine; name an accelerator", self.kind())))
    }
}

/// An allocation, freed on drop. It keeps its runtime alive.
///
/// A NIC may write a buffer at any time, so no method hands out a reference into it.
///
/// Threads may read and write a buffer at the same time. Where their ranges overlap, the result may mix old and new
/// bytes. In host memory, `read` and `write` are relaxed atomic accesses to aligned 8-byte words.
pub trait Buffer: Send + Sync {
    /// The address to register. Not a pointer.
    fn address(&self) -> u64;

    /// The size that was asked for.
    fn bytes(&self) -> u64;

    /// The buffer's first byte, if it is host memory.
    ///
    /// Accesses through the pointer must not race with `read` or `write` on the same aligned 8-byte word, even if
    /// they touch different bytes of it.
    fn host_pointer(&self) -> Option<NonNull<u8>>;

    /// Copies `data` into the buffer at `offset`, and returns once the copy has completed.
    fn write(&self, offset: u64, data: &[u8]) -> Result<()>;

    /// Fills `data` from the buffer, starting at `offset`.
    fn read(&self, offset: u64, data: &mut [u8]) -> Result<()>;

    /// Zeroed host memory of `bytes`, above zero, that `read` and `write` copy at full speed. For an accelerator it is
    /// pinned, which pays only over many copies.
    fn staging(&self, bytes: usize) -> Result<Box<dyn AsMut<[u8]>>> {
        Ok(Box::new(vec![0; bytes]))
    }

    /// Exports the whole buffer. [`ErrorKind::Unsupported`] says that the runtime or the driver cannot.
    fn export_dmabuf(&self) -> Result<DmaBuf>;
}

/// Loads and starts the runtime for `kind`.
///
/// Later calls for a kind return the first call's runtime or error. A runtime stays loaded until the process ends.
/// A forked child must `exec` before it uses one.
///
/// `RDMA_GPU_BENCH_ROCM_LIBRARY`, `RDMA_GPU_BENCH_MLU_LIBRARY` and `RDMA_GPU_BENCH_CUDA_LIBRARY`
/// name a library file in place of the usual search.
pub fn open(kind: Kind) -> Result<Arc<dyn Backend>> {
    match kind {
        Kind::Host => Ok(Arc::new(host::Host)),
        #[cfg(feature = "rocm")]
        Kind::Rocm => vendor::backend(&rocm::RUNTIME),
        #[cfg(feature = "mlu")]
        Kind::Mlu => vendor::backend(&mlu::RUNTIME),
        #[cfg(feature = "cuda")]
        Kind::Cuda => vendor::backend(&cuda::RUNTIME),
        #[cfg(not(all(feature = "rocm", feature = "mlu", feature = "cuda")))]
        _ => Err(Error::new(
            ErrorKind::Unavailable,
            format!("this build leaves {kind} out; rebuild with `--features {kind}`"),
        )),
    }
}

/// Refuses a range that extends past the end of a buffer of `bytes`.
fn check_range(bytes: u64, offset: u64, length: usize) -> Result<()> {
    match offset.checked_add(length as u64) {
        Some(end) if end <= bytes => Ok(()),
        _ => Err(Error::new(ErrorKind::Invalid, format!("{length} bytes at {offset} leave a buffer of {bytes}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kind_that_is_left_out_asks_for_a_rebuild() {
        let built = [cfg!(feature = "rocm"), cfg!(feature = "mlu"), cfg!(feature = "cuda")];
        for (kind, built) in Kind::ACCELERATORS.iter().zip(built) {
            let advice = format!("rebuild with `--features {kind}`");
            assert_eq!(open(*kind).is_err_and(|error| error.to_string().contains(&advice)), !built, "{kind}");
        }
    }
}
