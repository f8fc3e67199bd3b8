//! The frame that every kind of result has as HTML.

use askama::Template;

use super::json::Head;
use super::{Document, Report, comparison};

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a, T: Template> {
    head: &'a Head,
    main: T,
    baseline: Option<comparison::Page>,
}

pub fn write<R: Report>(document: &Document<R>) -> askama::Result<String> {
    let baseline = document.body.baseline().map(comparison::section_of_baseline);
    Page { head: &document.head, main: document.body.html(), baseline }.render()
}
