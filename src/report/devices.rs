//! The result of `devices`.
