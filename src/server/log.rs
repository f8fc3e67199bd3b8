//! The server's log.

use std::fmt::Display;
use std::time::SystemTime;

use crate::text::say;

/// One line on stderr, after the time in UTC.
pub fn log(line: impl Display) {
    say(format_args!("{} {line}", humantime::format_rfc3339_seconds(SystemTime::now())));
}
