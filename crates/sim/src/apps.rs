//! The applications at the two ends of each flow. Every byte that they read is checked.

use std::io::IoSlice;
use std::sync::LazyLock;
use std::time::Duration;

use bond::{FlowId, FlowKind, MAX_DATAGRAM, Peek, Session, Time};
use rand::{RngCore, SeedableRng};

use crate::elastic::{Sink, Source};
use crate::traffic::LINE;
use crate::{Direction, Record, Sender, Traffic};

/// A prime, so that misplaced chunks do not line up.
const PERIOD: usize = 262_139;
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    rand_chacha::ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut period);
    period.repeat(2)
});

fn pattern(job: usize, offset: u64, len: usize) -> &'static [u8] {
    &PATTERN[((offset + 7919 * job as u64) % PERIOD as u64) as usize..][..len.min(PERIOD)]
}

#[derive(Clone, Copy, Default)]
struct End {
    to_write: u64,
    written: u64,
    read: u64,
    /// Half-closes once `to_write` is written.
    closing: bool,
    read_to_end: bool,
}

pub(crate) struct App {
    number: usize,
    pub traffic: Traffic,
    pub flow: FlowId,
    pub record: Record,
    /// Stops reading, as a paused video does.
    pub paused: bool,
    /// The hub cannot reach its destination.
    pub refused: bool,
    /// By the direction in which they send.
    ends: [End; 2],
    elastic: Option<Box<(Source, Sink)>>,
}

impl App {
    pub fn new(number: usize, traffic: Traffic, flow: FlowId, now: Duration) -> App {
        let mut ends = [End::default(); 2];
        if let Traffic::Exchange { up, .. } = traffic {
            ends[Direction::Up as usize] = End { to_write: up, closing: true, ..End::default() };
        }
        App {
            number,
            traffic,
            flow,
            record: Record { started: now, ..Record::default() },
            paused: false,
            refused: false,
            ends,
            elastic: match traffic {
                Traffic::Elastic { sender, .. } => Some(Box::new((Source::new(sender), Sink::default()))),
                _ => None,
            },
        }
    }

    fn sent_at(&self, message: u64) -> Duration {
        self.traffic.sent_at(self.record.started, message)
    }

    /// Which end sends messages on a schedule, and when it next does.
    pub fn next_message(&self) -> Option<(Direction, Duration)> {
        let from =
            if self.traffic.kind() == FlowKind::Datagram { self.traffic.main_direction() } else { Direction::Up };
        self.traffic.interval().filter(|_| self.record.reset.is_none()).map(|_| (from, self.sent_at(self.record.sent)))
    }

    /// `session` is `None` at a hub that has not yet heard of the flow.
    pub fn send_message(&mut self, now: Duration, clock: Time, session: Option<&mut Session>) {
        let number = self.record.sent;
        self.record.sent += 1;
        let Some(session) = session else { return };
        if let Traffic::Elastic { direction, .. } = self.traffic {
            self.serve(now, clock, direction, session);
        } else if let Some(size) = self.traffic.datagram_size() {
            let message = [&number.to_be_bytes(), pattern(self.number, number, size - 8)].concat();
            session.send_datagram(clock, self.flow, &message);
        } else {
            self.ends[Direction::Up as usize].to_write += LINE;
            self.serve(now, clock, Direction::Up, session);
        }
    }

    /// Reads and writes all that it can at the end that sends in `direction`.
    pub fn serve(&mut self, now: Duration, clock: Time, direction: Direction, session: &mut Session) {
        match self.traffic {
            Traffic::Datagrams { .. } | Traffic::Video { .. } => self.read_datagrams(now, clock, direction, session),
            Traffic::Elastic { sender, .. } if direction == self.traffic.main_direction() => {
                self.run_source(now, clock, sender, session)
            }
            Traffic::Elastic { sender, .. } => self.run_sink(now, clock, sender, session),
            _ if self.paused && direction != self.traffic.main_direction() => {}
            _ => self.read_stream(now, direction, session),
        }
        let end = &mut self.ends[direction as usize];
        while end.written < end.to_write {
            let wanted = (end.to_write - end.written).min(PERIOD as u64) as usize;
            let taken = session.write(clock, self.flow, pattern(self.number, end.written, wanted));
            end.written += taken as u64;
            if taken < wanted {
                return;
            }
        }
        if std::mem::take(&mut end.closing) {
            session.finish(self.flow);
        }
    }

