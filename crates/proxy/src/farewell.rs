//! Sees the last bytes of a connection delivered before it is closed.
//!
//! Closing with a reset discards the kernel's send queue, and so does any close while input is unread. Even after a
//! clean close the kernel gives up on a reader that pauses for minutes. So the socket is kept until its queue is empty.

use std::io::{self, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// What a peer may still write, to be thrown away, so that one which reads only after writing gets to read.
const DISCARDED_AT_MOST: usize = 4 << 20;
/// How long a peer that has written more than that may go without reading. It is waiting for its write to end, which
/// only a reset can bring about.
const STUCK_WRITER: Duration = Duration::from_secs(10);
/// The kernel gives no event for an acknowledgement, so it is looked for: soon after progress, and then more seldom.
const LOOK_AGAIN: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(1));

#[derive(Debug, Default)]
pub struct Farewell {
    discarded: usize,
    /// The most that the peer is known to have acknowledged, and when that was first seen.
    progress: Option<(u64, Duration)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The peer has all that was written so far.
    Delivered,
    /// Ask again after this long, or at the socket's next event.
    Wait(Duration),
    /// The peer is gone, or will never read.
    Hopeless,
}

impl Farewell {
    /// Throws away what the peer has sent, and says how delivery stands. `written` counts the bytes written to the
    /// socket, and `now` is the time since any fixed moment.
    pub fn attend(&mut self, mut socket: &TcpStream, written: u64, now: Duration, scratch: &mut [u8]) -> Verdict {
        while self.discarded < DISCARDED_AT_MOST {
            match socket.read(scratch) {
                Ok(0) => break,
                Ok(bytes) => self.discarded += bytes,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => return Verdict::Hopeless,
            }
        }
        if socket.peer_addr().is_err() {
            return Verdict::Hopeless;
        }
        self.judge(written, unacknowledged(socket), now)
    }

    fn judge(&mut self, written: u64, unacknowledged: u64, now: Duration) -> Verdict {
        if unacknowledged == 0 {
            return Verdict::Delivered;
        }
        let acknowledged = written.saturating_sub(unacknowledged);
        self.progress.take_if(|(before, _)| *before < acknowledged);
        let stalled = now.saturating_sub(self.progress.get_or_insert((acknowledged, now)).1);
        if self.discarded >= DISCARDED_AT_MOST && stalled >= STUCK_WRITER {
            return Verdict::Hopeless;
        }
        Verdict::Wait((stalled / 2).clamp(LOOK_AGAIN.0, LOOK_AGAIN.1))
    }
}

/// Bytes written to this connection that its peer has yet to acknowledge, sent or not.
pub fn unacknowledged(socket: &impl AsFd) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int` through the pointer, which outlives the call. If it fails, 0 stands.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes.try_into().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    #[test]
    fn a_reader_may_pause_for_ever_unless_it_is_stuck_writing() {
        let mut quiet = Farewell { discarded: 1000, ..Farewell::default() };
        assert_eq!(quiet.judge(500, 100, DAY), Verdict::Wait(LOOK_AGAIN.0));
        assert_eq!(quiet.judge(500, 100, 2 * DAY), Verdict::Wait(LOOK_AGAIN.1));
        assert_eq!(quiet.judge(500, 0, 2 * DAY), Verdict::Delivered);

        let mut flooding = Farewell { discarded: DISCARDED_AT_MOST, ..Farewell::default() };
        for (day, left) in [(1, 300), (2, 200), (3, 100)] {
            assert_eq!(flooding.judge(500, left, day * DAY), Verdict::Wait(LOOK_AGAIN.0), "it still reads");
        }
        assert_eq!(flooding.judge(500, 100, 3 * DAY + STUCK_WRITER), Verdict::Hopeless);
    }
}
