//! Shell completions and manual pages, made from the command line's own description.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

use crate::output::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    let mut hawser = crate::Command::command();
    match command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut hawser, "hawser", &mut script);
            print(String::from_utf8_lossy(&script))?;
        }
        Command::Manual { folder } => clap_mangen::generate_to(hawser, &folder)
            .with_context(|| format!("cannot write into {}", folder.display()))?,
    }
    Ok(ExitCode::SUCCESS)
}
