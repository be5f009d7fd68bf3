//! Tables and quantities for people.

use std::io::{self, Write};

use crate::Summary;

/// Rows that a table holds back to size its columns. Longer tables are written as they grow.
const ROWS_HELD: usize = 1000;

pub struct Table<'a> {
    out: &'a mut dyn Write,
    right_aligned: Vec<bool>,
    widths: Vec<usize>,
    rows: Vec<Vec<String>>,
}

impl<'a> Table<'a> {
    /// A heading that starts with `>` aligns its column to the right.
    pub fn new(out: &'a mut dyn Write, headings: &[&str]) -> Self {
        Self {
            out,
            right_aligned: headings.iter().map(|heading| heading.starts_with('>')).collect(),
            widths: vec![0; headings.len()],
            rows: vec![headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()).collect()],
        }
    }

    pub fn row(&mut self, cells: &[&dyn ToString]) -> io::Result<()> {
        self.rows.push(cells.iter().map(|cell| cell.to_string()).collect());
        if self.rows.len() >= ROWS_HELD { self.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        for row in &self.rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        for row in self.rows.drain(..) {
            let columns = row.iter().zip(&self.widths).zip(&self.right_aligned);
            let line: String = columns
                .map(
                    |((cell, &width), &right)| {
                        if right { format!("{cell:>width$}  ") } else { format!("{cell:width$}  ") }
                    },
                )
                .collect();
            writeln!(self.out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// Three significant digits with a decimal prefix: `1.25 MB`.
fn scaled(mut value: f64, unit: &str) -> String {
    let mut prefix = "";
    for larger in ["k", "M", "G", "T"] {
        if value.abs() >= 999.5 {
            value /= 1000.0;
            prefix = larger;
        }
    }
    let decimals = match value.abs() {
        _ if prefix.is_empty() => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {prefix}{unit}")
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, "B")
}

pub fn rate(bits_per_second: f64) -> String {
    scaled(bits_per_second, "bit/s")
}

pub fn seconds(seconds: f64) -> String {
    match seconds.abs() {
        0.0 => "0 s".to_owned(),
        ..0.01 => format!("{:.2} ms", seconds * 1e3),
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..100.0 => format!("{seconds:.2} s"),
        _ => format!("{seconds:.0} s"),
    }
}

/// `min/mean/max`, in the one unit that suits the mean.
pub fn spread(summary: Summary) -> String {
    let (scale, decimals, unit) = match summary.mean_seconds {
        ..0.01 => (1e3, 2, "ms"),
        ..1.0 => (1e3, 0, "ms"),
        _ => (1.0, 2, "s"),
    };
    let values = [summary.min_seconds, summary.mean_seconds, summary.max_seconds];
    format!("{} {unit}", values.map(|value| format!("{:.decimals$}", value * scale)).join("/"))
}

pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// `1 packet`, `2 packets`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
