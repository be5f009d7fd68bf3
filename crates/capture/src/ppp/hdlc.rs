//! Finding frames in a serial stream (RFC 1662, section 4).

use crc::{CRC_16_IBM_SDLC, Crc};

use super::frame::{Direction, Frame, Status};
use crate::Time;

const FLAG: u8 = 0x7e;
const ESCAPE: u8 = 0x7d;
const FCS: Crc<u16> = Crc::<u16>::new(&CRC_16_IBM_SDLC);
/// The largest MRU, with a header and check sequence. The rest of a longer frame is counted, not kept.
const MAX_FRAME_BYTES: usize = 65_535 + 6;

#[derive(Default)]
pub struct Deframer {
    bytes: Vec<u8>,
    length: usize,
    escaped: bool,
}

impl Deframer {
    pub fn feed(&mut self, stream: &[u8], time: Time, direction: Direction, mut emit: impl FnMut(Frame<'_>)) {
        for &byte in stream {
            match byte {
                FLAG => {
                    if self.length > 0 {
                        emit(self.frame(time, direction));
                    }
                    self.reset();
                }
                ESCAPE if !self.escaped => self.escaped = true,
                _ => {
                    self.length += 1;
                    if self.length <= MAX_FRAME_BYTES {
                        self.bytes.push(if self.escaped { byte ^ 0x20 } else { byte });
                    }
                    self.escaped = false;
                }
            }
        }
    }

    pub fn reset(&mut self) {
        self.bytes.clear();
        (self.length, self.escaped) = (0, false);
    }

    fn frame(&self, time: Time, direction: Direction) -> Frame<'_> {
        let whole = (self.bytes.as_slice(), self.length);
        let (status, (data, length)) = match self.bytes.split_last_chunk() {
            _ if self.escaped => (Status::Aborted, whole),
            _ if self.length > MAX_FRAME_BYTES => (Status::TooLong, whole),
            None | Some(([], _)) => (Status::TooShort, whole),
            Some((data, &fcs)) if FCS.checksum(data) == u16::from_le_bytes(fcs) => (Status::Good, (data, data.len())),
            Some((data, _)) => (Status::BadFcs, (data, data.len())),
        };
        Frame { time, direction, status, data, length }
    }
}
