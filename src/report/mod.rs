//! Results in each output format. `json`, `csv`, `html` and `table` serve every kind of result.

pub mod accept;
mod chart;
mod collective;
pub mod comparison;
mod copy;
mod csv;
mod devices;
mod doctor;
mod html;
pub mod json;
mod junit;
mod kind;
mod output;
mod page;
pub mod run;
pub mod schema;
mod sheet;
mod table;
mod traffic;
pub mod watch;

use anyhow::Result;
pub use json::Document;
pub use kind::{Export, Format, Report};
pub use output::Output;
pub use sheet::{Cell, Sheet};

pub fn render<R: Report>(document: &Document<R>, format: Format) -> Result<String> {
    match format {
        Format::Table => {
            Ok(document.head.lines() + &document.body.text() + &comparison::of_baseline(document.body.baseline()))
        }
        Format::Json => json::write(document),
        Format::Csv => csv::write(&document.body.sheet()),
        Format::Html => Ok(page::write(document)?),
        Format::Export(place) => (R::EXPORTS[place].write)(&document.body),
    }
}
