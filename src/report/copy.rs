//! The result of `copy`.
