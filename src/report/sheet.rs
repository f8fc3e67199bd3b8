//! Flat rows, which a table, a CSV file and a page are all made from.

pub struct Sheet {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    /// Not measured, or not known.
    Empty,
    Text(String),
    Count(u64),
    Number(f64),
    /// A number that has been written out, with its unit.
    Figure(String),
}

impl Sheet {
    pub fn new(columns: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> Self {
        Self { columns: columns.iter().map(|name| name.to_string()).collect(), rows: rows.into_iter().collect() }
    }

    pub fn has_figures_in(&self, column: usize) -> bool {
        self.rows.iter().any(|row| matches!(row[column], Cell::Count(_) | Cell::Number(_) | Cell::Figure(_)))
    }
}

impl Cell {
    pub fn text(value: impl ToString) -> Self {
        Cell::Text(value.to_string())
    }

    /// In the unit that fits.
    pub fn time(microseconds: impl Into<Option<f64>>) -> Self {
        microseconds.into().map(plan::units::show_microseconds).map_or(Cell::Empty, Cell::Figure)
    }

    /// Rounded for a reader.
    pub fn shown(&self) -> String {
        match self {
            Cell::Empty => "-".into(),
            Cell::Text(text) | Cell::Figure(text) => text.clone(),
            Cell::Count(count) => count.to_string(),
            Cell::Number(number) => plan::units::show_number(*number),
        }
    }
}

macro_rules! cell_from {
    ($($source:ty => $make:expr),+) => {$(
        impl From<$source> for Cell {
            fn from(value: $source) -> Self {
                $make(value)
            }
        }
    )+};
}

cell_from!(&str => Cell::text, String => Cell::Text, bool => Cell::text, u64 => Cell::Count, f64 => Cell::Number);

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Cell::Empty, Into::into)
    }
}
