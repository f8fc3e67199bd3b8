//! Text on its way to a terminal.

use std::fmt::Display;
use std::io::Write;

use crate::time::Timestamp;

/// `text` on one line, with everything that could steer a terminal spelled out. For text from a peer, a file or sysfs.
pub fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// One line on stderr. A closed stderr is no reason to stop.
pub fn say(line: impl Display) {
    let _ = std::io::stderr().write_all((printable(&line.to_string()) + "\n").as_bytes());
}

/// One line on stderr, after the time in UTC.
pub fn log(line: impl Display) {
    say(format_args!("{} {line}", Timestamp::now().to_the_second()));
}

pub fn warn(line: impl Display) {
    say(format_args!("warning: {line}"));
}

/// "1 host", "2 hosts".
pub fn count(number: usize, noun: &str) -> String {
    match noun {
        _ if number == 1 => format!("1 {noun}"),
        "leaf" => format!("{number} leaves"),
        "switch" => format!("{number} switches"),
        _ => format!("{number} {noun}s"),
    }
}

/// Sorts names as people count them: mlx5_2 before mlx5_10.
pub fn natural_key(name: &str) -> (String, usize, String) {
    (name.trim_end_matches(|c: char| c.is_ascii_digit()).into(), name.len(), name.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_and_line_breaks_are_spelled_out() {
        assert_eq!(super::printable("a\x1b[2J\nµ\u{202e}\u{9b}"), "a\\u{1b}[2J\\nµ\\u{202e}\\u{9b}");
    }
}
