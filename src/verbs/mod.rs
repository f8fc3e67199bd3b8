//! Owning wrappers of libibverbs and librdmacm, and the only user of `rdma_sys`. A child holds its parent.

mod cm;
mod connection;
mod data_direct;
mod device;
mod memory;
pub mod path;
mod port;
mod queue;
mod status;
mod work;

use std::io;
use std::ptr::NonNull;

pub use cm::{Attempt, Chosen, Rendezvous};
pub use connection::{Connection, Inline, Shape};
pub use device::Device;
pub use memory::{Domain, Keys, Place, Registration};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
pub use port::{Address, GidType, LinkLayer, Port, interface_addresses};
pub use queue::{QueueId, Wiring};
pub use status::describe_status;
pub use work::{Completions, Opcode, Receiver, Sender};

/// For calls that answer with a pointer, or with null and errno.
fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// For calls that answer with an error's number, or with -1 and errno.
fn succeeded(code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The next step, if the limit on locked memory can explain `error`.
pub fn memlock_advice(error: &io::Error) -> Option<String> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    let explains = matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied);
    (explains && limit != RLIM_INFINITY).then(|| {
        format!(
            "locked memory (memlock) is limited to {} KiB; lift it with `ulimit -l unlimited`, in limits.conf, \
             or with LimitMEMLOCK=infinity in the unit that starts this",
            limit >> 10
        )
    })
}
