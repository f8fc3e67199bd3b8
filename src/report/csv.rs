//! CSV, with every digit of each figure and an empty cell for what was not measured.

use anyhow::Result;
use base::text::printable;

use super::{Cell, Sheet};

pub fn write(sheet: &Sheet) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(&sheet.columns)?;
    for row in &sheet.rows {
        writer.write_record(row.iter().map(field))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn field(cell: &Cell) -> String {
    match cell {
        Cell::Empty => String::new(),
        // A spreadsheet would run these as a formula.
        Cell::Text(text) | Cell::Figure(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", printable(text))
        }
        Cell::Text(text) | Cell::Figure(text) => printable(text),
        Cell::Count(count) => count.to_string(),
        Cell::Number(number) => number.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        let sheet = Sheet::new(&["a", "b", "c", "d"], [vec!["=1+1".into(), "x,\"y\"".into(), Cell::Empty, 0.5.into()]]);
        assert_eq!(write(&sheet).unwrap(), "a,b,c,d\n'=1+1,\"x,\"\"y\"\"\",,0.5\n");
    }
}
