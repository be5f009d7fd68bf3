//! Storage that reads a file and keeps its own writes in memory.
//!
//! Over it a query can repair a file after a crash and add the uncommitted batch, with no write to the disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use redb::{BackendError, StorageBackend};

const PAGE: usize = 4096;

#[derive(Debug)]
pub(crate) struct Overlay(Mutex<Layers>);

#[derive(Debug)]
struct Layers {
    file: Option<File>,
    /// How much of the file shows through. What lies beyond reads as zeros.
    visible: u64,
    length: u64,
    /// The pages that were written, by where they start.
    written: BTreeMap<u64, Vec<u8>>,
}

impl Overlay {
    pub fn new(file: Option<File>) -> io::Result<Self> {
        let length = file.as_ref().map_or(Ok(0), |file| file.metadata().map(|metadata| metadata.len()))?;
        Ok(Self(Mutex::new(Layers { file, visible: length, length, written: BTreeMap::new() })))
    }

    fn layers(&self) -> MutexGuard<'_, Layers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Layers {
    fn read_file(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let (shown, beyond) = out.split_at_mut(self.visible.saturating_sub(offset).min(out.len() as u64) as usize);
        beyond.fill(0);
        self.file.as_ref().map_or(Ok(()), |file| file.read_exact_at(shown, offset))
    }
}

/// Each page that `length` bytes from `offset` touch: its start, and where they meet in the page and in those bytes.
fn pages(offset: u64, length: usize) -> impl Iterator<Item = (u64, std::ops::Range<usize>, std::ops::Range<usize>)> {
    let end = offset + length as u64;
    (offset - offset % PAGE as u64..end).step_by(PAGE).map(move |page| {
        let (from, to) = (page.max(offset), (page + PAGE as u64).min(end));
        (page, (from - page) as usize..(to - page) as usize, (from - offset) as usize..(to - offset) as usize)
    })
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.layers().length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let layers = self.layers();
        if offset.saturating_add(out.len() as u64) > layers.length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        layers.read_file(offset, out)?;
        for (page, in_page, in_out) in pages(offset, out.len()) {
            if let Some(written) = layers.written.get(&page) {
                out[in_out].copy_from_slice(&written[in_page]);
            }
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let mut layers = self.layers();
        (layers.length, layers.visible) = (length, layers.visible.min(length));
        layers.written.retain(|page, _| *page < length);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut layers = self.layers();
        for (page, in_page, in_data) in pages(offset, data.len()) {
            let mut bytes = layers.written.remove(&page).unwrap_or_default();
            if bytes.is_empty() {
                bytes.resize(PAGE, 0);
                layers.read_file(page, &mut bytes)?;
            }
            bytes[in_page].copy_from_slice(&data[in_data]);
            layers.written.insert(page, bytes);
        }
        Ok(())
    }
}
