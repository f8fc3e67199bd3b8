//! Timed loops, statistics, patterns, and the rows that they give.

pub mod copy;
pub mod pattern;
pub mod row;
