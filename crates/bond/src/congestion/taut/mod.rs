//! The default controller. It keeps a link taut: always busy, with a queue of a few milliseconds and no more.
//!
//! While that queue stands, the rate at which packets arrive is the link's capacity, so the estimate follows the link
//! down and up with no probing. From the last acknowledgement and what was sent since, the sender predicts the queue
//! that a packet would meet now, and holds back while that is above the target. When the queue is seen empty the link
//! has more to give, and the sender speeds up, ever faster.

mod delay;
mod loss;
mod rival;

use tracing::debug;

use self::delay::{BIG_STEP, DIP_PACE, Delay};
use self::loss::LossJudge;
use self::rival::Rivalry;
use super::meter::Meter;
use super::{Acked, BURST, Controller, Estimate, Lost, Sibling};
use crate::Time;
use crate::link::Rtt;

/// The queue to keep, in seconds, before allowing for packet time, jitter and round trip.
const TARGET: f64 = 0.006;
const SPEED_TARGET: f64 = 0.025;
const MIN_TARGET: f64 = 0.003;
/// Packets sent before anything is known: enough for a small web object.
const INITIAL_PACKETS: f64 = 24.0;
const THRIFTY_INITIAL_PACKETS: f64 = 4.0;
/// The most by which sending exceeds the estimate, as a share of it: at the start, and later.
const START_EXCESS: f64 = 1.5;
const MAX_EXCESS: f64 = 1.0;
/// Lets the sender refill the queue after a pause.
const PACING_HEADROOM: f64 = 1.2;
/// Sending goes on for this many seconds when acknowledgements pause, as when the receiver loses its processor.
const STALL: f64 = 0.008;
const MIN_RATE: f64 = 200.0;
/// How long a queue's depth, learnt by overflowing it, is remembered.
const DEPTH_SECONDS: f64 = 20.0;
/// How long a link counts as unsteady after its rate or delay has jumped.
const UNSTEADY_SECONDS: f64 = 10.0;
const RIVAL_DIPS: u32 = 4;

/// The newest packet known to have arrived, from which the queue is predicted.
#[derive(Clone, Copy)]
struct Anchor {
    sent_at: Time,
    sent_total: u64,
    queue: f64,
}

impl Anchor {
    /// Seconds from its sending until a link of `rate` has served everything up to `sent_total`.
    fn drains_in(&self, sent_total: u64, rate: f64) -> f64 {
        self.queue + (sent_total - self.sent_total) as f64 / rate
    }
}

/// What the queue has looked like, since the packet sent at the given time.
#[derive(Clone, Copy, PartialEq)]
enum Queue {
    Empty(Time),
    Standing(Time),
}

pub(super) struct Taut {
    packet: f64,
    initial_window: f64,
    least_target: f64,
    /// Zero until the first acknowledgement.
    rate: f64,
    measured: bool,
    excess: f64,
    /// The round trip without this direction's queue.
    clear_rtt: f64,
    ack_interval: f64,
    anchor: Option<Anchor>,
    queue: Queue,
    /// Since when the queue has been above its target, and the rate before that.
    high: Option<(Time, f64)>,
    /// The rate over the last few round trips, and the best of the last several seconds.
    usual_rate: f64,
    peak: f64,
    rate_at_low_delay: Option<f64>,
    /// Since the delay was last low, a search for a rival has found none.
    found_alone: bool,
    /// Packets sent before this do not start a speed-up.
    calm_until: Time,
    slowed_at: Option<Time>,
    overflows: u32,
    depth: Option<(Time, f64)>,
    jumped_at: Option<Time>,
    meter: Meter,
    delay: Delay,
    loss: LossJudge,
    rivalry: Option<Rivalry>,
}

impl Taut {
    pub fn new(packet: f64, thrifty: bool, for_speed: bool) -> Taut {
        Taut {
            packet,
            initial_window: packet * if thrifty { THRIFTY_INITIAL_PACKETS } else { INITIAL_PACKETS },
            least_target: if for_speed { SPEED_TARGET } else { TARGET },
            rate: 0.0,
            measured: false,
            excess: START_EXCESS,
            clear_rtt: 0.0,
            ack_interval: 0.0,
            anchor: None,
            queue: Queue::Empty(Time::ZERO),
            high: None,
            usual_rate: 0.0,
            peak: 0.0,
            rate_at_low_delay: None,
            found_alone: false,
            calm_until: Time::ZERO,
            slowed_at: None,
            overflows: 0,
            depth: None,
            jumped_at: None,
            meter: Meter::default(),
            delay: Delay::new(),
            loss: LossJudge::default(),
            rivalry: None,
        }
    }

    fn packet_time(&self) -> f64 {
        self.packet / self.rate.max(MIN_RATE)
    }

