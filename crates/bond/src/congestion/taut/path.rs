//! What is known of a link apart from its rate, and the queue to keep on it.

use super::delay::Delay;
use crate::congestion::Acked;
use crate::congestion::units::Seconds;
use crate::{Mode, Time};

/// The queue to keep on a quiet, near link: enough to cover a late timer. Speed mode also covers a rate that jumps.
const TARGET: Seconds = Seconds(0.006);
const SPEED_TARGET: Seconds = Seconds(0.025);
/// A shorter queue could not be told from none.
const MIN_TARGET: Seconds = Seconds(0.003);
/// The target grows by this many jitters, each up to this long, so that jitter does not look like a queue.
const TARGET_JITTERS: f64 = 2.0;
const MOST_JITTER: Seconds = Seconds(0.01);
/// It also grows by this share of the round trip, since the prediction of the queue reaches that far ahead.
const TARGET_RTT_SHARE: f64 = 0.02;
/// It takes no more than this share of a buffer that has overflowed, which leaves room for bursts.
const BUFFER_SHARE: f64 = 0.5;
/// One packet counts for no longer than this, so that a rate that has collapsed does not excuse any delay.
pub(super) const MOST_PACKET_TIME: Seconds = Seconds(0.1);
/// The round trip is averaged over this many samples, as in RFC 6298.
const RTT_SAMPLES: f64 = 8.0;
/// A rate is measured over at least this many jitters, within these bounds, or jitter would distort it.
const READING_JITTERS: f64 = 8.0;
pub(super) const SHORTEST_READING: (Seconds, Seconds) = (Seconds(0.015), Seconds(0.1));
/// If possible it is measured over this share of a round trip, and over this many times the shortest reading.
pub(super) const READING_RTT_SHARE: f64 = 0.5;
const READING_MARGIN: f64 = 1.5;

pub(super) struct Path {
    /// The bytes in a full packet.
    pub packet: f64,
    /// The round trip without this direction's queue.
    pub rtt: Seconds,
    pub ack_interval: Seconds,
    pub delay: Delay,
    /// When the link's buffer last overflowed, and how long its queue was then.
    pub buffer: Option<(Time, Seconds)>,
    least_target: Seconds,
}

impl Path {
    pub fn new(packet: f64, mode: Mode) -> Path {
        let least_target = if mode == Mode::Speed { SPEED_TARGET } else { TARGET };
        Path {
            packet,
            rtt: Seconds::ZERO,
            ack_interval: Seconds::ZERO,
            delay: Delay::new(),
            buffer: None,
            least_target,
        }
    }

    pub fn follow_rtt(&mut self, acked: &Acked) {
        let sample = Seconds(acked.rtt.latest) - self.delay.above_base(Seconds(acked.one_way));
        self.rtt = self.rtt + (sample.max(Seconds(acked.rtt.min())) - self.rtt) / RTT_SAMPLES;
    }

    /// The queue to keep, which always has room for one packet.
    pub fn target(&self, packet_time: Seconds) -> Seconds {
        let wanted =
            self.least_target + TARGET_JITTERS * self.delay.jitter.min(MOST_JITTER) + TARGET_RTT_SHARE * self.rtt;
        let room = self.buffer.map_or(Seconds::FOREVER, |(_, depth)| BUFFER_SHARE * depth);
        let packet_time = packet_time.min(MOST_PACKET_TIME);
        (wanted + packet_time).min(room).max(MIN_TARGET).max(packet_time)
    }

    /// How long a stretch the rate is measured over, and the least that will do.
    pub fn reading_spans(&self) -> (Seconds, Seconds) {
        let least = (READING_JITTERS * self.delay.jitter).within(SHORTEST_READING);
        ((READING_RTT_SHARE * self.rtt).max(READING_MARGIN * least), least)
    }
}
