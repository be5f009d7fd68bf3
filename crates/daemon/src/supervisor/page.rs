//! Starts the status page, as soon as its address is there.

use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Sender};

use config::WebConfig;
use model::status::{Code, Warning};
use tracing::info;

use super::Event;

pub(super) struct Page {
    config: WebConfig,
    events: Sender<Event>,
    served: io::Result<Option<SocketAddr>>,
}

impl Page {
    pub fn start(config: WebConfig, events: Sender<Event>) -> Self {
        Self { served: serve(&config, events.clone()), config, events }
    }

    pub fn serve_if_possible(&mut self) {
        if self.served.is_err() {
            self.served = serve(&self.config, self.events.clone());
        }
    }

    pub fn address(&self) -> Option<SocketAddr> {
        *self.served.as_ref().ok()?
    }

    pub fn warning(&self) -> Option<Warning> {
        self.served.as_ref().err().map(|error| Code::NotListening.about("web", error.to_string()))
    }
}

fn serve(config: &WebConfig, events: Sender<Event>) -> io::Result<Option<SocketAddr>> {
    let address = web::start(config, move || {
        let (reply, view) = mpsc::channel();
        events.send(Event::View(reply)).ok()?;
        view.recv().ok()
    })?;
    Ok(address.inspect(|address| info!("the status page is at http://{address}/")))
}
