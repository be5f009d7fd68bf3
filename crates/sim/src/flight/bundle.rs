//! A Multilink PPP bundle as the report describes it (2.3, 4.1): one queue each way, and a fragment of every packet
//! on every call, so that one dead call loses them all until PPP's echoes have noticed it.

use std::collections::VecDeque;
use std::time::Duration;

use channel::flight::LONGEST_SILENCE;
use channel::{Channel, Config, Link};

use crate::Direction;

/// What each fragment adds to the PPP framing that a whole packet would have had.
const FRAGMENT_HEADER: usize = 4;
const QUEUE_PACKETS: usize = 100;

struct Call {
    /// They carry the numbers of the packets that the fragments belong to. By [`Direction`].
    channels: [Channel<u64>; 2],
    working: bool,
    in_bundle: bool,
    /// When a dead call is taken out of the bundle.
    noticed_at: Option<Duration>,
}

struct Sender<P> {
    queue: VecDeque<(P, usize)>,
    free_at: Duration,
    /// Packets on their way, in order: each one's number, and how many of its fragments are missing.
    sent: VecDeque<(u64, usize, P)>,
    numbered: u64,
    bytes_per_second: f64,
}

pub(super) struct Bundle<P> {
    calls: Vec<Call>,
    /// The call that made the bundle. Once it has failed it stays out for as long as the bundle stands.
    master: Option<usize>,
    senders: [Sender<P>; 2],
}

impl<P> Bundle<P> {
    pub fn new(link: &Link, calls: usize, seed: u64) -> Bundle<P> {
        let configs = [&link.up, &link.down];
        let call = |number: u64| Call {
            channels: [0, 1].map(|at| {
                Channel::new(Config { mtu: usize::MAX, ..configs[at].clone() }, seed ^ (2 * number + at as u64) << 32)
            }),
            working: true,
            in_bundle: true,
            noticed_at: None,
        };
        let senders = configs.map(|config| Sender {
            queue: VecDeque::new(),
            free_at: Duration::ZERO,
            sent: VecDeque::new(),
            numbered: 0,
            bytes_per_second: config.rate.mean() / 8.0,
        });
        Bundle { calls: (0..calls as u64).map(call).collect(), master: Some(0), senders }
    }

    /// A new call cannot start before the old one is known to be dead.
    pub fn set_working(&mut self, now: Duration, call: usize, working: bool) {
        let call = &mut self.calls[call];
        call.working = working;
        if !working && call.in_bundle {
            call.noticed_at.get_or_insert(now + LONGEST_SILENCE);
            call.channels.iter_mut().for_each(|channel| channel.set_up(now, false));
        }
    }

    fn review_calls(&mut self, now: Duration) {
        for call in &mut self.calls {
            call.in_bundle &= call.noticed_at.take_if(|at| *at <= now).is_none();
        }
        if self.calls.iter().all(|call| !call.in_bundle) {
            self.master = None;
        }
        for (number, call) in self.calls.iter_mut().enumerate() {
            if call.working && !call.in_bundle && self.master != Some(number) {
                call.in_bundle = true;
                call.channels.iter_mut().for_each(|channel| channel.set_up(now, true));
                self.master.get_or_insert(number);
            }
        }
    }

    pub fn send(&mut self, direction: Direction, packet: P, size: usize) {
        let queue = &mut self.senders[direction as usize].queue;
        if queue.len() < QUEUE_PACKETS {
            queue.push_back((packet, size));
        }
    }

    /// Puts on the calls what is due, and returns when there is next something to do.
    pub fn transmit(&mut self, now: Duration) -> Duration {
        self.review_calls(now);
        let members = self.calls.iter().filter(|call| call.in_bundle).count();
        for (at, sender) in self.senders.iter_mut().enumerate() {
            if members == 0 {
                sender.queue.clear();
            } else if let Some((packet, size)) = sender.queue.pop_front_if(|_| sender.free_at <= now) {
                let fragment = size.div_ceil(members) + FRAGMENT_HEADER;
                for call in self.calls.iter_mut().filter(|call| call.in_bundle) {
                    call.channels[at].send(now, sender.numbered, fragment);
                }
                sender.sent.push_back((sender.numbered, members, packet));
                sender.numbered += 1;
                sender.free_at = now + Duration::from_secs_f64(fragment as f64 / sender.bytes_per_second);
            }
        }
        let sending = self.senders.iter().filter(|sender| !sender.queue.is_empty()).map(|sender| sender.free_at);
        let arriving = self.calls.iter().flat_map(|call| &call.channels).filter_map(Channel::next_deadline);
        let noticing = self.calls.iter().filter_map(|call| call.noticed_at);
        sending.chain(arriving).chain(noticing).min().unwrap_or(Duration::MAX)
    }

    /// The next whole packet. Those before it that lack a fragment are discarded.
    pub fn receive(&mut self, now: Duration, direction: Direction) -> Option<P> {
        let sent = &mut self.senders[direction as usize].sent;
        for call in &mut self.calls {
            while let Some(number) = call.channels[direction as usize].receive(now) {
                let Ok(at) = sent.binary_search_by_key(&number, |packet| packet.0) else { continue };
                sent[at].1 -= 1;
                if sent[at].1 == 0 {
                    return sent.drain(..=at).next_back().map(|(_, _, packet)| packet);
                }
            }
        }
        None
    }
}
