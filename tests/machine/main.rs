//! `devices`, `doctor` and a run's context, on sysfs trees that the tests build.

mod context;
mod damaged;
mod doctor;
mod fabric;
mod pairing;
mod queues;
#[path = "../support/mod.rs"]
mod support;
mod tree;
