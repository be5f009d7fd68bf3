//! Data between router and hub travels in frames: a 32-bit length and that many bytes. An empty frame ends a direction.
//!
//! MPTCP's own half-close would not do. The kernel adds no subflow to a half-closed connection, and it closes
//! gracefully for a process that was killed, which would pass a truncated stream off as complete.

pub(super) const HEADER: usize = 4;
pub(super) const END: [u8; HEADER] = [0; HEADER];

pub(super) fn header(length: usize) -> [u8; HEADER] {
    (length as u32).to_be_bytes()
}

#[derive(Default)]
pub(super) struct Decoder {
    header: Vec<u8>,
    remaining: usize,
    pub ended: bool,
}

impl Decoder {
    /// Moves the data in these bytes to their front, and returns its length.
    pub fn strip(&mut self, bytes: &mut [u8]) -> usize {
        let (mut read, mut kept) = (0, 0);
        while read < bytes.len() && !self.ended {
            if self.remaining > 0 {
                let length = self.remaining.min(bytes.len() - read);
                bytes.copy_within(read..read + length, kept);
                (read, kept, self.remaining) = (read + length, kept + length, self.remaining - length);
                continue;
            }
            self.header.push(bytes[read]);
            read += 1;
            if let Some(header) = self.header.first_chunk() {
                self.remaining = u32::from_be_bytes(*header) as usize;
                self.ended = self.remaining == 0;
                self.header.clear();
            }
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_read_however_the_stream_is_cut() {
        let stream = [&header(2)[..], b"he", &header(9), b"llo world", &header(0), b"ignored"].concat();
        for size in 1..=stream.len() {
            let (mut decoder, mut data) = (Decoder::default(), Vec::new());
            for piece in stream.clone().chunks_mut(size) {
                let length = decoder.strip(piece);
                data.extend_from_slice(&piece[..length]);
            }
            assert_eq!((data.as_slice(), decoder.ended), (&b"hello world"[..], true));
        }
    }
}
