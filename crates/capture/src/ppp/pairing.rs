use super::align::align;
use super::frame::Direction;
use super::log::{Entry, Log};
use crate::{Error, Result, Time};

/// The frames of one direction, as both ends saw them.
pub struct Pairing<'a> {
    pub sent: &'a [Entry],
    pub receiver: &'a Log,
    pairs: Vec<Option<usize>>,
}

impl<'a> Pairing<'a> {
    pub fn both_ways(first: &'a Log, second: &'a Log) -> Result<(Self, Self)> {
        first.require_directions()?;
        second.require_directions()?;
        let new = |sender: &'a Log, receiver: &'a Log| {
            let sent = &sender.traffic(Direction::Sent).entries;
            Self { sent, receiver, pairs: align(sent, &receiver.traffic(Direction::Received).entries) }
        };
        let (forward, backward) = (new(first, second), new(second, first));
        if forward.delivered().chain(backward.delivered()).next().is_none() {
            let problem =
                format!("received nothing that {} sent, nor the reverse; are they two ends of one link?", first.name);
            return Err(Error::Unusable { name: second.name.clone(), problem });
        }
        Ok((forward, backward))
    }

    /// Each frame sent, and when it arrived by the receiver's clock.
    pub fn frames(&self) -> impl Iterator<Item = (&'a Entry, Option<Time>)> {
        let received = &self.receiver.traffic(Direction::Received).entries;
        self.sent.iter().zip(self.pairs.iter().map(|pair| pair.map(|index| received[index].time)))
    }

    /// The times of sending and of arrival.
    pub fn delivered(&self) -> impl Iterator<Item = (Time, Time)> {
        self.frames().filter_map(|(entry, arrival)| Some((entry.time, arrival?)))
    }
}
