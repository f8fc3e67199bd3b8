//! The frame that every kind of result has as HTML.

use askama::Template;

use super::json::Head;
use super::{Document, Report};

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a, T: Template> {
    head: &'a Head,
    main: T,
}

pub fn write<R: Report>(document: &Document<R>) -> askama::Result<String> {
    Page { head: &document.head, main: document.body.html() }.render()
}
