//! Bytes that wait in the relay for its socket, as those of a plain HTTP response do, which is read as it passes.

use std::io::{self, IoSlice, Write};
use std::net::Shutdown;

use bond::{Peek, Session};

use super::{BUDGET, Relay};

impl Relay {
    /// Like [`Relay::stream_to_socket`].
    pub(super) fn response_to_socket(&mut self, session: &mut Session) -> bool {
        let mut moved = 0;
        while self.flush_answer() && !self.write_ended && !self.malformed {
            if moved >= BUDGET {
                return true;
            }
            let mut slices = [IoSlice::new(&[])];
            match session.peek(self.flow, &mut slices) {
                Peek::Blocked => break,
                Peek::Finished => {
                    self.write_ended = true;
                    self.shut_down();
                }
                Peek::Data(_) => {
                    let bytes = slices[0].len();
                    self.take_answer(&slices[0]);
                    session.consume(self.flow, bytes);
                    moved += bytes;
                }
            }
        }
        false
    }

    /// Keeps the stream's next bytes for the socket, in the form in which it is to get them.
    pub(super) fn take_answer(&mut self, bytes: &[u8]) {
        let mut answer = Vec::from(std::mem::take(&mut self.answer));
        match &mut self.exchange {
            Some(exchange) => self.malformed = exchange.pass_response(bytes, &mut answer).is_err(),
            None => answer.extend(bytes),
        }
        self.answer = answer.into();
    }

    /// Returns whether the socket has taken all of the answer so far. A whole response is followed by the end.
    pub(super) fn flush_answer(&mut self) -> bool {
        while !self.answer.is_empty() && !self.broken {
            match self.socket.write(self.answer.as_slices().0) {
                Ok(bytes) => {
                    self.answer.drain(..bytes);
                    self.usage.received += bytes as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
                Err(_) => self.broken = true,
            }
        }
        if self.exchange.as_ref().is_some_and(|exchange| exchange.is_answered()) {
            self.shut_down();
        }
        !self.broken
    }

    /// Half-closes the connection, once.
    pub(super) fn shut_down(&mut self) {
        if !std::mem::replace(&mut self.is_shut_down, true) {
            self.broken |= self.socket.shutdown(Shutdown::Write).is_err();
        }
    }
}
