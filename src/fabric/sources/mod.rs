//! Where the graph comes from: saved files, and what a host can ask without changing anything.

pub mod diags;
pub mod file;
mod forwarding_tables;
mod ibdiagnet;
mod ibnetdiscover;
pub mod lldp;
pub mod lldp_listener;
pub mod port_errors;
pub mod slurm;
mod subnet_list;
pub mod tracer;

use regex_lite::Regex;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is sound")
}

/// The lines with their numbers, without the spaces around them.
fn numbered(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.split_terminator(if text.contains('\n') { '\n' } else { '\r' }).map(str::trim))
}

fn hexadecimal(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
}

/// A lane's rate in Gb/s, by its generation or by the number that stands for it.
fn lane_gbps(speed: &str) -> Option<f64> {
    let generations = [
        ("SDR", 2.5),
        ("DDR", 5.0),
        ("QDR", 10.0),
        ("FDR10", 10.0),
        ("FDR", 14.0),
        ("EDR", 25.0),
        ("HDR", 50.0),
        ("NDR", 100.0),
        ("XDR", 200.0),
    ];
    generations.into_iter().find(|(name, gbps)| *name == speed || speed.parse() == Ok(*gbps)).map(|(_, gbps)| gbps)
}

fn link_gbps(lanes: &str, speed: &str) -> Option<f64> {
    Some(f64::from(lanes.parse::<u8>().ok().filter(|lanes| *lanes > 0)?) * lane_gbps(speed)?)
}
