//! Senders by receivers. Each square is the slowest of its flows.

use std::collections::HashMap;

use askama::Template;
use cluster::traffic::result::{FlowRate, SLOW_SHARE, TrafficResult};
use plan::units::show_number;

/// With more hosts, a square stands for several neighbours in the list.
const MOST_SQUARES: usize = 64;
const SQUARES_WITH_FIGURES: usize = 16;

#[derive(Template)]
#[template(path = "traffic_map.html")]
pub struct HeatMap<'a> {
    /// The first host of each row and column.
    names: Vec<&'a str>,
    rows: Vec<Vec<Option<Square>>>,
    has_figures: bool,
}

#[derive(Clone)]
struct Square {
    class: &'static str,
    figure: String,
    words: String,
}

fn square(flow: &FlowRate) -> Square {
    let class = match flow.share() {
        _ if flow.error.is_some() => "fail",
        None => "untested",
        Some(..SLOW_SHARE) if !flow.is_slow() => "untested",
        Some(..0.5) => "fail",
        Some(..SLOW_SHARE) => "warn",
        Some(..0.97) => "low",
        Some(_) => "pass",
    };
    Square { class, figure: flow.gbps.map_or("-".into(), show_number), words: super::flow::describe(flow) }
}

impl<'a> HeatMap<'a> {
    pub fn new(result: &'a TrafficResult) -> Self {
        let together = result.hosts.len().div_ceil(MOST_SQUARES).max(1);
        let names: Vec<&str> = result.hosts.iter().step_by(together).map(String::as_str).collect();
        let places: HashMap<&String, usize> =
            result.hosts.iter().zip(0..).map(|(host, place)| (host, place / together)).collect();
        let mut rows = vec![vec![None; names.len()]; names.len()];
        let unmeasured = result.flows.iter().filter(|flow| flow.moved_gbps().is_none());
        for flow in result.slowest_first().into_iter().map(|place| &result.flows[place]).chain(unmeasured) {
            if let Some((from, to)) = places.get(&flow.from.host).zip(places.get(&flow.to.host)) {
                rows[*from][*to].get_or_insert_with(|| square(flow));
            }
        }
        Self { has_figures: names.len() <= SQUARES_WITH_FIGURES, names, rows }
    }
}
