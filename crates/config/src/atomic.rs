//! Files that are either written whole or left as they were, readable by their owner alone.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tempfile::NamedTempFile;

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn draft(path: &Path, contents: &[u8]) -> io::Result<NamedTempFile> {
    // A temporary file starts with mode 0600.
    let mut file = tempfile::Builder::new().prefix(".draft").tempfile_in(folder_of(path))?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Writes a new file, and fails with `AlreadyExists` rather than touch an old one.
pub fn create(path: &Path, contents: &[u8]) -> io::Result<()> {
    draft(path, contents)?.persist_noclobber(path)?;
    File::open(folder_of(path))?.sync_all()
}

/// Replaces a file, or the file that a symbolic link names.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let path = &if path.is_symlink() { path.canonicalize()? } else { path.to_owned() };
    let draft = draft(path, contents)?;
    // When root edits the config of an unprivileged hub, the hub must still be able to read it.
    if let Ok(old) = path.metadata() {
        let new = draft.as_file().metadata()?;
        if (old.uid(), old.gid()) != (new.uid(), new.gid()) {
            std::os::unix::fs::fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
        }
        draft.as_file().set_permissions(old.permissions())?;
    }
    draft.persist(path)?;
    File::open(folder_of(path))?.sync_all()
}
