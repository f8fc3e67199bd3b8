//! Accepting a cluster.
//!
//! A [`campaign`] turns the [`schedule`] into [`job`]s, which the [`coordinator`] runs through an [`agent`] on each
//! host, and gathers [`evidence`]. The [`judge`] turns evidence and [`limits`] into a [`verdict`], and does nothing else.

pub mod agent;
pub mod campaign;
pub mod coordinator;
pub mod evidence;
pub mod fleet;
pub mod forecast;
pub mod hosts;
pub mod job;
pub mod journal;
pub mod judge;
pub mod launch;
pub mod limits;
mod protocol;
pub mod resume;
mod retest;
pub mod schedule;
mod secret;
pub mod settings;
pub mod survey;
mod uplinks;
pub mod verdict;
