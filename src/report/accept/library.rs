//! What the library of collectives used and reached, in words.

use base::hosts::compress;
use base::text::count;
use judge::collective_record::LibraryTransport;
use judge::verdict::{Acceptance, HeldRing};
use plan::units::{show_number, show_size};

pub fn both_units(gbps: f64) -> String {
    format!("{} GB/s ({} Gb/s)", show_number(gbps / 8.0), show_number(gbps))
}

/// As in "over RDMA on mlx5_[0-7], with GPUDirect".
pub fn transport(
    transport: Option<LibraryTransport>,
    network: Option<&str>,
    nics: &[String],
    gpudirect: Option<bool>,
) -> String {
    let over = match (transport, network) {
        (Some(LibraryTransport::Local), _) => return "over no network".into(),
        (Some(LibraryTransport::Sockets), _) => return "over TCP sockets".into(),
        (Some(LibraryTransport::Rdma), _) if nics.is_empty() => "over RDMA on unknown NICs".into(),
        (Some(LibraryTransport::Rdma), _) => format!("over RDMA on {}", compress(nics.iter().map(String::as_str))),
        (None, Some(network)) => format!("over the network {network:?}, whose kind is unknown"),
        (None, None) => return "over an unknown transport".into(),
    };
    over + gpudirect
        .map_or(", and GPUDirect is unknown", |it| if it { ", with GPUDirect" } else { ", without GPUDirect" })
}

pub fn ring(held: &HeldRing) -> String {
    let share = |expected: f64| {
        format!(", {}% of the expected {}", (100.0 * held.busbw_gbps / expected).floor(), both_units(expected))
    };
    let (hosts, size, share) =
        (count(held.hosts, "host"), show_size(held.size), held.expected_gbps.map(share).unwrap_or_default());
    format!("an all-reduce of {size} on a ring of {hosts} reaches {}{share}", both_units(held.busbw_gbps))
}

/// For the verdict of `accept --collectives`.
pub(super) fn lines(result: &Acceptance) -> Vec<String> {
    let Some((summary, release)) = result.library.as_ref().and_then(|it| Some((it, it.release.as_ref()?))) else {
        return Vec::new();
    };
    let used = &summary.used;
    let held = summary.ring.map(|held| {
        format!(
            "{release}, {}: {}.",
            transport(used.transport, used.network.as_deref(), &used.nics, used.gpudirect),
            ring(&held)
        )
    });
    let variables = summary
        .variables
        .iter()
        .map(|it| format!("For jobs on {}: {}", compress(it.hosts.iter().map(String::as_str)), it.text));
    held.into_iter().chain(variables).collect()
}
