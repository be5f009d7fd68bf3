//! HTTP proxy requests: `CONNECT`, and plain requests with an absolute URI (RFC 9112 3.2).

mod body;
mod exchange;
mod fields;

use self::body::Body;
pub use self::exchange::Exchange;
use self::fields::Fields;
use model::Destination;

const MAX_HEADERS: usize = 128;

/// Why a message cannot be passed on.
pub type Malformed = &'static str;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub destination: Destination,
    /// Absent for `CONNECT`, after which bytes pass unread.
    pub exchange: Option<Box<Exchange>>,
    /// What the server is to receive of the bytes read so far.
    pub forward: Vec<u8>,
}

/// Returns `Ok(None)` while the head is incomplete, and the cause if it is not a proxy request.
pub(crate) fn parse(bytes: &[u8]) -> Result<Option<Request>, Malformed> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(length) = head.parse(bytes).map_err(|_| "the request is neither HTTP nor SOCKS5")?
    else {
        return Ok(None);
    };
    let (method, target) = (head.method.unwrap_or_default(), head.path.unwrap_or_default());
    if method == "CONNECT" {
        let destination = parse_authority(target, None).ok_or("CONNECT needs a host and a port")?;
        return Ok(Some(Request { destination, exchange: None, forward: bytes[length..].to_vec() }));
    }

    let uri = match target.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest.split('#').next().unwrap_or_default(),
        _ => return Err("this is a proxy port: ask for an http:// URL, or use CONNECT"),
    };
    let (authority, path) = uri.split_at(uri.find(['/', '?']).unwrap_or(uri.len()));
    let authority = authority.rsplit('@').next().unwrap_or_default();
    let destination = parse_authority(authority, Some(80)).ok_or("the URL has no valid host")?;

    let (fields, version) = (Fields(head.headers), head.version.unwrap_or(1));
    let body = request_body(&fields, version)?;
    // After `h2c` the client could ask this server for other sites' pages.
    let upgrade = version == 1
        && fields.lists("connection", "upgrade")
        && fields.has("upgrade")
        && !fields.lists("upgrade", "h2c");
    let slash = if path.starts_with('/') { "" } else { "/" };
    let mut forward = format!("{method} {slash}{path} HTTP/1.{version}\r\nHost: {authority}\r\n").into_bytes();
    fields.pass_on(upgrade, &mut forward);
    let mut exchange = Box::new(Exchange::new(body, method == "HEAD", upgrade));
    exchange.pass_request(&bytes[length..], &mut forward)?;
    Ok(Some(Request { destination, exchange: Some(exchange), forward }))
}

/// Refuses every form whose end a server might see elsewhere than the proxy does (RFC 9112 6.1 and 6.3).
fn request_body(fields: &Fields<'_>, version: u8) -> Result<Body, Malformed> {
    let length = fields.content_length()?;
    if !fields.has("transfer-encoding") {
        return Ok(Body::sized(length.unwrap_or(0)));
    }
    let only_chunked = fields.items("transfer-encoding").count() == 1 && fields.lists("transfer-encoding", "chunked");
    match length {
        Some(_) => Err("the request has both Content-Length and Transfer-Encoding"),
        None if version == 1 && only_chunked => Ok(Body::chunked()),
        None => Err("a request's Transfer-Encoding must be `chunked` alone, in HTTP/1.1"),
    }
}

fn parse_authority(authority: &str, default_port: Option<u16>) -> Option<Destination> {
    let (host, port) = match authority.strip_prefix('[') {
        Some(rest) => rest.split_once(']')?,
        None => authority.split_at(authority.find(':').unwrap_or(authority.len())),
    };
    let port = if port.is_empty() { default_port? } else { port.strip_prefix(':')?.parse().ok()? };
    Destination::from_host(host.as_bytes(), port)
}

pub(crate) const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

pub(crate) fn error(status: &str, cause: &str) -> Vec<u8> {
    let length = cause.len() + 1;
    format!("HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{cause}\n")
        .into_bytes()
}
