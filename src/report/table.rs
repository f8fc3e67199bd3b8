//! Aligned columns for a terminal.

use base::text::printable;

use super::Sheet;

/// Figures to the right, words to the left.
pub fn write(sheet: &Sheet) -> String {
    let header = sheet.columns.iter().map(|name| printable(name)).collect();
    let body = sheet.rows.iter().map(|row| row.iter().map(|cell| printable(&cell.shown())).collect());
    let lines: Vec<Vec<String>> = std::iter::once(header).chain(body).collect();
    let layout: Vec<(usize, bool)> = (0..sheet.columns.len())
        .map(|column| {
            let width = lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
            (width, sheet.has_figures_in(column))
        })
        .collect();
    lines.iter().map(|cells| line(cells, &layout)).collect()
}

pub fn labelled_lines(lines: Vec<(&str, String)>) -> String {
    let width = lines.iter().map(|(label, _)| label.len()).fold(7, usize::max);
    lines.iter().map(|(label, text)| format!("{label:<width$} {}\n", printable(text))).collect()
}

/// One line, each cell padded to its column's width and pushed right where that says so.
pub fn line(cells: &[String], layout: &[(usize, bool)]) -> String {
    let pad = |(cell, &(width, right))| if right { format!("{cell:>width$}") } else { format!("{cell:<width$}") };
    cells.iter().zip(layout).map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
}
