//! A cluster's verdict.
