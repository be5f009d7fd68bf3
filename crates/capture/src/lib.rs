//! Analysis of Multipath TCP and PPP captures.
//!
//! [`mptcp`] and [`ppp`] hold the analyses. Each reads an [`Input`] and returns a [`Report`], which writes itself as
//! tables or as JSON. Damage part-way through a file is a warning in the report, not an [`Error`].

#![forbid(unsafe_code)]

mod error;
mod input;
pub mod mptcp;
mod output;
mod packet;
mod pcap;
pub mod ppp;
mod summary;
mod text;
mod time;

use std::io::{self, Write};

pub use error::{Error, Result};
pub use input::Input;
pub use summary::Summary;
pub use time::Time;

/// Rises when a JSON field is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// The result of an analysis, for people or for scripts.
pub trait Report: serde::Serialize {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()>;

    /// What was wrong with the input, without stopping the analysis.
    fn warnings(&self) -> &[String];

    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut *out, &Versioned { format_version: FORMAT_VERSION, report: self })?;
        writeln!(out)
    }

    /// Writes JSON on one line, for reports that follow one another.
    fn write_json_line(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, &Versioned { format_version: FORMAT_VERSION, report: self })?;
        writeln!(out)
    }
}

#[derive(serde::Serialize)]
struct Versioned<'a, T: ?Sized> {
    format_version: u32,
    #[serde(flatten)]
    report: &'a T,
}
