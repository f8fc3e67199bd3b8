//! One end's buffers: allocating them, and registering them with a NIC.

pub mod advice;
mod allocator;
mod registrar;

pub use allocator::Allocator;
pub use registrar::{Registrar, routes};
