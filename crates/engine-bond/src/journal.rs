//! Counters, problems and notices: the data path's way out to the supervisor.

use std::io;
use std::time::Duration;

use bond::Time;
use model::engine::{Notice, Notify};
use model::status::{Code, Counters, Warning};

use super::carrier::{BUFFERS, Losses};

/// A problem stands for this long after it was last seen.
const PROBLEM_LIFE: Duration = Duration::from_secs(60);

pub struct Journal {
    pub counters: Counters,
    notify: Notify,
    /// One for each code, with the time at which it lapses.
    problems: Vec<(Warning, Option<Time>)>,
}

impl Journal {
    pub fn new(notify: Notify) -> Self {
        Self { counters: Counters::default(), notify, problems: Vec::new() }
    }

    pub fn tell(&self, notice: Notice) {
        (self.notify)(notice);
    }

    /// Reports something that has just happened. However often it recurs, its first message stands.
    pub fn note(&mut self, now: Time, code: Code, message: impl FnOnce() -> String) {
        self.lapse(now);
        self.record(code, Some(now + PROBLEM_LIFE), message);
    }

    /// Reports something that holds until it is cleared.
    pub fn raise(&mut self, code: Code, message: String) {
        self.problems.retain(|(problem, _)| problem.code != code || problem.message == message);
        self.record(code, None, || message);
    }

    pub fn clear(&mut self, code: Code) {
        self.problems.retain(|(problem, _)| problem.code != code);
    }

    pub fn note_socket_error(&mut self, now: Time, error: &io::Error) {
        if proxy::socket::is_out_of_descriptors(error) {
            self.note(now, Code::OutOfDescriptors, || {
                "no more sockets can be opened, so new flows fail; raise the limit on open files (LimitNOFILE)".into()
            });
        }
    }

    pub fn note_losses(&mut self, now: Time, losses: Losses) {
        self.counters.sends_failed += losses.unsent;
        if let Some(bytes) = losses.small_buffer {
            self.note(now, Code::SocketBuffersSmall, || {
                format!(
                    "packets are lost in socket buffers that the system limits to {bytes} bytes; set the sysctls \
                     net.core.rmem_max and net.core.wmem_max to {BUFFERS}, and restart"
                )
            });
        }
    }

    pub fn problems(&mut self, now: Time) -> Vec<Warning> {
        self.lapse(now);
        self.problems.iter().map(|(problem, _)| problem.clone()).collect()
    }

    fn record(&mut self, code: Code, until: Option<Time>, message: impl FnOnce() -> String) {
        if let Some(known) = self.problems.iter_mut().find(|(problem, _)| problem.code == code) {
            known.1 = until;
        } else {
            self.problems.push((code.says(message()), until));
        }
    }

    fn lapse(&mut self, now: Time) {
        self.problems.retain(|(_, until)| until.is_none_or(|until| now < until));
    }
}
