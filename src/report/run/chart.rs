//! Lines against message size, as inline SVG.

use std::fmt::Write;

use crate::plan::units::{show_number, show_size};
use crate::report::html::escape;

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 300.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 34.0;
const BOTTOM: f64 = HEIGHT - 42.0;
/// Okabe and Ito's colours, which stay apart for most kinds of colour blindness.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

pub struct Line {
    pub name: String,
    /// A size and its value.
    pub points: Vec<(u64, f64)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    FromZero,
    Logarithmic,
}

/// Round values that enclose `low` and `high`, in rising order.
fn ticks(low: f64, high: f64, scale: Scale) -> Vec<f64> {
    if scale == Scale::Logarithmic {
        let (first, last) = (low.log10().floor() as i32, high.log10().ceil() as i32);
        return (first..=last.max(first + 1)).map(|power| 10_f64.powi(power)).collect();
    }
    let unit = 10_f64.powf((high / 5.0).log10().floor());
    let step =
        [1.0, 2.0, 5.0].map(|factor| factor * unit).into_iter().find(|step| high / step <= 5.0).unwrap_or(10.0 * unit);
    (0..=(high / step).ceil() as u32).map(|count| f64::from(count) * step).collect()
}

/// Nothing, when there is no point to draw.
pub fn draw(title: &str, mut lines: Vec<Line>, scale: Scale) -> String {
    lines
        .iter_mut()
        .for_each(|line| line.points.retain(|(size, value)| *size > 0 && value.is_normal() && *value > 0.0));
    lines.retain(|line| !line.points.is_empty());
    let points = || lines.iter().flat_map(|line| &line.points);
    let mut sizes: Vec<u64> = points().map(|point| point.0).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let (Some(&smallest), Some(&largest)) = (sizes.first(), sizes.last()) else { return String::new() };
    let ticks = ticks(
        points().map(|point| point.1).fold(f64::MAX, f64::min),
        points().map(|point| point.1).fold(0.0, f64::max),
        scale,
    );
    let share = |value: f64, low: f64, high: f64| if high > low { (value - low) / (high - low) } else { 0.5 };
    let x =
        |size: u64| LEFT + (RIGHT - LEFT) * share((size as f64).ln(), (smallest as f64).ln(), (largest as f64).ln());
    let along = |value: f64| if scale == Scale::Logarithmic { value.ln() } else { value };
    let y = |value: f64| BOTTOM - (BOTTOM - TOP) * share(along(value), along(ticks[0]), along(ticks[ticks.len() - 1]));

    let title = escape(title);
    let mut svg = format!(
        "<div><h2>{title}</h2><svg width=\"{WIDTH}\" height=\"{HEIGHT}\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{title}\">"
    );
    for &tick in &ticks {
        let (at, label) = (y(tick), show_number(tick));
        let label = label.trim_end_matches('0').trim_end_matches('.');
        let _ = write!(
            svg,
            "<path d=\"M{LEFT} {at:.1}H{RIGHT}\" stroke=\"#dde2e8\"/><text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{label}</text>",
            LEFT - 8.0,
            at + 4.0
        );
    }
    let mut free_from = 0.0;
    for &size in &sizes {
        if x(size) >= free_from {
            let _ = write!(
                svg,
                "<text x=\"{:.1}\" y=\"{}\" text-anchor=\"middle\">{}</text>",
                x(size),
                BOTTOM + 18.0,
                show_size(size)
            );
            free_from = x(size) + 40.0;
        }
    }
    let _ = write!(
        svg,
        "<text x=\"{}\" y=\"{}\" text-anchor=\"middle\">message size in bytes</text>",
        LEFT.midpoint(RIGHT),
        HEIGHT - 4.0
    );
    let mut legend = String::new();
    for (line, colour) in lines.iter_mut().zip(COLOURS.iter().cycle()) {
        line.points.sort_by_key(|point| point.0);
        let (name, path) =
            (escape(&line.name), line.points.iter().map(|(size, value)| format!("{:.1},{:.1} ", x(*size), y(*value))));
        let _ = write!(
            svg,
            "<polyline points=\"{}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\"/>",
            path.collect::<String>()
        );
        for &(size, value) in &line.points {
            let tip = format!("{name}, {}: {}", show_size(size), show_number(value));
            let _ = write!(
                svg,
                "<circle cx=\"{:.1}\" cy=\"{:.1}\" r=\"3\" fill=\"{colour}\"><title>{tip}</title></circle>",
                x(size),
                y(value)
            );
        }
        let _ = write!(legend, "<tspan dx=\"12\" style=\"fill:{colour}\">● {name}</tspan>");
    }
    svg + &format!("<text x=\"{}\" y=\"16\">{legend}</text></svg></div>\n", LEFT - 12.0)
}
