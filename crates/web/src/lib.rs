//! The read-only status page and the metrics, over HTTP.

mod chart;
mod metrics;
mod page;
pub mod serve;
mod timeline;

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub use timeline::Timeline;

use model::config::WebConfig;
use model::status::Status;

const USUAL_PORT: u16 = 4480;
const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: usize = 16 << 10;
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);
/// However many ask, the data path is disturbed no more often than this.
const FRESH_FOR: Duration = Duration::from_millis(500);
const HTML: &str = "text/html; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
const SAFETY_HEADERS: &str = "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n\
    Content-Security-Policy: default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'\r\n";

/// All that is served.
pub struct View {
    pub status: Status,
    pub timeline: Timeline,
}

struct Server<Source> {
    hosts: Vec<String>,
    source: Source,
    latest: Mutex<Option<(Instant, Arc<View>)>>,
}

struct Response {
    status: &'static str,
    kind: &'static str,
    body: String,
}

fn refusal(status: &'static str, why: &str) -> Response {
    Response { status, kind: TEXT, body: format!("{why}\n") }
}

/// Serves what `source` gives for as long as the process runs, and returns the address.
pub fn start(
    config: &WebConfig,
    source: impl Fn() -> Option<View> + Send + Sync + 'static,
) -> io::Result<Option<SocketAddr>> {
    let on_loopback = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    let listener = match config.listen {
        _ if !config.enabled => return Ok(None),
        Some(address) => TcpListener::bind(address)
            .map_err(|error| io::Error::other(format!("cannot serve the status page on {address}: {error}")))?,
        // A page that nobody asked for is worth no warning, as beside another instance.
        None => match on_loopback(USUAL_PORT).or_else(|_| on_loopback(0)) {
            Ok(listener) => listener,
            Err(_) => return Ok(None),
        },
    };
    let server = Server { hosts: config.hosts.clone(), source, latest: Mutex::new(None) };
    serve::each_connection("web", listener, MOST_CLIENTS, move |stream| server.converse(stream)).map(Some)
}

/// The request's head; `None` if it is too long.
fn read_head(mut stream: &TcpStream) -> io::Result<Option<Vec<u8>>> {
    let deadline = Instant::now() + CLIENT_PATIENCE;
    let (mut head, mut chunk) = (Vec::new(), [0; 2048]);
    while !head.windows(3).any(|end| end == b"\n\r\n") && !head.ends_with(b"\n\n") {
        if head.len() > LONGEST_REQUEST {
            return Ok(None);
        }
        // A timeout of zero is an error, which ends the conversation as it should.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match stream.read(&mut chunk)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => head.extend(&chunk[..length]),
        }
    }
    Ok(Some(head))
}

impl<Source: Fn() -> Option<View>> Server<Source> {
    fn converse(&self, mut stream: TcpStream) -> io::Result<()> {
        let head = read_head(&stream)?.unwrap_or_default();
        let Response { status, kind, body } = self.respond(&head);
        let length = body.len();
        let body = if head.starts_with(b"HEAD ") { "" } else { &body };
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nAllow: GET, HEAD\r\n\
             {SAFETY_HEADERS}Connection: close\r\n\r\n{body}"
        );
        stream.set_write_timeout(Some(CLIENT_PATIENCE))?;
        stream.write_all(response.as_bytes())
    }

    fn respond(&self, head: &[u8]) -> Response {
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if !request.parse(head).is_ok_and(|parsed| parsed.is_complete()) {
            return refusal("400 Bad Request", "That is not an HTTP request, or it is too long.");
        }
        let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
        if !host.and_then(|host| str::from_utf8(host.value).ok()).is_some_and(|host| self.answers_to(host)) {
            return refusal("421 Misdirected Request", "To use that name, add it to `hosts` under [web].");
        }
        if !matches!(request.method, Some("GET" | "HEAD")) {
            return refusal("405 Method Not Allowed", "This page is read-only.");
        }
        let asset = |kind, body: &str| Response { status: "200 OK", kind, body: body.to_owned() };
        match request.path.and_then(|target| target.split('?').next()).unwrap_or_default() {
            "/" => self.render(HTML, page::render),
            "/status.json" => self.render("application/json", |view| serde_json::json!(view.status).to_string()),
            "/metrics" => self.render("text/plain; version=0.0.4; charset=utf-8", |view| metrics::render(&view.status)),
            "/assets/page.css" => asset("text/css; charset=utf-8", include_str!("assets/page.css")),
            "/assets/page.js" => asset("text/javascript; charset=utf-8", include_str!("assets/page.js")),
            _ => refusal("404 Not Found", "There are /, /status.json and /metrics."),
        }
    }

    /// A site could point a name of its own at this machine, and read the page as its own. It cannot with an address.
    fn answers_to(&self, host: &str) -> bool {
        let has_port = |(_, port): &(&str, &str)| port.bytes().all(|byte| byte.is_ascii_digit());
        let name = host.rsplit_once(':').filter(has_port).map_or(host, |(name, _)| name).trim_end_matches('.');
        let mut known = self.hosts.iter().map(String::as_str).chain(["localhost"]);
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || known.any(|known| known.eq_ignore_ascii_case(name))
    }

    fn render(&self, kind: &'static str, render: impl Fn(&View) -> String) -> Response {
        let view = {
            let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
            if latest.as_ref().is_none_or(|(taken, _)| taken.elapsed() > FRESH_FOR) {
                *latest = (self.source)().map(|view| (Instant::now(), Arc::new(view)));
            }
            latest.as_ref().map(|(_, view)| Arc::clone(view))
        };
        match view {
            Some(view) => Response { status: "200 OK", kind, body: render(&view) },
            None => refusal("503 Service Unavailable", "Hawser is stopping."),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    fn answer(request: &[u8]) -> u16 {
        let source = || Some(View { status: Status::default(), timeline: Timeline::default() });
        let server = Server { hosts: vec!["router.lan".into()], source, latest: Mutex::new(None) };
        server.respond(request).status[..3].parse().unwrap()
    }

    #[test]
    fn only_addresses_and_known_names_are_answered() {
        let asked_as = |host: &str| answer(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes());
        for host in ["127.0.0.1:4480", "[::1]:4480", "[::1]", "192.168.1.1", "localhost:80", "Router.LAN.:4480"] {
            assert_eq!(asked_as(host), 200, "{host}");
        }
        for host in ["other.test", "127.0.0.1.other.test:4480", "localhost.other.test", "localhost:x@other.test", ""] {
            assert_eq!(asked_as(host), 421, "{host}");
        }
        assert_eq!(answer(b"GET / HTTP/1.0\r\n\r\n"), 421);
    }

    #[test]
    fn nothing_but_reading_the_known_routes_is_offered() {
        assert_eq!(answer(b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n"), 405);
        assert_eq!(answer(b"GET /assets/../mod.rs HTTP/1.1\r\nHost: localhost\r\n\r\n"), 404);
        assert_eq!(answer(b"GET /metrics?x=1 HTTP/1.1\r\nHost: localhost\r\n\r\n"), 200);
    }

    #[test]
    fn a_damaged_request_for_an_unknown_host_is_never_served() {
        let mut random = rand::rngs::StdRng::seed_from_u64(1);
        for _ in 0..10_000 {
            let mut request = *b"GET /status.json HTTP/1.1\r\nHost: other.test:4480\r\n\r\n";
            for _ in 0..3 {
                request[random.random_range(0..request.len())] = random.random();
            }
            assert!([400, 421].contains(&answer(&request)), "{request:?}");
        }
    }
}
