use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::Value;
use socket2::Socket;
use testkit::*;

pub const HAWSER: &str = env!("CARGO_BIN_EXE_hawser");
pub const NOT_INTERCEPTED: u32 = 0x0100_0000;
pub const STRIP_MPTCP: &str = "reset tcp option 30";
/// Slow enough that one link cannot take a whole transfer, even on a busy machine.
pub const SHAPED: LinkPlan = LinkPlan::shaped(10);

/// The output of `hawser mptcp WORDS`, and whether it succeeded.
pub fn mptcp(host: &Namespace, words: &[&str]) -> (bool, String) {
    let output = host.command(HAWSER).arg("mptcp").args(words).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub fn mptcp_status(host: &Namespace) -> Value {
    serde_json::from_str(&mptcp(host, &["status", "--json"]).1).unwrap()
}

/// A host on which `hawser mptcp setup` is run. Dropping it tears that down, and so ends its background process.
pub struct SetUp {
    host: Namespace,
    pub state_dir: PathBuf,
    _dir: tempfile::TempDir,
}

impl SetUp {
    pub fn prepare(host: &Namespace) -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { host: host.clone(), state_dir: dir.path().join("state"), _dir: dir }
    }

    #[track_caller]
    pub fn new(host: &Namespace, flags: &[&str]) -> Self {
        let setup = Self::prepare(host);
        let (succeeded, output) = setup.run("setup", flags);
        assert!(succeeded, "{output}");
        setup
    }

    pub fn run(&self, verb: &str, flags: &[&str]) -> (bool, String) {
        mptcp(&self.host, &[&[verb, "--state-dir", self.state_dir.to_str().unwrap()], flags].concat())
    }
}

impl Drop for SetUp {
    fn drop(&mut self) {
        self.run("teardown", &[]);
    }
}

pub const CABLE_SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));

/// A client and a server, joined by `eth0` and `eth1` of this rate and with no default route.
pub fn hosts_on_two_cables(mbit: u32) -> (Namespace, Namespace) {
    let (client, server) = (Namespace::new().unwrap(), Namespace::new().unwrap());
    for cable in 0..2 {
        let name = format!("eth{cable}");
        client.veth(&name, &server, &name).unwrap();
        for (host, number) in [(&client, 1), (&server, 2)] {
            host.ip(&format!("addr add 10.0.{cable}.{number}/24 dev {name}")).unwrap();
            host.sh(&format!("tc qdisc add dev {name} root tbf rate {mbit}mbit burst 32k latency 50ms")).unwrap();
        }
    }
    (client, server)
}

/// Gives the origin a second interface, and limits each of the two to this rate.
pub fn multihome_origin(site: &Site, mbit: u32) {
    site.net.veth("toorigin2", &site.origin, "eth1").unwrap();
    site.net.ip("addr add 192.0.2.1/24 dev toorigin2").unwrap();
    site.origin.ip("addr add 192.0.2.2/24 dev eth1\nroute add default via 192.0.2.1 metric 200").unwrap();
    for device in ["eth0", "eth1"] {
        site.origin.sh(&format!("tc qdisc add dev {device} root tbf rate {mbit}mbit burst 32k latency 50ms")).unwrap();
    }
}

/// Starts `hawser mptcp run -- COMMAND`.
pub fn run_with_mptcp(host: &Namespace, command: &str) -> Process {
    let mut run = host.command(HAWSER);
    Process::spawn(run.args(["mptcp", "run", "--"]).args(command.split_whitespace()).stdout(Stdio::null())).unwrap()
}

pub fn wait_for_listener(host: &Namespace, port: u16) {
    wait_until("the server to listen", || !host.sh(&format!("ss -Hltn sport = {port}")).unwrap().is_empty());
}

/// An MPTCP server that behaves like [`Echo`], for as long as the test program runs.
pub fn mptcp_echo(host: &Namespace, port: u16) {
    let address = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), port);
    let socket: Socket = host.run(|| engine_mptcp::kernel::socket(address)).unwrap().unwrap();
    socket.bind(&address.into()).unwrap();
    socket.listen(16).unwrap();
    echo_connections(socket.into(), |caller| caller);
}

/// Waits until, while `transfer` runs, each of these links has carried a megabyte more.
#[track_caller]
pub fn wait_for_load_on(site: &Site, links: &[usize], mut transfer: impl FnMut()) {
    let carried = |link: &usize| {
        let (sent, received) = site.link_bytes(*link);
        sent + received
    };
    let before: Vec<u64> = links.iter().map(carried).collect();
    wait_for("each link to carry its part", || {
        transfer();
        let grown: Vec<u64> = links.iter().map(carried).zip(&before).map(|(now, before)| now - before).collect();
        if grown.iter().all(|bytes| *bytes > 1_000_000) { Ok(()) } else { Err(grown) }
    });
}

/// Starts a hub and a router of the `mptcp` engine, and returns them once every link works.
pub fn start_engine(site: &Site, extra: &str) -> (Daemon, Daemon) {
    let (mut hub, mut router) = site.configure(HAWSER, &["--engine", "mptcp"], extra);
    hub.up();
    hub.status();
    router.up();
    site.wait_for_bond();
    router.wait_for_status("every link to answer", |status| {
        status["links"].as_array().unwrap().iter().all(|link| link["state"] != "failed")
    });
    (hub, router)
}

pub fn start_dual_stack_engine(site: &Site, extra: &str) -> (Daemon, Daemon) {
    site.hub.ip("route add 2001:db8::/32 via 2001:db8:b::1").unwrap();
    let daemons = start_engine(site, extra);
    wait_until("the router to learn that the hub has IPv6", || tcp_seen_as(&site.lan, ORIGIN_V6).is_ok());
    daemons
}

pub fn wait_for_link(router: &Daemon, number: usize, state: &str) {
    router.wait_for_status(state, |status| link(status, &format!("wan{number}"))["state"] == state);
}

pub fn converse(from: &Namespace, to: IpAddr) -> Conversation {
    converse_at(from, (to, ECHO_PORT).into())
}

/// One try, with time enough for a busy machine.
pub fn converse_at(from: &Namespace, to: SocketAddr) -> Conversation {
    let stream = from.run(|| TcpStream::connect(to)).unwrap().unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.peek(&mut [0]).unwrap();
    Conversation::greeted(stream).unwrap()
}

/// Sends one datagram of this length to the origin's echo, and returns the answer.
pub fn exchange(socket: &UdpSocket, length: usize) -> Vec<u8> {
    let mut answer = vec![0; 65536];
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.send(&vec![7; length]).unwrap();
    let length = socket.recv(&mut answer).unwrap();
    answer[..length].to_vec()
}
