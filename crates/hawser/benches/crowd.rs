//! How much of its links a small router keeps for 500 devices with 16,000 flows, and the memory that takes. It needs
//! root, and makes a network of its own: `cargo bench --bench crowd`. `HAWSER` names another build to measure.
//!
//! Each device has one endless download. One in ten also has a paused download and a stalled upload. The other flows are
//! connections that each exchange a message every 20 s.

mod support;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use socket2::{Domain, Socket, Type};
use support::Download;
use testkit::{Daemon, LinkPlan, ORIGIN_V4, Process, Site, socket_memory, wait_for};

const DEVICES: usize = 500;
const FLOWS: usize = 16_000;
const LINKS_MBIT: [u32; 2] = [100, 50];
/// The router is told that its machine has this much, and is then measured against it.
const MEMORY_CAP: u64 = 128_000_000;
/// The kernel's own structures for one connection: its socket, inode, directory entry, file and `epoll` item.
const KERNEL_BYTES_A_SOCKET: u64 = 4096;
const TARGET: f64 = 0.9;
const PORT: u16 = 7100;
const CHAT_INTERVAL: Duration = Duration::from_secs(20);
const WARM_UP: Duration = Duration::from_secs(8);
const MEASURED: Duration = Duration::from_secs(20);

/// A connection's first byte, which tells the server what to do.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Download,
    Paused,
    Upload,
    Chat,
}

fn main() -> ExitCode {
    proxy::socket::raise_descriptor_limit().unwrap();
    // The server is a process of its own, so that neither needs a descriptor for both ends of each flow.
    if std::env::args().any(|argument| argument == "--serve") {
        serve();
    }
    let Some(site) = support::is_wanted().then(|| Site::new(&LINKS_MBIT.map(LinkPlan::shaped))).flatten() else {
        return ExitCode::SUCCESS;
    };
    // The devices are addresses behind the LAN host, so that they do not overflow the kernel's table of neighbours.
    site.lan.ip("route add local 10.77.0.0/16 dev lo").unwrap();
    site.router.ip("route add 10.77.0.0/16 via 192.168.50.2").unwrap();
    let mut server: Command = site.origin.command(std::env::current_exe().unwrap());
    let _server = Process::spawn(server.arg("--serve").stdin(Stdio::null())).unwrap();
    let (mut hub, mut router) = site.configure(support::program(), &[], "");
    hub.up();
    router.up_with_memory(MEMORY_CAP);
    site.wait_for_bond();
    wait_for("the server", || site.origin.run(|| TcpStream::connect((ORIGIN_V4, PORT))).unwrap());

    let mut download = Download::start(&site);
    download.read_for(Duration::from_secs(3));
    let alone = download.read_for(Duration::from_secs(4));
    drop(download);

    println!("Before the crowd, the router has {} MB resident.", memory(&site, &router)[0] / 1_000_000);

    let kind = |flow: usize| match (flow / DEVICES, flow % 10) {
        (31, _) => Kind::Download,
        (30, 0) => Kind::Paused,
        (29, 0) => Kind::Upload,
        _ => Kind::Chat,
    };
    let mut clients = site.lan.run(|| Clients::open((0..FLOWS).map(kind).collect())).unwrap();
    let mut peak = [0; 3];
    let (bytes, seconds) = std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            clients.run(WARM_UP);
            let start = Instant::now();
            (clients.run(MEASURED), start.elapsed().as_secs_f64())
        });
        while !traffic.is_finished() {
            peak = std::cmp::max_by_key(peak, memory(&site, &router), |parts| parts.iter().sum::<u64>());
            std::thread::sleep(Duration::from_secs(3));
        }
        traffic.join().unwrap()
    });

    let (mbit, sum) = (bytes.iter().sum::<u64>() as f64 * 8e-6 / seconds, f64::from(LINKS_MBIT.iter().sum::<u32>()));
    let slowest = *bytes.iter().min().unwrap() as f64 * DEVICES as f64 / bytes.iter().sum::<u64>() as f64;
    let (open, total) = (router.status()["flows"]["open"].clone(), peak.iter().sum::<u64>());
    let [resident, buffers, sockets] = peak.map(|bytes| bytes / 1_000_000);
    println!(
        "{DEVICES} devices; {open} flows open at the end, and {} reset. Paused ones may have given way.",
        clients.lost
    );
    println!("Downloads: {mbit:.1} Mbit/s, {:.2} of the links' sum. One flow alone: {:.2}.", mbit / sum, alone / sum);
    println!("The slowest device had {slowest:.2} of an equal share.");
    println!(
        "Peak memory: {} MB ({resident} resident, {buffers} in buffers, {sockets} for sockets).",
        total / 1_000_000
    );
    let holds = mbit / sum >= TARGET && total <= MEMORY_CAP && clients.lost == 0;
    println!("The target, {TARGET} within {} MB, is {}.", MEMORY_CAP / 1_000_000, if holds { "met" } else { "missed" });
    if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The router's peak resident set, its sockets' buffers, and its sockets themselves.