    fn target(&self) -> f64 {
        let wanted = self.least_target + 2.0 * self.delay.jitter.min(0.01) + 0.02 * self.clear_rtt;
        let room = self.depth.map_or(f64::INFINITY, |(_, depth)| depth / 2.0);
        let packet = if self.measured { self.packet_time().min(0.1) } else { 0.0 };
        (wanted + packet).min(room).max(MIN_TARGET).max(packet)
    }

    fn sending_rate(&self) -> f64 {
        self.rate * (1.0 + self.excess)
    }

    /// The queue that a packet sent now would meet, if the link serves `rate`.
    fn predicted_queue(&self, now: Time, sent_total: u64, rate: f64) -> f64 {
        self.anchor
            .map_or(0.0, |anchor| (anchor.drains_in(sent_total, rate) - now.seconds_since(anchor.sent_at)).max(0.0))
    }

    /// How long a stretch the rate is measured over, and the least that will do.
    fn spans(&self) -> (f64, f64) {
        let least = (8.0 * self.delay.jitter).clamp(0.015, 0.1);
        ((self.clear_rtt / 2.0).max(1.5 * least), least)
    }

    fn follow_queue(&mut self, acked: &Acked) {
        let (queue, target) = (self.delay.queue(), self.target());
        let standing = queue > if self.measured { target / 2.0 } else { target };
        self.queue = match self.queue {
            Queue::Empty(_) if standing => Queue::Standing(acked.sent_at),
            Queue::Standing(_) if !standing => Queue::Empty(acked.sent_at),
            same => same,
        };
        self.high = (queue > 1.1 * target + 0.003).then(|| self.high.unwrap_or((acked.sent_at, self.rate)));
        if self.measured && queue > 2.0 * target + 0.015 {
            self.jumped_at = Some(acked.now);
        }
    }

    fn follow_rate(&mut self, acked: &Acked) {
        let (span, least) = self.spans();
        let forgiven = self.loss.forgiven();
        let recent = self.meter.read(span, least, 4.0 * self.packet, Time::ZERO);
        match self.queue {
            Queue::Standing(since) => {
                self.excess = 0.0;
                let Some(full) = self.meter.read(span, least, 4.0 * self.packet, since) else { return };
                let delivered = full.delivered(forgiven);
                let piled_up = full.arriving > 1.15 * full.sending + self.target() / 2.0;
                if !full.idled || piled_up && full.sending < 2.0 * span {
                    self.rate = delivered.max(MIN_RATE);
                    self.measured |= piled_up || acked.sent_at.seconds_since(since) > 2.0 * self.clear_rtt;
                } else {
                    self.rate = self.rate.max(delivered.min(full.sent()));
                }
            }
            Queue::Empty(since) => {
                let Some(recent) = recent else { return };
                let busy = recent.sent() > 0.85 * self.rate;
                if acked.sent_at >= self.calm_until {
                    self.rate = self.rate.max(recent.delivered(forgiven).min(recent.sent()));
                }
                if !self.measured {
                    self.excess = START_EXCESS;
                } else if busy && acked.sent_at >= self.calm_until && !self.loss.slowed {
                    self.excess =
                        self.excess.max(self.excess_after(acked.sent_at.seconds_since(since.max(self.calm_until))));
                } else {
                    self.queue = Queue::Empty(acked.sent_at);
                }
            }
        }
    }

    /// Starts with what would just refill the queue, and multiplies it each round trip that finds it still `empty`.
    fn excess_after(&self, empty: f64) -> f64 {
        let round = self.clear_rtt.max(0.02) + self.ack_interval;
        if empty < (self.ack_interval + self.packet_time()).max(round / 4.0) {
            return 0.0;
        }
        let first = (self.target() / round).min(0.2);
        let growth: f64 = if first < 0.1 { 3.0 } else { 2.0 };
        // A stall at either end passes for a slow link, so go straight back to the rate before it.
        let back = self.usual_rate / self.rate - 1.0;
        (first * growth.powf((empty / round).min(8.0))).min(MAX_EXCESS).max(back.min(START_EXCESS))
    }

