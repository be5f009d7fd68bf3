//! The answers as tables for people, and as CSV.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use model::status::table;
use model::units::{Period, Size};

use crate::batch::EventKind;
use crate::query::{Event, Events, Usage, UsageRow};

fn or_dash(text: &Option<String>) -> String {
    text.clone().unwrap_or("-".into())
}

fn heading(f: &mut Formatter<'_>, text: impl Display, clock_set: bool) -> fmt::Result {
    let doubt = if clock_set { "" } else { " The clock is not set, so the latest times are too early." };
    writeln!(f, "{text}{doubt}")
}

impl Display for Usage {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (Some(first), Some(end)) = (self.rows.first(), self.rows.iter().map(|row| row.end).max()) else {
            return heading(f, "No usage is recorded for that time.", self.clock_set);
        };
        let [from, to] = [first.start, end].map(|time| time.strftime("%F %R"));
        heading(f, format_args!("From {from} to {to}, UTC."), self.clock_set)?;
        let has_steps = self.rows.iter().any(|row| (row.start, row.end) != (first.start, end));
        let cells = |row: &UsageRow| {
            let length = Period(row.end.duration_since(row.start).unsigned_abs());
            [
                or_dash(&has_steps.then(|| row.start.strftime("%F %R").to_string())),
                or_dash(&has_steps.then(|| length.to_string())),
                row.kind.name().into(),
                or_dash(&row.router),
                row.id.clone(),
                or_dash(&row.name),
                or_dash(&row.lan),
                Size(row.down_bytes).to_string(),
                Size(row.up_bytes).to_string(),
                Size(row.down_bytes.saturating_add(row.up_bytes)).to_string(),
            ]
        };
        let heads = ["FROM", "FOR", "KIND", "ROUTER", "ID", "NAME", "LAN", "DOWN", "UP", "TOTAL"];
        table(f, heads, self.rows.iter().map(cells))
    }
}

impl Display for Events {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let text = if self.events.is_empty() { "No event is recorded for that time." } else { "Times are in UTC." };
        heading(f, text, self.clock_set)?;
        let cells = |event: &Event| {
            [
                event.start.strftime("%F %T").to_string(),
                format!(
                    "{}{}",
                    Period(Duration::from_secs(event.length_s)),
                    if event.ongoing { " so far" } else { "" }
                ),
                or_dash(&event.router),
                event.link.as_ref().map_or("outage".into(), |link| format!("link {link}")),
                event.state.clone(),
                event.cause.clone(),
                if event.changes > 1 { format!("{} changes", event.changes) } else { event.detail.clone() },
            ]
        };
        table(f, ["FROM", "FOR", "ROUTER", "WHAT", "STATE", "CAUSE", "DETAIL"], self.events.iter().map(cells))
    }
}

/// A spreadsheet runs a cell that starts like a formula, and converts one that looks like a number or a date.
/// After an apostrophe, it does neither.
fn as_text(text: &str) -> String {
    if text.starts_with(|first: char| !first.is_alphabetic()) { format!("'{text}") } else { text.into() }
}

fn optional_text(text: &Option<String>) -> String {
    as_text(text.as_deref().unwrap_or_default())
}

fn csv<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    // All text is quoted, for the spreadsheets that also split cells at semicolons.
    let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    for row in [heads.map(str::to_owned)].into_iter().chain(rows) {
        writer.write_record(row).expect("rows of one length are written to memory");
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

impl Usage {
    pub fn csv(&self) -> String {
        let cells = |row: &UsageRow| {
            [
                row.start.to_string(),
                row.end.to_string(),
                row.kind.name().into(),
                optional_text(&row.router),
                // A device's id is an address, which the kernel gave.
                if row.kind == crate::counts::Kind::Device { row.id.clone() } else { as_text(&row.id) },
                optional_text(&row.name),
                optional_text(&row.lan),
                row.up_bytes.to_string(),
                row.down_bytes.to_string(),
            ]
        };
        let heads = ["start", "end", "kind", "router", "id", "name", "lan", "up_bytes", "down_bytes"];
        csv(heads, self.rows.iter().map(cells))
    }
}

impl Events {
    pub fn csv(&self) -> String {
        let cells = |event: &Event| {
            [
                event.start.to_string(),
                event.length_s.to_string(),
                event.ongoing.to_string(),
                if event.kind == EventKind::Outage { "outage" } else { "link" }.into(),
                optional_text(&event.router),
                optional_text(&event.link),
                event.state.clone(),
                event.cause.clone(),
                as_text(&event.detail),
                event.changes.to_string(),
            ]
        };
        let heads = ["start", "length_s", "ongoing", "kind", "router", "link", "state", "cause", "detail", "changes"];
        csv(heads, self.events.iter().map(cells))
    }
}
