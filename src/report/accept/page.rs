//! The page for sign-off.

use askama::Template;
use judge::evidence::SoakPoint;
use judge::verdict::{Acceptance, Remark};

use super::fabric_map::FabricMap;
use super::heat_map::HeatMap;
use super::histogram::{self, Histogram};
use super::repairs::{Repair, repaired};
use super::summary::{caveats, dips, method, omission, remark, sources, tally};
use crate::report::chart::{Chart, draw_over_time};
use crate::report::html::Table;

/// A longer list would push the rest of the page out of sight, so its tail is folded.
const REPAIRS_IN_SIGHT: usize = 12;

#[derive(Template)]
#[template(path = "accept.html")]
pub struct SignOff<'a> {
    result: &'a Acceptance,
    in_sight: Vec<Repair<'a>>,
    folded: Vec<Repair<'a>>,
    heat_map: HeatMap<'a>,
    fabric_map: FabricMap,
    histograms: Vec<Histogram>,
    remark_lists: [(&'static str, &'a [Remark]); 2],
    inventory: Table,
    rails: Table,
    soak: Option<Chart>,
}

impl<'a> SignOff<'a> {
    pub fn new(result: &'a Acceptance) -> Self {
        let mut in_sight = super::repairs::repairs(result);
        let heat_map = HeatMap::new(result, &in_sight);
        let fabric_map = FabricMap::new(result, &in_sight);
        let folded = in_sight.split_off(REPAIRS_IN_SIGHT.min(in_sight.len()));
        Self {
            result,
            in_sight,
            folded,
            heat_map,
            fabric_map,
            histograms: histogram::of(result),
            remark_lists: [("Differences between hosts", &result.differences), ("Notes", &result.notes)],
            soak: soak_chart(result),
            inventory: Table::new(super::summary::inventory(result)),
            rails: Table::new(super::summary::rails(result)),
        }
    }
}

fn soak_chart(result: &Acceptance) -> Option<Chart> {
    let line =
        |gbps: fn(&SoakPoint) -> f64| result.evidence.series.iter().map(|point| (point.time, gbps(point))).collect();
    let mean = line(|point| point.gbps / point.flows.max(1) as f64);
    draw_over_time(
        "The soak in Gb/s",
        vec![("mean of the flows", mean), ("slowest flow", line(|point| point.slowest_gbps))],
    )
}
