//! Timed loops, statistics, patterns, and the rows that they give.

pub mod arena;
pub mod clock;
pub mod copy;
pub mod crew;
pub mod flight;
mod intervals;
pub mod pattern;
pub mod payload;
pub mod queues;
pub mod registrar;
pub mod row;
pub mod samples;
pub mod stream;
pub mod tcp_queues;
pub mod verbs_queues;
pub mod volley;
pub mod watch;
