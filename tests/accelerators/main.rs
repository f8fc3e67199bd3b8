//! Accelerator memory: the backends by themselves, `copy`, and RDMA runs, over the stand-ins in tests/lab.
#![cfg(all(feature = "rocm", feature = "mlu", feature = "cuda"))]

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod conformance;
mod copy;
mod devices;
mod models;
mod rdma;
mod registration;
mod runtimes;

fn rows<'a>(result: &'a serde_json::Value, list: &str) -> &'a [serde_json::Value] {
    result[list].as_array().unwrap()
}
