//! What sysfs says about this machine.

pub mod ceiling;
pub mod counters;
pub mod pairing;
