//! The result of `doctor`.
