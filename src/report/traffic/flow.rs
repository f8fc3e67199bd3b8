//! A flow's rate in words.

use cluster::traffic::result::FlowRate;
use plan::units::show_number;

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub(super) fn describe(flow: &FlowRate) -> String {
    let rate = match (&flow.error, flow.gbps) {
        (Some(_), _) => "failed".into(),
        (_, None) => "not measured".into(),
        (_, Some(gbps)) => format!(
            "{} Gb/s{}",
            show_number(gbps),
            flow.share().map_or(String::new(), |share| format!(", {} of its share", percent(share)))
        ),
    };
    let lost = if flow.disturbed.is_some() { ", while a thread lost its CPU" } else { "" };
    format!("{}: {rate}{lost}", flow.label())
}
