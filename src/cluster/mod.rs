//! Accepting a cluster, and running [`traffic`] on one.
//!
//! A [`campaign`] turns the [`schedule`] into [`job`]s, which the [`coordinator`] runs through an [`agent`] on each
//! host, and gathers [`evidence`], of which the switches' part comes from [`discovery`].
//! The [`judge`] turns evidence and [`limits`] into a [`verdict`], and does nothing else.

pub mod agent;
pub mod cabling;
pub mod campaign;
pub mod coordinator;
pub mod discovery;
pub mod drift;
pub mod evidence;
pub mod fabric_record;
pub mod fleet;
pub mod forecast;
pub mod hosts;
pub mod job;
pub mod journal;
pub mod judge;
pub mod launch;
pub mod limits;
mod protocol;
pub mod question;
pub mod resume;
mod retest;
pub mod schedule;
mod secret;
pub mod settings;
pub mod survey;
pub mod traffic;
mod uplinks;
pub mod verdict;
pub mod wiring;
