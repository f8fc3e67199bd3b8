//! The frame of a self-contained page: no script, and nothing to fetch.

use super::{Cell, Document, Report, Sheet};

pub fn escape(text: &str) -> String {
    html_escape::encode_quoted_attribute(&crate::text::printable(text)).into_owned()
}

pub fn page<R: Report>(document: &Document<R>) -> String {
    let (kind, head) = (R::KIND, &document.head);
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n\
         <link rel=\"icon\" href=\"data:,\"><title>rdma-gpu-bench {kind}</title>\n<style>{}</style></head>\n\
         <body><header><b>rdma-gpu-bench {kind}</b> <span>started {} · version {}</span></header>\n\
         <main>\n{}</main></body></html>\n",
        include_str!("page.css"),
        escape(&head.started),
        escape(&head.version),
        document.body.html(),
    )
}

pub fn table(sheet: &Sheet) -> String {
    let class = |figure| if figure { " class=\"figure\"" } else { "" };
    let figures: Vec<bool> =
        (0..sheet.columns.len()).map(|column| sheet.rows.iter().any(|row| row[column].is_figure())).collect();
    let head = |(name, figure): (&String, &bool)| format!("<th{}>{}</th>", class(*figure), escape(name));
    let cell = |(cell, figure): (&Cell, &bool)| format!("<td{}>{}</td>", class(*figure), escape(&cell.shown()));
    let row = |row: &Vec<Cell>| format!("<tr>{}</tr>\n", row.iter().zip(&figures).map(cell).collect::<String>());
    format!(
        "<div class=\"scroll\"><table><thead><tr>{}</tr></thead><tbody>\n{}</tbody></table></div>\n",
        sheet.columns.iter().zip(&figures).map(head).collect::<String>(),
        sheet.rows.iter().map(row).collect::<String>(),
    )
}
