//! The command line: parse, call, print.

#[cfg(feature = "capture")]
mod capture;
mod daemon;
#[cfg(feature = "lab")]
mod lab;
mod manual;
#[cfg(feature = "mptcp")]
mod mptcp;
mod output;

use std::process::ExitCode;

use clap::Parser;

/// Joins a site's internet links into one connection through a hub.
#[derive(Parser)]
#[command(name = "hawser", version)]
enum Command {
    #[command(flatten)]
    Daemon(daemon::Command),
    #[cfg(feature = "lab")]
    #[command(flatten)]
    Lab(lab::Command),
    #[cfg(feature = "mptcp")]
    #[command(flatten)]
    Mptcp(mptcp::Command),
    #[cfg(feature = "capture")]
    #[command(flatten)]
    Capture(capture::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Daemon(command) => daemon::run(command),
        #[cfg(feature = "lab")]
        Command::Lab(command) => lab::run(command),
        #[cfg(feature = "mptcp")]
        Command::Mptcp(command) => mptcp::run(command),
        #[cfg(feature = "capture")]
        Command::Capture(command) => capture::run(command),
        Command::Manual(command) => manual::run(command),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("hawser: {error:#}");
        ExitCode::FAILURE
    })
}
