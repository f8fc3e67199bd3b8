//! Host memory: an anonymous mapping, aligned for huge pages and placed on a NUMA node.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use crate::buffer::check_range;
use crate::{Backend, Buffer, Device, DmaBuf, Error, ErrorKind, Kind, Request, Result, atomic_copy};

const HUGE_PAGE: usize = 2 << 20;
const MPOL_PREFERRED: libc::c_int = 1;
const MAX_NUMA_NODES: usize = 1024;

pub(crate) struct Host;

impl Backend for Host {
    fn kind(&self) -> Kind {
        Kind::Host
    }

    fn devices(&self) -> &[Device] {
        &[]
    }

    fn allocate(&self, request: &Request) -> Result<Box<dyn Buffer>> {
        if let Some(pool) = &request.pool {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("host memory has no pool {pool:?}; leave the pool out"),
            ));
        }
        Ok(Box::new(Mapping::new(request)?))
    }

    fn allocate_pinned(&self, device: usize, bytes: u64) -> Result<Box<dyn Buffer>> {
        self.allocate(&Request::new(device, bytes))
    }
}

struct Mapping {
    base: *mut libc::c_void,
    mapped: usize,
    start: NonNull<u8>,
    bytes: u64,
}

// SAFETY: the mapping belongs to no thread, and safe code accesses it only atomically.
unsafe impl Send for Mapping {}
// SAFETY: as for Send.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(request: &Request) -> Result<Self> {
        let bytes = usize::try_from(request.bytes).ok().filter(|bytes| (1..=isize::MAX as usize).contains(bytes));
        let bytes =
            bytes.ok_or_else(|| Error::new(ErrorKind::Invalid, format!("cannot allocate {} bytes", request.bytes)))?;
        let transparent = !request.huge_pages && bytes >= HUGE_PAGE;
        let length = if request.huge_pages || transparent { bytes.next_multiple_of(HUGE_PAGE) } else { bytes };
        // mmap aligns only to a base page, so map one extra huge page and start the buffer on a huge-page boundary.
        let mapped = length + if transparent { HUGE_PAGE } else { 0 };
        let huge = if request.huge_pages { libc::MAP_HUGETLB | libc::MAP_HUGE_2MB } else { 0 };
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | huge;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let base = unsafe { libc::mmap(ptr::null_mut(), mapped, access, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(refusal(request, length, &io::Error::last_os_error()));
        }
        let slack = if transparent { base.addr().next_multiple_of(HUGE_PAGE) - base.addr() } else { 0 };
        let start = base.wrapping_byte_add(slack);
        if transparent {
            // SAFETY: the range is inside the mapping. If the call fails, the buffer uses base pages.
            unsafe { libc::madvise(start, length, libc::MADV_HUGEPAGE) };
        }
        if let Some(node) = request.numa_node {
            prefer_node(start, length, node as usize);
        }
        let start = NonNull::new(start.cast()).expect("mmap never answers with null");
        Ok(Self { base, mapped, start, bytes: request.bytes })
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the kernel maps whole pages, so the last word is mapped too. The mapping lives as long as `self`.
        unsafe { atomic_copy::words(self.start, self.bytes) }
    }
}

fn refusal(request: &Request, length: usize, cause: &io::Error) -> Error {
    let message = if request.huge_pages {
        let pages = length / HUGE_PAGE;
        format!(
            "cannot get {pages} huge pages of 2 MiB: {cause}; reserve them in /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
        )
    } else {
        format!("cannot allocate {length} bytes of host memory: {cause}; ask for less")
    };
    Error::new(ErrorKind::OutOfMemory, message)
}

/// Asks the kernel to place the range on a NUMA node. Failure is ignored: containers often forbid mbind, and the pages
/// still land on that node if a thread running there touches them first.
fn prefer_node(start: *mut libc::c_void, length: usize, node: usize) {
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut mask = [0 as libc::c_ulong; MAX_NUMA_NODES / BITS];
    if let Some(word) = mask.get_mut(node / BITS) {
        *word = 1 << (node % BITS);
        // SAFETY: the range is mapped, and mbind reads `maxnode - 1` bits, which is the size of the mask.
        unsafe { libc::syscall(libc::SYS_mbind, start, length, MPOL_PREFERRED, mask.as_ptr(), MAX_NUMA_NODES + 1, 0) };
    }
}

impl Buffer for Mapping {
    fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        Some(self.start)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        check_range(self.bytes, offset, data.len())?;
        atomic_copy::write(self.words(), offset as usize, data);
        Ok(())
    }

    fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        check_range(self.bytes, offset, data.len())?;
        atomic_copy::read(self.words(), offset as usize, data);
        Ok(())
    }

    fn export_dmabuf(&self) -> Result<DmaBuf> {
        Err(Error::new(ErrorKind::Unsupported, "host memory is registered by its address, not as a dma-buf"))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it.
        unsafe { libc::munmap(self.base, self.mapped) };
    }
}
