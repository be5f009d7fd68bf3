//! The lab's protocol over TCP: a header, an upload and a download, repeated. Every byte is checked.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::payload::{CHUNK, payload};

pub const HEADER: usize = 24;
/// A size that no run reaches.
pub const ENDLESS: u64 = u64::MAX / 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub upload: u64,
    pub download: u64,
    /// Sets the bytes, so that one flow's cannot pass for another's.
    pub flow: u32,
    /// The workload whose meter counts the upload at the origin.
    pub meter: Option<u16>,
}

impl Request {
    /// Sends the request, and passes each part of the answer to `seen`.
    pub async fn exchange(
        self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        seen: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.send(stream).await?;
        receive(stream, self.flow, self.download, seen).await
    }

    pub async fn send(self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let meter = self.meter.map_or(u32::MAX, u32::from);
        let start = payload(self.flow, 0, self.upload);
        let sizes = [self.upload.to_be_bytes(), self.download.to_be_bytes()];
        let first = [sizes.as_flattened(), &self.flow.to_be_bytes(), &meter.to_be_bytes(), start].concat();
        stream.write_all(&first).await?;
        send(stream, self.flow, start.len() as u64, self.upload).await
    }

    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut header = [0; HEADER];
        stream.read_exact(&mut header).await?;
        let mut fields = &header[..];
        let (upload, download) = (fields.read_u64().await?, fields.read_u64().await?);
        Ok(Self { upload, download, flow: fields.read_u32().await?, meter: fields.read_u32().await?.try_into().ok() })
    }
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), flow: u32, mut offset: u64, end: u64) -> io::Result<()> {
    while offset < end {
        let chunk = payload(flow, offset, end - offset);
        stream.write_all(chunk).await?;
        offset += chunk.len() as u64;
    }
    Ok(())
}

/// A wrong byte gives [`io::ErrorKind::InvalidData`].
pub async fn receive(
    stream: &mut (impl AsyncRead + Unpin),
    flow: u32,
    size: u64,
    mut seen: impl FnMut(&[u8]),
) -> io::Result<()> {
    // One buffer for the thread keeps thousands of flows cheap.
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK]));
    let mut offset = 0;
    poll_fn(|context| {
        BUFFER.with_borrow_mut(|buffer| {
            while offset < size {
                let expected = payload(flow, offset, size - offset);
                let mut read = ReadBuf::new(&mut buffer[..expected.len()]);
                ready!(Pin::new(&mut *stream).poll_read(context, &mut read))?;
                let bytes = read.filled();
                if bytes.is_empty() {
                    return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the flow ended early")));
                }
                if !expected.starts_with(bytes) {
                    return Poll::Ready(Err(corrupt()));
                }
                seen(bytes);
                offset += bytes.len() as u64;
            }
            Poll::Ready(Ok(()))
        })
    })
    .await
}

pub fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the bytes that arrived are not those that were sent")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_foreign_and_missing_bytes_are_told_apart() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let check = |mut bytes: &[u8]| runtime.block_on(receive(&mut bytes, 7, 300_000, |_| {})).map_err(|e| e.kind());
        let sent_as = |flow| {
            let mut bytes = Vec::new();
            runtime.block_on(send(&mut bytes, flow, 0, 300_000)).unwrap();
            bytes
        };
        let mut bytes = sent_as(7);
        assert_eq!(check(&bytes), Ok(()));
        assert_eq!(check(&bytes[..299_999]), Err(io::ErrorKind::UnexpectedEof));
        assert_eq!(check(&sent_as(8)), Err(io::ErrorKind::InvalidData));
        bytes[280_000] ^= 1;
        assert_eq!(check(&bytes), Err(io::ErrorKind::InvalidData));
    }
}
