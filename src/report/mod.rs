//! Results in each output format. `json`, `csv`, `html` and `table` serve every kind of result.

pub mod accept;
mod copy;
mod csv;
mod devices;
mod doctor;
mod html;
pub mod json;
mod output;
pub mod run;
pub mod schema;
mod sheet;
mod table;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::failure::{Status, fail};
pub use json::Document;
pub use output::{Output, print};
pub use sheet::{Cell, Sheet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Table,
    Json,
    Csv,
    Html,
    Junit,
    Prometheus,
    Exclude,
}

/// A kind of result.
pub trait Report: Serialize + DeserializeOwned + JsonSchema {
    /// The document's `kind`.
    const KIND: &'static str;
    /// The formats that `--out` can write it in.
    const FILES: &'static [Format] = &[Format::Json, Format::Csv, Format::Html];

    fn status(&self) -> Status;

    /// For a terminal: text that is not the tool's own has been through `printable`.
    fn text(&self) -> String;

    /// Flat rows, for CSV.
    fn sheet(&self) -> Sheet;

    /// The inside of the page's `<main>`.
    fn html(&self) -> String {
        html::table(&self.sheet())
    }

    /// One of `FILES` that only this kind has.
    fn special(&self, format: Format) -> Result<String> {
        fail!(Usage, "a {} result cannot be written as {format:?}", Self::KIND)
    }
}

pub fn render<R: Report>(document: &Document<R>, format: Format) -> Result<String> {
    match format {
        Format::Table => Ok(document.body.text()),
        Format::Json => json::write(document),
        Format::Csv => csv::write(&document.body.sheet()),
        Format::Html => Ok(html::page(document)),
        Format::Junit | Format::Prometheus | Format::Exclude => document.body.special(format),
    }
}
