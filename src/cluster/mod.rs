//! Accepting a cluster.