    fn run_source(&mut self, now: Duration, clock: Time, sender: Sender, session: &mut Session) {
        let Some((source, _)) = self.elastic.as_deref_mut() else { return };
        let mut packet = [0; 1500];
        while session.receive_datagram(self.flow, &mut packet).is_some() {
            self.record.messages.extend(source.on_ack(now, &packet));
        }
        self.record.slowdowns = source.slowdowns;
        while let Some(number) = source.poll(now) {
            packet[..8].copy_from_slice(&number.to_be_bytes());
            session.send_classed_datagram(clock, self.flow, &packet[..sender.sizes().0], sender.class());
        }
    }

    fn run_sink(&mut self, now: Duration, clock: Time, sender: Sender, session: &mut Session) {
        let Some((_, sink)) = self.elastic.as_deref_mut() else { return };
        let mut number = [0; 8];
        while let Some((_, class)) = session.receive_classed_datagram(self.flow, &mut number) {
            sink.on_packet(u64::from_be_bytes(number), class.is_marked());
            self.record.advance(now, sender.sizes().1);
            sink.poll(2).inspect(|ack| session.send_datagram(clock, self.flow, ack));
        }
        sink.poll(1).inspect(|ack| session.send_datagram(clock, self.flow, ack));
    }

    fn read_datagrams(&mut self, now: Duration, clock: Time, end: Direction, session: &mut Session) {
        let size = self.traffic.datagram_size().unwrap_or_default();
        let mut buffer = vec![0; (size + 1).min(MAX_DATAGRAM)];
        while let Some(len) = session.receive_datagram(self.flow, &mut buffer) {
            let (number, rest) = buffer[..len].split_first_chunk().expect("a datagram was cut short");
            let number = u64::from_be_bytes(*number);
            assert!(
                rest == pattern(self.number, number, size - 8),
                "datagram {number} of job {} is damaged",
                self.number
            );
            if end == self.traffic.main_direction() {
                continue;
            }
            if matches!(self.traffic, Traffic::Video { call: true, .. }) {
                session.send_datagram(clock, self.flow, &buffer[..len]);
            }
            self.record.messages.push((number, now - self.sent_at(number)));
            self.record.advance(now, len as u64);
        }
    }

    fn read_stream(&mut self, now: Duration, direction: Direction, session: &mut Session) {
        let mut end = self.ends[direction as usize];
        let before = end.read;
        while !end.read_to_end {
            let mut slices = [IoSlice::new(&[]); 16];
            match session.peek(self.flow, &mut slices) {
                Peek::Blocked => break,
                Peek::Finished => {
                    end.read_to_end = true;
                    self.on_end(now, direction, &mut end);
                }
                Peek::Data(count) => {
                    let from = end.read;
                    for slice in &slices[..count] {
                        let expected = pattern(self.number, end.read, slice.len());
                        assert!(**slice == *expected, "job {} has wrong bytes after byte {}", self.number, end.read);
                        end.read += slice.len() as u64;
                    }
                    session.consume(self.flow, (end.read - from) as usize);
                }
            }
        }
        if direction != self.traffic.main_direction() && end.read > before {
            self.record.advance(now, end.read - before);
        }
        match (self.traffic, direction) {
            (Traffic::Chat { .. }, Direction::Down) => end.to_write = end.read,
            (Traffic::Chat { .. }, Direction::Up) => {
                let lines: Vec<_> =
                    (before / LINE..end.read / LINE).map(|line| (line, now - self.sent_at(line))).collect();
                self.record.messages.extend(lines);
            }
            _ => {}
        }
        self.ends[direction as usize] = end;
    }

    fn on_end(&mut self, now: Duration, direction: Direction, end: &mut End) {
        let Traffic::Exchange { up, down } = self.traffic else { panic!("job {} ended unasked", self.number) };
        assert_eq!(end.read, if direction == Direction::Up { down } else { up }, "job {} ended early", self.number);
        match direction {
            Direction::Up => self.record.finished = Some(now),
            Direction::Down => (end.to_write, end.closing) = (down, true),
        }
    }
}
