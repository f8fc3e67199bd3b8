//! Timed loops, statistics, the payload and its check, and the results that they give.

mod atomics;
pub mod bandwidth;
pub mod clock;
pub mod copy;
pub mod dips;
pub mod drift;
mod intervals;
pub mod latency;
mod lossy;
pub mod mesh;
mod off_cpu;
mod pacer;
pub mod pattern;
pub mod payload;
mod progress;
pub mod registration;
pub mod result;
pub mod row;
pub mod samples;
pub mod send_window;
pub mod series;
pub mod stop;
pub mod tap;
mod transfer;
pub mod verify;
pub mod workers;
