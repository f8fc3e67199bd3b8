//! Real libibverbs and the kernel's soft-RoCE, in a guest. tests/lab/README.md says how to add a test.

mod accelerators;
mod cluster;
mod guest;
mod isolation;
mod perftest;
#[path = "../support/mod.rs"]
mod support;
mod verbs;