    /// Returns true while the acknowledged packet was sent in a dip, and so says nothing of the link's rate.
    fn follow_dips(&mut self, acked: &Acked) -> bool {
        let in_dip = self.delay.dip.is_some_and(|dip| acked.sent_at >= dip.began);
        if let Some(dip) = self.delay.follow_dip(acked.now, acked.sent_at) {
            let rise = self.delay.learn_base(&dip);
            if rise > 0.002 {
                debug!(by_ms = (rise * 1e3) as u64, "the base delay rose");
                // What looked like queue was not, so slowing down for it was a mistake.
                self.rate = self.rate.max(self.high.map_or(0.0, |(_, before)| before));
            }
            let refilled = dip.ends.plus_seconds(self.target() / (PACING_HEADROOM - 1.0));
            (self.queue, self.high) = (Queue::Empty(acked.sent_at), None);
            self.calm_until = self.calm_until.max(refilled);
            if self.delay.high_dips >= RIVAL_DIPS {
                self.explain_high_delay(acked);
            }
        }
        let suspicious =
            self.high.is_some_and(|(since, _)| acked.sent_at.seconds_since(since) > 1.5 * self.clear_rtt + 0.01);
        let standing = matches!(self.queue, Queue::Standing(_));
        if self.rivalry.is_none() && standing && self.delay.wants_dip(acked.now, self.clear_rtt, suspicious) {
            let tail = 2.0 * self.ack_interval + 3.0 * self.packet_time();
            self.delay.begin_dip(acked.now, self.delay.queue().min(self.target() + 0.002), tail.min(1.0));
        }
        in_dip
    }

    /// Above a new base the link gives its old rate again, and behind a rival's queue it does not.
    fn explain_high_delay(&mut self, acked: &Acked) {
        let regained = self.rate_at_low_delay.is_some_and(|before| self.rate > 0.8 * before);
        if self.delay.has_stepped() && (regained || self.found_alone) {
            self.delay.accept_base();
        } else {
            debug!(queue_ms = (self.delay.above_lowest() * 1e3) as u64, "competing with a flow that fills the link");
            self.rivalry = Some(Rivalry::new(acked, self.peak));
        }
    }

    fn face_rival(&mut self, acked: &Acked) {
        let Some(rivalry) = &mut self.rivalry else { return };
        if let Some(recent) = self.meter.read(acked.rtt.smoothed / 2.0, 0.015, 4.0 * self.packet, Time::ZERO) {
            self.rate = recent.delivered(0.05).max(MIN_RATE);
        }
        if !rivalry.on_ack(acked, &mut self.delay, &self.meter) {
            debug!("no longer competing");
            self.delay.distrust_base();
            self.found_alone = true;
            (self.rivalry, self.delay.dip, self.high, self.depth) = (None, None, None, None);
            self.queue = Queue::Empty(acked.sent_at);
        }
    }
}

impl Controller for Taut {
    fn on_ack(&mut self, acked: &Acked, _: &[Sibling]) {
        if self.anchor.is_some_and(|anchor| anchor.sent_total >= acked.sent_total) {
            return;
        }
        (self.packet, self.ack_interval) = (acked.packet, acked.ack_interval);
        if self.rate == 0.0 {
            (self.rate, self.clear_rtt) = (self.initial_window / acked.rtt.latest.max(0.01), acked.rtt.latest);
        }
        let near = 0.02 + 2.0 * self.packet_time().min(0.1);
        self.delay.add(acked.sent_at, acked.one_way, near, self.rivalry.is_none());
        let elapsed = self.anchor.map_or(0.0, |anchor| acked.sent_at.seconds_since(anchor.sent_at));
        if let (Some(anchor), Queue::Standing(_)) = (self.anchor, self.queue) {
            // Whatever the delay shows now, the link ran dry if the sender paused for longer than the queue lasted.
            let lasted = anchor.drains_in(acked.sent_total, self.rate);
            if elapsed > lasted + self.packet_time() {
                self.queue = Queue::Standing(acked.sent_at);
            }
        }
        let clear = (acked.rtt.latest - self.delay.above_base(acked.one_way)).max(acked.rtt.min());
        self.clear_rtt += (clear - self.clear_rtt) / 8.0;
        self.anchor = Some(Anchor { sent_at: acked.sent_at, sent_total: acked.sent_total, queue: self.delay.queue() });
        self.meter.add(acked, self.spans().0.max(acked.rtt.smoothed / 2.0));
        if self.rivalry.is_some() {
            return self.face_rival(acked);
        }
        self.loss.on_acked(acked.now, acked.sent_at, acked.packets, self.clear_rtt);
        if self.depth.is_some_and(|(at, _)| acked.now.seconds_since(at) > DEPTH_SECONDS) {
            (self.depth, self.overflows) = (None, 0);
        }
        if !self.follow_dips(acked) {
            self.follow_queue(acked);
            self.follow_rate(acked);
        }
        if self.delay.above_lowest() < BIG_STEP && self.measured {
            (self.rate_at_low_delay, self.found_alone) = (Some(self.peak), false);
        }
        self.usual_rate += (self.rate - self.usual_rate) * (elapsed / (0.2 + 2.0 * self.clear_rtt)).min(0.25);
        self.peak = self.rate.max(self.peak * (1.0 - elapsed.min(0.1) / 30.0));
    }

