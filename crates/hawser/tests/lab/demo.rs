use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::Workspace;

#[test]
fn the_demo_needs_no_root_and_no_programs() {
    const NOBODY: u32 = 65534;
    let workspace = Workspace::new();
    let (binary, temporary) = (workspace.0.path().join("hawser"), workspace.0.path().join("tmp"));
    // Where the build lives may be closed to other users. `cp` keeps the open file out of this process's children.
    assert!(Command::new("cp").arg(env!("CARGO_BIN_EXE_hawser")).arg(&binary).status().unwrap().success());
    for folder in [workspace.0.path(), &temporary] {
        fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
    }
    let mut command = Command::new(&binary);
    if binary.metadata().unwrap().uid() == 0 {
        command.uid(NOBODY).gid(NOBODY);
    }
    let output = command.arg("demo").env_clear().env("TMPDIR", temporary).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    assert!(printed.contains("starlink falls silent"), "{printed}");
    assert_eq!(printed.lines().filter(|line| line.ends_with(" ok")).count(), 5, "{printed}");
    workspace.assert_clean();
}
