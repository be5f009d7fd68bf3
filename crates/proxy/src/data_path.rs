//! The thread on which an engine runs, and the way to reach it from others.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

/// Commands for an event loop. `None` asks it to stop.
pub type Inbox<C> = Receiver<Option<C>>;

pub trait EventLoop {
    type Command;

    /// Returns when asked to stop.
    fn run(&mut self, inbox: &Inbox<Self::Command>) -> io::Result<()>;

    /// Tells the supervisor that `run` has ended unasked.
    fn report_failure(&self, why: String);
}

pub struct Remote<C> {
    commands: Sender<Option<C>>,
    wake: Box<dyn Fn() -> io::Result<()> + Send + Sync>,
}

impl<C> Remote<C> {
    /// Sends a command and waits for its reply. `None` if the loop has ended.
    pub fn ask<T>(&self, command: impl FnOnce(Sender<T>) -> C) -> Option<T> {
        let (reply, answer) = channel();
        self.commands.send(Some(command(reply))).ok()?;
        (self.wake)().ok()?;
        answer.recv().ok()
    }
}

/// Dropping it stops the loop, and waits until that has been dropped too.
pub struct Thread<C> {
    pub remote: Arc<Remote<C>>,
    handle: Option<JoinHandle<()>>,
}

impl<C: Send + 'static> Thread<C> {
    /// Runs `prepare` on the new thread, and returns once it has. The inner error is its own.
    /// `wake` must make the loop look at its inbox.
    pub fn start<L: EventLoop<Command = C>, E: Send + 'static>(
        wake: impl Fn() -> io::Result<()> + Send + Sync + 'static,
        prepare: impl FnOnce() -> Result<L, E> + Send + 'static,
    ) -> io::Result<Result<Self, E>> {
        let ((commands, inbox), (started, outcome)) = (channel(), channel());
        let handle = thread::Builder::new().name("data-path".into()).spawn(move || {
            let mut event_loop = match prepare() {
                Ok(prepared) => prepared,
                Err(error) => return drop(started.send(Err(error))),
            };
            let _ = started.send(Ok(()));
            match catch_unwind(AssertUnwindSafe(|| event_loop.run(&inbox))) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => event_loop.report_failure(error.to_string()),
                Err(_) => event_loop.report_failure("the data path panicked, which is a bug".into()),
            }
        })?;
        let prepared = outcome.recv().map_err(|_| io::Error::other("it panicked, which is a bug"))?;
        Ok(prepared
            .map(|()| Self { remote: Arc::new(Remote { commands, wake: Box::new(wake) }), handle: Some(handle) }))
    }
}

impl<C> Drop for Thread<C> {
    fn drop(&mut self) {
        let _ = self.remote.commands.send(None);
        if let (Ok(()), Some(handle)) = ((self.remote.wake)(), self.handle.take()) {
            let _ = handle.join();
        }
    }
}