fn memory(site: &Site, router: &Daemon) -> [u64; 3] {
    let status = std::fs::read_to_string(format!("/proc/{}/status", router.pid())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    let sockets = std::fs::read_dir(format!("/proc/{}/fd", router.pid())).unwrap().count() as u64;
    [kib.trim().parse::<u64>().unwrap() << 10, socket_memory(&site.router), sockets * KERNEL_BYTES_A_SOCKET]
}

fn watch(poll: &Poll, stream: &TcpStream, number: usize) {
    stream.set_nonblocking(true).unwrap();
    let interest = Interest::READABLE | Interest::WRITABLE;
    poll.registry().register(&mut SourceFd(&stream.as_raw_fd()), Token(number), interest).unwrap();
}

fn fill(mut stream: &TcpStream) {
    while stream.write(&[0; 16_384]).is_ok() {}
}

struct Clients {
    poll: Poll,
    /// Flow `n` belongs to device `n % DEVICES`.
    flows: Vec<(Kind, TcpStream)>,
    lost: usize,
}

impl Clients {
    fn open(kinds: Vec<Kind>) -> Self {
        let poll = Poll::new().unwrap();
        let open = |(number, kind): (usize, Kind)| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            let device = Ipv4Addr::from_bits(Ipv4Addr::new(10, 77, 0, 1).to_bits() + (number % DEVICES) as u32);
            socket.bind(&SocketAddr::from((device, 0)).into()).unwrap();
            socket.connect(&SocketAddr::from((ORIGIN_V4, PORT)).into()).unwrap();
            let mut stream = TcpStream::from(socket);
            stream.write_all(&[kind as u8]).unwrap();
            // Waiting for an answer now and then keeps the listeners' backlogs from overflowing.
            if kind == Kind::Chat && number % 200 == 199 {
                stream.read_exact(&mut [0]).unwrap();
            }
            watch(&poll, &stream, number);
            (kind, stream)
        };
        let flows = kinds.into_iter().enumerate().map(open).collect();
        Self { poll, flows, lost: 0 }
    }

    /// Returns the bytes that each device has received.
    fn run(&mut self, span: Duration) -> Vec<u64> {
        let (start, mut events, mut buffer) = (Instant::now(), Events::with_capacity(1024), vec![0; 1 << 16]);
        let (mut bytes, mut chats) = (vec![0; DEVICES], 0);
        while start.elapsed() < span {
            while chats < (start.elapsed().div_duration_f64(CHAT_INTERVAL) * FLOWS as f64) as usize {
                if let (Kind::Chat, stream) = &mut self.flows[chats % FLOWS] {
                    let _ = stream.write(&[0; 100]);
                }
                chats += 1;
            }
            self.poll.poll(&mut events, Some(Duration::from_millis(10))).unwrap();
            for event in &events {
                self.lost += usize::from(event.is_error());
                match &mut self.flows[event.token().0] {
                    (Kind::Paused, _) => {}
                    (Kind::Upload, stream) => fill(stream),
                    (_, stream) => {
                        while let Ok(length @ 1..) = stream.read(&mut buffer) {
                            bytes[event.token().0 % DEVICES] += length as u64;
                        }
                    }
                }
            }
        }
        bytes
    }
}

fn serve() -> ! {
    const LISTENER: Token = Token(usize::MAX);
    let listener: TcpListener = proxy::socket::listen_tcp((ORIGIN_V4, PORT).into()).unwrap();
    let (mut poll, mut events, mut buffer) = (Poll::new().unwrap(), Events::with_capacity(1024), [0; 4096]);
    poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE).unwrap();
    let mut flows: Vec<(Option<u8>, TcpStream)> = Vec::new();
    loop {
        poll.poll(&mut events, None).unwrap();
        for event in &events {
            let Some((kind, stream)) = flows.get_mut(event.token().0) else {
                while let Ok((stream, _)) = listener.accept() {
                    watch(&poll, &stream, flows.len());
                    flows.push((None, stream));
                }
                continue;
            };
            if kind.is_none() && matches!(stream.peek(&mut buffer[..1]), Ok(1)) {
                *kind = Some(buffer[0]);
            }
            if *kind == Some(Kind::Chat as u8) {
                while let Ok(length @ 1..) = stream.read(&mut buffer) {
                    let _ = stream.write(&buffer[..length]);
                }
            } else if kind.is_some_and(|kind| kind != Kind::Upload as u8) {
                fill(stream);
            }
        }
    }
}
