//! What the people on a flight would have noticed.

use std::ops::Range;
use std::time::Duration;

use channel::flight::Schedule;

use super::{CHAT, INSTRUMENT, INSTRUMENT_EVERY};
use crate::{Record, Traffic};

#[derive(Clone, Debug, PartialEq)]
pub struct Figures {
    pub chat_breaks: usize,
    /// From sending a line to reading its echo.
    pub chat_median: Duration,
    pub chat_p95: Duration,
    pub images: usize,
    pub images_failed: usize,
    /// `None` if no image arrived.
    pub image_mean: Option<Duration>,
    pub image_longest: Option<Duration>,
    /// Between one instrument packet's arrival and the next.
    pub spacing_p99: Duration,
    /// The share of instrument packets that never came.
    pub instrument_loss: f64,
    /// The longest that a flow waited for its next data with some link working all the while.
    pub longest_stall: Range<Duration>,
}

impl Figures {
    pub(super) fn new(schedule: &Schedule, chats: &[&Record], images: &[&Record], instrument: &Record) -> Figures {
        let answers = || chats.iter().flat_map(|chat| &chat.messages).map(|&(_, delay)| delay);
        let times: Vec<_> = images.iter().filter_map(|image| image.took()).collect();
        let arrivals: Vec<_> = message_arrivals(instrument, INSTRUMENT).map(|(_, arrived)| arrived).collect();

        // A connection is over by the time its successor starts.
        let ends = |records: &[&Record]| -> Vec<_> {
            let successors = records.iter().skip(1).map(|next| next.started).chain([schedule.length]);
            records.iter().zip(successors).map(|(record, next)| record.finished.unwrap_or(next)).collect()
        };
        let mut waits = Vec::new();
        chats.iter().zip(ends(chats)).for_each(|(chat, end)| waits.extend(chat_waits(chat, end)));
        for (image, end) in images.iter().zip(ends(images)) {
            waits.extend(gaps(image.started, image.progress.iter().map(|&(at, _)| at), end));
        }
        let silences = gaps(instrument.started, arrivals.iter().copied(), schedule.length);
        waits.extend(silences.map(|gap| gap.start + INSTRUMENT_EVERY..gap.end));

        Figures {
            chat_breaks: chats.iter().filter(|chat| chat.reset.is_some()).count(),
            chat_median: Record::quantile(answers(), 0.5),
            chat_p95: Record::quantile(answers(), 0.95),
            images: times.len(),
            images_failed: images.len() - times.len(),
            image_mean: times.iter().sum::<Duration>().checked_div(times.len() as u32),
            image_longest: times.iter().copied().max(),
            spacing_p99: Record::quantile(arrivals.windows(2).map(|pair| pair[1] - pair[0]), 0.99),
            instrument_loss: 1.0 - arrivals.len() as f64 / instrument.sent as f64,
            longest_stall: longest_outside(&waits, &schedule.outages()),
        }
    }

    pub fn stall(&self) -> Duration {
        self.longest_stall.end - self.longest_stall.start
    }
}

/// When each message was sent, and when it arrived.
fn message_arrivals(record: &Record, traffic: Traffic) -> impl Iterator<Item = (Duration, Duration)> {
    record.messages.iter().map(move |&(number, delay)| {
        let sent = traffic.sent_at(record.started, number);
        (sent, sent + delay)
    })
}

/// The spans in which a line was unanswered and no answer came.
fn chat_waits(chat: &Record, end: Duration) -> impl Iterator<Item = Range<Duration>> {
    let unanswered = (CHAT.sent_at(chat.started, chat.messages.len() as u64), end);
    message_arrivals(chat, CHAT)
        .chain([unanswered])
        .scan(chat.started, |last, (sent, answered)| Some(sent.max(std::mem::replace(last, answered))..answered))
}

fn gaps(
    start: Duration,
    arrivals: impl Iterator<Item = Duration>,
    end: Duration,
) -> impl Iterator<Item = Range<Duration>> {
    arrivals.chain([end]).scan(start, |last, at| Some(std::mem::replace(last, at)..at))
}

/// The longest piece of any wait that lies between two outages.
fn longest_outside(waits: &[Range<Duration>], outages: &[Range<Duration>]) -> Range<Duration> {
    let starts = [Duration::ZERO].into_iter().chain(outages.iter().map(|outage| outage.end));
    let between = starts.zip(outages.iter().map(|outage| outage.start).chain([Duration::MAX]));
    let pieces = between.flat_map(|(from, to)| waits.iter().map(move |wait| wait.start.max(from)..wait.end.min(to)));
    pieces.filter(|piece| !piece.is_empty()).max_by_key(|piece| piece.end - piece.start).unwrap_or_default()
}
