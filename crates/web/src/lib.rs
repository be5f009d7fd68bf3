//! The read-only status page and the metrics, over HTTP.

mod chart;
mod metrics;
mod page;
mod serve;
mod timeline;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub use timeline::Timeline;

use hyper::{Method, Request, StatusCode, header};
use model::config::WebConfig;
use model::status::Status;

const USUAL_PORT: u16 = 4480;
/// However many ask, the data path is disturbed no more often than this.
const FRESH_FOR: Duration = Duration::from_millis(500);
const HTML: &str = "text/html; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
const CONTENT_POLICY: &str = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'";

type Response = hyper::Response<String>;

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

fn response(status: StatusCode, kind: &'static str, body: impl Into<String>) -> Response {
    let response = hyper::Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind)
        .header(header::ALLOW, "GET, HEAD")
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CONTENT_SECURITY_POLICY, CONTENT_POLICY);
    response.body(body.into()).expect("the headers are constants")
}

fn refusal(status: StatusCode, why: &str) -> Response {
    response(status, TEXT, format!("{why}\n"))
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
    let address = listener.local_addr()?;
    serve::spawn(listener, move |request| server.respond(request)).map(|()| Some(address))
}

impl<Source: Fn() -> Option<View>> Server<Source> {
    fn respond<Body>(&self, request: &Request<Body>) -> Response {
        let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
        if !host.is_some_and(|host| self.answers_to(host)) {
            return refusal(StatusCode::MISDIRECTED_REQUEST, "To use that name, add it to `hosts` under [web].");
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return refusal(StatusCode::METHOD_NOT_ALLOWED, "This page is read-only.");
        }
        let asset = |kind, body: &str| response(StatusCode::OK, kind, body);
        match request.uri().path() {
            "/" => self.render(HTML, page::render),
            "/status.json" => self.render("application/json", |view| serde_json::json!(view.status).to_string()),
            "/metrics" => self.render("text/plain; version=0.0.4; charset=utf-8", |view| metrics::render(&view.status)),
            "/assets/page.css" => asset("text/css; charset=utf-8", include_str!("assets/page.css")),
            "/assets/page.js" => asset("text/javascript; charset=utf-8", include_str!("assets/page.js")),
            _ => refusal(StatusCode::NOT_FOUND, "There are /, /status.json and /metrics."),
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
            Some(view) => response(StatusCode::OK, kind, render(&view)),
            None => refusal(StatusCode::SERVICE_UNAVAILABLE, "Hawser is stopping."),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;

    fn answer(request: &[u8]) -> u16 {
        let listen = Some((Ipv4Addr::LOCALHOST, 0).into());
        let config = WebConfig { enabled: true, listen, hosts: vec!["router.lan".into()] };
        let source = || Some(View { status: Status::default(), timeline: Timeline::default() });
        let mut client = TcpStream::connect(start(&config, source).unwrap().unwrap()).unwrap();
        client.write_all(request).unwrap();
        let mut start = *b"HTTP/1.1 000";
        client.read_exact(&mut start).unwrap();
        str::from_utf8(&start[9..]).unwrap().parse().unwrap()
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
    fn a_request_that_is_malformed_or_too_long_is_refused() {
        assert_eq!(answer(b"GET / HTTP/1.1\r\nHost localhost\r\n\r\n"), 400);
        let padded = |length| format!("GET / HTTP/1.1\r\nHost: localhost\r\nA: {}\r\n\r\n", "a".repeat(length));
        assert_eq!([8_000, 40_000].map(|length| answer(padded(length).as_bytes())), [200, 431]);
    }
}
