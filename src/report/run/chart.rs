//! Lines against message size, as inline SVG.

use askama::Template;

use crate::plan::units::{show_number, show_round_number, show_size};

/// The edges of the plot in the template's picture.
const LEFT: f64 = 64.0;
const RIGHT: f64 = 540.0;
const TOP: f64 = 34.0;
const BOTTOM: f64 = 258.0;
/// The room that a size's label needs.
const LABEL_WIDTH: f64 = 40.0;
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

#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    title: String,
    axis: String,
    values: Vec<Tick>,
    sizes: Vec<Tick>,
    lines: Vec<DrawnLine>,
}

struct Tick {
    at: f64,
    label: String,
}

struct DrawnLine {
    name: String,
    colour: &'static str,
    points: Vec<Point>,
}

struct Point {
    x: f64,
    y: f64,
    label: String,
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

/// `None` when there is no point to draw.
pub fn draw(title: &str, lines: Vec<Line>, scale: Scale) -> Option<Chart> {
    draw_against("message size in bytes", title, lines, scale)
}

/// The same against another count, which `axis` names.
pub fn draw_against(axis: &str, title: &str, mut lines: Vec<Line>, scale: Scale) -> Option<Chart> {
    for line in &mut lines {
        line.points.retain(|(size, value)| *size > 0 && value.is_normal() && *value > 0.0);
        line.points.sort_by_key(|point| point.0);
    }
    lines.retain(|line| !line.points.is_empty());
    let points = || lines.iter().flat_map(|line| &line.points);
    let mut sizes: Vec<u64> = points().map(|point| point.0).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let (smallest, largest) = (*sizes.first()?, *sizes.last()?);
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

    let values = ticks.iter().map(|&tick| Tick { at: y(tick), label: show_round_number(tick) }).collect();
    let mut sizes: Vec<Tick> = sizes.into_iter().map(|size| Tick { at: x(size), label: show_size(size) }).collect();
    sizes.dedup_by(|next, kept| next.at < kept.at + LABEL_WIDTH);
    let point = |(size, value): (u64, f64)| Point {
        x: x(size),
        y: y(value),
        label: format!("{}: {}", show_size(size), show_number(value)),
    };
    let drawn = |(line, colour): (Line, &'static str)| DrawnLine {
        name: line.name,
        colour,
        points: line.points.into_iter().map(point).collect(),
    };
    Some(Chart {
        title: title.into(),
        axis: axis.into(),
        values,
        sizes,
        lines: lines.into_iter().zip(COLOURS.into_iter().cycle()).map(drawn).collect(),
    })
}
