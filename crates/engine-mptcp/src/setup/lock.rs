//! The lock that the process which follows the links holds, with its id inside.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

const FILE: &str = "mptcp-setup.lock";
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Lock(File);

impl Lock {
    /// Takes the lock, ending the process that holds it. That process needs no warning: its record is always whole.
    pub fn seize(state_dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(state_dir)?;
        let path = state_dir.join(FILE);
        let file = File::options().write(true).create(true).truncate(false).open(&path)?;
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return file.set_len(0).map(|()| Self(file)),
                Err(TryLockError::WouldBlock) if start.elapsed() < PATIENCE => {}
                Err(error) => return Err(error.into()),
            }
            if let Some(holder) = fs::read_to_string(&path)?.trim().parse().ok().filter(|id| *id > 1) {
                // SAFETY: kill takes no pointers. The id is the live holder's, since each holder clears the last one's.
                unsafe { libc::kill(holder, libc::SIGTERM) };
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Lets the next [`Self::seize`] end this process, rather than wait for it.
    pub fn sign(&self) -> io::Result<()> {
        self.0.write_all_at(format!("{}\n", std::process::id()).as_bytes(), 0)
    }
}
