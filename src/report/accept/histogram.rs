//! How the NICs' figures are distributed.

use crate::cluster::verdict::{Acceptance, Grade, NicVerdict};
use crate::plan::units::show_number;

const BINS: usize = 40;
const BAR_WIDTH: usize = 8;
const HEIGHT: f64 = 90.0;

type Figure = fn(&NicVerdict) -> Option<f64>;

pub fn write(result: &Acceptance) -> String {
    let figures: [(&str, Figure); 4] = [
        ("Between hosts, Gb/s", NicVerdict::gbps),
        ("Read latency, µs", |nic| nic.latency_us),
        ("Loopback on host memory, Gb/s", |nic| nic.host_loopback_gbps),
        ("Loopback on GPU memory, Gb/s", |nic| nic.gpu_loopback_gbps),
    ];
    let charts: String = figures.iter().filter_map(|(title, figure)| chart(title, &result.nics, *figure)).collect();
    if charts.is_empty() {
        return charts;
    }
    format!(
        "<h2>Distributions</h2>\n<p class=\"faint\">NICs on a logarithmic scale, so that one shows beside thousands. \
         A bar is coloured like its best NIC.</p>\n<div class=\"charts\">{charts}</div>\n"
    )
}

fn chart(title: &str, nics: &[NicVerdict], figure: Figure) -> Option<String> {
    let values: Vec<(f64, Grade)> = nics.iter().filter_map(|nic| Some((figure(nic)?, nic.status))).collect();
    let top = round_up(values.iter().map(|(value, _)| *value).reduce(f64::max).filter(|most| *most > 0.0)?);
    let mut bins = [(0usize, Grade::Fail); BINS];
    for (value, status) in values {
        let bin = &mut bins[((value / top * BINS as f64) as usize).min(BINS - 1)];
        *bin = (bin.0 + 1, bin.1.min(status));
    }
    let most = bins.iter().map(|(count, _)| *count).max()?;
    let bar = |(index, (count, status)): (usize, &(usize, Grade))| {
        let height = HEIGHT * (*count as f64).ln_1p() / (most as f64).ln_1p();
        let [low, high] = [index, index + 1].map(|edge| show_number(top * edge as f64 / BINS as f64));
        let (x, y, width, class) = (40 + index * BAR_WIDTH, 115.0 - height, BAR_WIDTH - 1, status.name());
        format!(
            "<rect class=\"is-{class}\" x=\"{x}\" y=\"{y:.1}\" width=\"{width}\" height=\"{height:.1}\">\
             <title>{count} from {low} to {high}</title></rect>"
        )
    };
    let bars: String = bins.iter().enumerate().filter(|(_, (count, _))| *count > 0).map(bar).collect();
    let tick = |quarter: usize| {
        let (x, value) = (40 + quarter * BINS * BAR_WIDTH / 4, show_number(top * quarter as f64 / 4.0));
        format!(
            "<text x=\"{x}\" y=\"131\" text-anchor=\"middle\">{}</text>",
            value.trim_end_matches('0').trim_end_matches('.')
        )
    };
    Some(format!(
        "<svg role=\"img\" aria-label=\"{title}\" viewBox=\"0 0 380 136\" width=\"380\">\
         <text x=\"40\" y=\"14\">{title}</text>\
         <text x=\"34\" y=\"34\" text-anchor=\"end\">{most}</text>\
         <path d=\"M40 25V115.5H360\" fill=\"none\" stroke=\"#9aa4b1\"/>{bars}{}</svg>\n",
        (0..=4).map(tick).collect::<String>()
    ))
}

/// To a number whose quarters are easy to read.
fn round_up(value: f64) -> f64 {
    let decade = 10f64.powf(value.log10().floor());
    let steps = [1.2, 1.6, 2.0, 2.4, 3.2, 4.0, 4.8, 6.0, 8.0].into_iter().map(|step| step * decade);
    steps.into_iter().find(|top| *top >= value).unwrap_or(10.0 * decade)
}
