//! The system that the report replaced: ordinary TCP and UDP over a Multilink PPP bundle.
//!
//! The model is kind to it: a connection needs no handshake, and no application ever times out.

use std::ops::Range;
use std::time::Duration;

use bond::ResetCode;
use channel::flight::State;
use channel::{Link, UDP_HEADERS};

use super::System;
use super::bundle::Bundle;
use super::tcp::{HEADERS, Receiver, Sender};
use crate::traffic::LINE;
use crate::{Direction, Record, Traffic};

const UP: usize = Direction::Up as usize;
const DOWN: usize = Direction::Down as usize;
/// Each direction, with its opposite.
const DIRECTIONS: [(Direction, Direction); 2] = [(Direction::Up, Direction::Down), (Direction::Down, Direction::Up)];

enum Packet {
    Segment { bytes: Range<u64>, sent: Duration },
    Ack { offset: u64, echo: Duration },
    Datagram { number: u64, size: usize },
}

struct Flow {
    traffic: Traffic,
    record: Record,
    /// Both by the direction of the data.
    senders: [Sender; 2],
    receivers: [Receiver; 2],
}

pub struct Multilink {
    now: Duration,
    bundle: Bundle<(usize, Packet)>,
    flows: Vec<Flow>,
}

impl Flow {
    fn sent_at(&self, message: u64) -> Duration {
        self.traffic.sent_at(self.record.started, message)
    }

    fn next_message(&self) -> Option<Duration> {
        self.traffic.interval().map(|_| self.sent_at(self.record.sent))
    }

    /// What the applications do once a segment has arrived.
    fn on_segment(&mut self, now: Duration, direction: Direction, bytes: Range<u64>) {
        let receiver = &mut self.receivers[direction as usize];
        let before = receiver.in_order;
        receiver.insert(bytes);
        let read = receiver.in_order;
        if direction == self.traffic.main_direction() && read > before {
            self.record.advance(now, read - before);
        }
        match (self.traffic, direction) {
            (Traffic::Exchange { up, down }, _) if self.receivers[UP].in_order == up => {
                self.senders[DOWN].written = down;
                self.record.finished = (self.receivers[DOWN].in_order == down).then_some(now);
            }
            (Traffic::Chat { .. }, Direction::Up) => self.senders[DOWN].written = read,
            (Traffic::Chat { .. }, Direction::Down) => {
                for line in before / LINE..read / LINE {
                    self.record.messages.push((line, now - self.sent_at(line)));
                }
            }
            _ => {}
        }
    }
}

impl Multilink {
    fn deliver(&mut self) {
        let now = self.now;
        for (direction, back) in DIRECTIONS {
            while let Some((job, packet)) = self.bundle.receive(now, direction) {
                let flow = &mut self.flows[job];
                match packet {
                    _ if flow.record.is_over() => {}
                    Packet::Segment { bytes, sent } => {
                        flow.on_segment(now, direction, bytes);
                        let ack = Packet::Ack { offset: flow.receivers[direction as usize].in_order, echo: sent };
                        self.bundle.send(back, (job, ack), HEADERS);
                    }
                    Packet::Ack { offset, echo } => flow.senders[back as usize].on_ack(now, offset, echo),
                    Packet::Datagram { number, size } => {
                        flow.record.messages.push((number, now - flow.sent_at(number)));
                        flow.record.advance(now, size as u64);
                    }
                }
            }
        }
    }

    /// Does all that is due, and returns when something next is.
    fn step(&mut self) -> Duration {
        self.deliver();
        let (now, mut next) = (self.now, Duration::MAX);
        for (job, flow) in self.flows.iter_mut().enumerate().filter(|(_, flow)| !flow.record.is_over()) {
            while flow.next_message().is_some_and(|due| due <= now) {
                if let Traffic::Datagrams { direction, size, .. } = flow.traffic {
                    let datagram = Packet::Datagram { number: flow.record.sent, size };
                    self.bundle.send(direction, (job, datagram), size + UDP_HEADERS);
                } else {
                    flow.senders[UP].written += LINE;
                }
                flow.record.sent += 1;
            }
            for (sender, (direction, _)) in flow.senders.iter_mut().zip(DIRECTIONS) {
                if !sender.handle_timeout(now) {
                    flow.record.reset = Some(ResetCode::RESET);
                }
                while let Some(bytes) = sender.poll_segment(now) {
                    let size = (bytes.end - bytes.start) as usize + HEADERS;
                    self.bundle.send(direction, (job, Packet::Segment { bytes, sent: now }), size);
                }
            }
            let timers = flow.senders.iter().filter_map(|sender| sender.deadline);
            next = timers.chain(flow.next_message()).fold(next, Duration::min);
        }
        next.min(self.bundle.transmit(now))
    }
}

impl System for Multilink {
    type Job = usize;

    fn new(link: &Link, links: usize, seed: u64) -> Multilink {
        Multilink { now: Duration::ZERO, bundle: Bundle::new(link, links, seed), flows: Vec::new() }
    }

    fn now(&self) -> Duration {
        self.now
    }

    fn change(&mut self, link: usize, state: State) {
        self.bundle.set_working(self.now, link, state == State::Up);
    }

    fn start(&mut self, traffic: Traffic) -> usize {
        let mut senders = [Sender::new(), Sender::new()];
        if let Traffic::Exchange { up, .. } = traffic {
            senders[UP].written = up;
        }
        let record = Record { started: self.now, ..Record::default() };
        self.flows.push(Flow { traffic, record, senders, receivers: Default::default() });
        self.flows.len() - 1
    }

    fn record(&self, job: usize) -> &Record {
        &self.flows[job].record
    }

    fn run_until(&mut self, end: Duration, watched: &[usize]) {
        loop {
            let next = self.step().max(self.now);
            if watched.iter().any(|&job| self.record(job).is_over()) {
                return;
            }
            self.now = next.min(end);
            if next > end {
                return;
            }
        }
    }
}
