//! One end's buffers: allocating them, and registering them with a NIC.

mod allocator;
mod registrar;

pub use allocator::Allocator;
pub use registrar::{Registrar, reachable_pool, routes};
