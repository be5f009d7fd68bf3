//! The HTTP server: one thread, and bounds on what a client can take of it.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;
use std::{io, net, thread};

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::{runtime, time};

/// Further clients wait in the kernel's queue, and so take none of the daemon's descriptors.
const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: usize = 16 << 10;
/// For a request and its response together, so that a silent client gives up its place.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Accepting fails when descriptors have run out, and would fail again at once.
const ACCEPT_RETRY: Duration = Duration::from_millis(200);

/// Answers one request on each connection, for as long as the process runs.
pub(crate) fn spawn(
    listener: net::TcpListener,
    respond: impl Fn(&Request<Incoming>) -> Response<String> + Send + Sync + 'static,
) -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    let (respond, mut clients, mut http) = (Arc::new(respond), JoinSet::new(), http1::Builder::new());
    http.keep_alive(false).half_close(true).title_case_headers(true).max_buf_size(LONGEST_REQUEST);
    let serve = async move {
        loop {
            if clients.len() >= MOST_CLIENTS {
                clients.join_next().await;
            }
            let Ok((stream, _)) = listener.accept().await else {
                time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let respond = Arc::clone(&respond);
            let service = service_fn(move |request| ready(Ok::<_, Infallible>(respond(&request))));
            clients.spawn(time::timeout(CLIENT_TIMEOUT, http.serve_connection(TokioIo::new(stream), service)));
        }
    };
    thread::Builder::new().name("web".into()).spawn(move || runtime.block_on(serve)).map(drop)
}