    fn on_loss(&mut self, lost: &Lost, _: &[Sibling]) {
        if let Some(rivalry) = &mut self.rivalry {
            return rivalry.cubic.on_loss(lost, &[]);
        }
        if self.rate == 0.0 || !self.loss.on_lost(lost.now, lost.sent_at, lost.packets) {
            return;
        }
        let (span, least) = self.spans();
        let Some(recent) = self.meter.read(span, least, 4.0 * self.packet, Time::ZERO) else { return };
        if recent.idled && recent.sent() < self.rate / 2.0 {
            return;
        }
        // The queue overflowed before it reached its target, or there is none: a policer.
        self.rate = recent.delivered(self.loss.forgiven()).max(0.7 * self.rate.min(recent.sent())).max(MIN_RATE);
        debug!(kbit = (self.rate / 125.0) as u64, queue_ms = (self.delay.queue() * 1e3) as u64, "slowed for loss");
        let shallow = self.delay.queue() < 2.0 * self.target();
        self.overflows = if shallow { (self.overflows + 1).min(4) } else { 0 };
        // Once may be a burst of the link's own loss, which is no reason to keep a shorter queue.
        let again =
            self.slowed_at.replace(lost.now).is_some_and(|at| lost.now.seconds_since(at) < 1.0 + 8.0 * self.clear_rtt);
        if again || !self.measured {
            self.depth = Some((lost.now, self.delay.queue()));
        }
        self.calm_until =
            lost.now.plus_seconds(f64::from(self.overflows * self.overflows) * self.clear_rtt.clamp(0.02, 0.2));
        (self.excess, self.measured) = (0.0, true);
    }

    fn on_return(&mut self, now: Time, silence: f64, dropped: bool) {
        if silence < 2.0 * self.clear_rtt + 0.1 || self.rate == 0.0 {
            return;
        }
        debug!(silent_ms = (silence * 1e3) as u64, dropped, "answers again");
        if !dropped {
            // What it held is arriving now, and will show its rate. A reading across the gap would not.
            (self.meter, self.jumped_at) = (Meter::default(), Some(now));
            return;
        }
        // It may come back as a different link, so start low and look again.
        (self.rate, self.excess, self.measured) = (self.peak.max(self.rate) / 4.0, START_EXCESS, false);
        (self.meter, self.high, self.depth, self.rivalry, self.delay.dip) = (Meter::default(), None, None, None, None);
        (self.queue, self.jumped_at, self.overflows) = (Queue::Empty(now), Some(now), 0);
        if silence > 5.0 {
            self.delay.forget();
        }
    }

    fn window(&self) -> u64 {
        if let Some(rivalry) = &self.rivalry {
            return rivalry.cubic.window();
        }
        let window = 1.25 * self.sending_rate() * (self.clear_rtt + self.ack_interval + self.target() + STALL)
            + 4.0 * self.packet;
        (if self.measured { window } else { window.max(self.initial_window) }) as u64
    }

    fn rate(&self, rtt: &Rtt) -> f64 {
        if self.rate > 0.0 { self.rate } else { self.initial_window / rtt.smoothed.max(0.01) }
    }

    fn pacing_rate(&self, now: Time, rtt: &Rtt) -> f64 {
        match (&self.rivalry, self.delay.dip.is_some_and(|dip| now < dip.ends)) {
            (Some(rivalry), true) => rivalry.test_pace().max(MIN_RATE),
            (Some(rivalry), false) => rivalry.cubic.pacing_rate(now, rtt),
            (None, true) => self.rate * DIP_PACE,
            (None, false) => self.rate(rtt) * (1.0 + self.excess) * PACING_HEADROOM,
        }
    }

    fn burst(&self) -> f64 {
        // A burst is a queue of its own making, and must not pass for a standing one.
        BURST.min(self.target() / 4.0)
    }

    fn hold_until(&self, sent_total: u64) -> Time {
        self.anchor.filter(|_| self.rivalry.is_none()).map_or(Time::ZERO, |anchor| {
            let served = anchor.drains_in(sent_total, self.sending_rate());
            anchor.sent_at.plus_seconds(served - self.target())
        })
    }

    fn estimate(&self, now: Time, sent_total: u64, rtt: &Rtt) -> Estimate {
        let queue = match self.rivalry {
            Some(_) => self.delay.above_lowest(),
            None => self.predicted_queue(
                now,
                sent_total,
                self.rate(rtt) * (1.0 + self.excess * if self.measured { 0.5 } else { 1.0 }),
            ),
        };
        Estimate {
            rate: self.rate(rtt),
            queue,
            measured: self.measured,
            steady: self.jumped_at.is_none_or(|at| now.seconds_since(at) > UNSTEADY_SECONDS),
            competing: self.rivalry.is_some(),
        }
    }
}
