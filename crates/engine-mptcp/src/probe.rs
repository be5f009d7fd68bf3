//! Finds out, link by link, whether MPTCP reaches a server. It opens connections and sends nothing on them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{io, thread};

use host::Link;
use host::LinkRouting;
use host::routing::Family;
use serde::Serialize;
use socket2::{Domain, Socket, Type};

use crate::{Result, kernel};

/// Shorter than the three seconds after which the kernel gives up on MPTCP, and for an hour stops offering it.
const PATIENCE: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Works,
    /// The server speaks MPTCP, but the option is lost on this link.
    Stripped,
    /// TCP connects on this link, but a SYN with the option gets no answer.
    Blocked,
    /// This link carries MPTCP to the reference, but this server answers in plain TCP.
    ServerLacks,
    /// Plain TCP was the answer on every link, so either the server lacks MPTCP or each link strips it.
    Undecided,
    /// This kernel did not offer MPTCP, having lately met a path that drops it.
    Suspended,
    Unreachable,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub link: String,
    pub verdict: Verdict,
    pub connect_ms: Option<f64>,
    /// Why the server is unreachable.
    pub error: Option<String>,
}

enum Answer {
    Mptcp(Duration),
    Tcp(Duration),
    OnlyWithoutOption(Duration),
    Nothing(io::Error),
}

/// `reference` holds the addresses, if any, of a server known to speak MPTCP.
pub fn probe(links: &[Link], server: &[SocketAddr], reference: &[SocketAddr]) -> Result<Vec<Finding>> {
    kernel::check_enabled()?;
    let withheld = || kernel::counter("MPCapableSYNTXDisabled");
    let withheld_before = withheld();
    let answers: Vec<_> = thread::scope(|scope| {
        let trials: Vec<_> =
            links.iter().map(|link| scope.spawn(|| (ask(link, server), ask(link, reference)))).collect();
        trials.into_iter().map(|trial| trial.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    });
    let suspended = withheld() != withheld_before;
    let server_speaks = answers.iter().any(|(answer, _)| matches!(answer, Answer::Mptcp(_)));
    let findings = links.iter().zip(answers).map(|(link, answers)| {
        let (verdict, time, error) = match answers {
            (Answer::Mptcp(time), _) => (Verdict::Works, Some(time), None),
            (Answer::OnlyWithoutOption(time), _) => (Verdict::Blocked, Some(time), None),
            (Answer::Tcp(time), _) if suspended => (Verdict::Suspended, Some(time), None),
            (Answer::Tcp(time), _) if server_speaks => (Verdict::Stripped, Some(time), None),
            (Answer::Tcp(time), Answer::Tcp(_)) => (Verdict::Stripped, Some(time), None),
            (Answer::Tcp(time), Answer::Mptcp(_)) => (Verdict::ServerLacks, Some(time), None),
            (Answer::Tcp(time), _) => (Verdict::Undecided, Some(time), None),
            (Answer::Nothing(error), _) => (Verdict::Unreachable, None, Some(error.to_string())),
        };
        Finding { link: link.name.clone(), verdict, connect_ms: time.map(|time| time.as_micros() as f64 / 1e3), error }
    });
    Ok(findings.collect())
}

/// The answer from the first of the addresses that gives one.
fn ask(link: &Link, addresses: &[SocketAddr]) -> Answer {
    let mut failure = io::Error::other("the link has no address of the server's family");
    for &address in addresses.iter().filter(|address| link.attachment(Family::of(address.ip())).is_some()) {
        match connect(link, kernel::socket(address), address) {
            Ok((socket, time)) if kernel::extra_subflows(&socket).is_some() => return Answer::Mptcp(time),
            Ok((_, time)) => return Answer::Tcp(time),
            Err(_) => match connect(link, Socket::new(Domain::for_address(address), Type::STREAM, None), address) {
                Ok((_, time)) => return Answer::OnlyWithoutOption(time),
                Err(error) => failure = error,
            },
        }
    }
    Answer::Nothing(failure)
}

fn connect(link: &Link, socket: io::Result<Socket>, to: SocketAddr) -> io::Result<(Socket, Duration)> {
    let socket = socket?;
    link.bind(&socket)?;
    let start = Instant::now();
    socket.connect_timeout(&to.into(), PATIENCE)?;
    Ok((socket, start.elapsed()))
}
