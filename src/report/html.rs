//! Self-contained pages: no script, and nothing to fetch. Templates escape every value unless it is marked `safe`,
//! which only other templates are.

use std::fmt;

use askama::Template;
use askama::filters::Escaper;
use base::text::printable;

use super::Sheet;

/// The escaper of every template; see askama.toml.
#[derive(Clone, Copy)]
pub struct Escape;

impl Escaper for Escape {
    fn write_escaped_str<W: fmt::Write>(&self, mut to: W, text: &str) -> fmt::Result {
        // XML also forbids control characters and these two.
        let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
        to.write_str(&html_escape::encode_quoted_attribute(&text))
    }
}

#[derive(Template)]
#[template(path = "table.html")]
pub struct Table {
    sheet: Sheet,
    /// By column.
    figures: Vec<bool>,
}

impl Table {
    pub fn new(sheet: Sheet) -> Self {
        Self { figures: (0..sheet.columns.len()).map(|column| sheet.has_figures_in(column)).collect(), sheet }
    }
}

/// Tables under their titles, and then paragraphs.
#[derive(Template)]
#[template(path = "sections.html")]
pub struct Sections {
    pub tables: Vec<(String, Table)>,
    pub notes: Vec<String>,
}

/// A terminal's text under a heading.
#[derive(Template)]
#[template(path = "preformatted.html")]
pub struct Preformatted {
    pub title: String,
    pub text: String,
}
