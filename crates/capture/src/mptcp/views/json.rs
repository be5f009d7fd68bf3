//! A connection as JSON.

use serde::ser::{Error as _, SerializeSeq};
use serde::{Serialize, Serializer};

use super::Connections;
use crate::mptcp::{Connection, Direction, Event, Fallback, Handshake, Outline, Sides, Subflow};
use crate::mptcp::{SubflowDirection, SubflowKind};

impl Serialize for Connections<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(Some(self.numbers.len()))?;
        for connection in self.load() {
            list.serialize_element(&ConnectionJson::new(&connection.map_err(S::Error::custom)?, self.with_figures))?;
        }
        list.end()
    }
}

/// 64-bit numbers are strings, since most readers of JSON would round them.
#[derive(Serialize)]
struct ConnectionJson<'a> {
    #[serde(flatten)]
    outline: &'a Outline,
    version: Option<u8>,
    start_captured: bool,
    fallback: Option<Fallback>,
    failed_joins: usize,
    checksums: bool,
    dss_seen: bool,
    keys: Sides<Option<String>>,
    tokens: Sides<Option<String>>,
    notes: Vec<String>,
    subflows: Vec<SubflowJson<'a>>,
    #[serde(flatten)]
    figures: Option<FiguresJson<'a>>,
}

#[derive(Serialize)]
struct FiguresJson<'a> {
    sent_by: &'a Sides<Direction>,
    events: &'a [Event],
    events_omitted: u64,
}

#[derive(Serialize)]
struct SubflowJson<'a> {
    #[serde(flatten)]
    outline: &'a Outline,
    kind: SubflowKind,
    handshake: Handshake,
    handshake_seconds: Option<f64>,
    backup: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    sent_by: Option<&'a Sides<SubflowDirection>>,
}

impl<'a> ConnectionJson<'a> {
    fn new(connection: &'a Connection, with_figures: bool) -> Self {
        let subflow = |subflow: &'a Subflow| SubflowJson {
            outline: &subflow.outline,
            kind: subflow.kind,
            handshake: subflow.handshake,
            handshake_seconds: subflow.handshake_seconds,
            backup: subflow.backup,
            sent_by: with_figures.then_some(&subflow.sent_by),
        };

        Self {
            outline: &connection.outline,
            version: connection.version,
            start_captured: connection.start_captured,
            fallback: connection.fallback,
            failed_joins: connection.failed_joins(),
            checksums: connection.checksums,
            dss_seen: connection.dss_seen,
            keys: Sides::from_fn(|side| connection.keys[side].map(|key| format!("{key:016x}"))),
            tokens: Sides::from_fn(|side| connection.tokens[side].map(|token| format!("{token:08x}"))),
            notes: connection.notes(),
            subflows: connection.subflows.iter().map(subflow).collect(),
            figures: with_figures.then(|| FiguresJson {
                sent_by: &connection.sent_by,
                events: &connection.events,
                events_omitted: connection.events_omitted,
            }),
        }
    }
}
