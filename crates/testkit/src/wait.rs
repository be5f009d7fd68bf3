use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for anything that should happen at once, on a machine that is busy with other tests.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// Tries until `attempt` succeeds, and panics with its last error if it never does. It is for a state that takes time
/// to come about. Do not repeat a measurement with it, which would hide a fault that shows only sometimes.
#[track_caller]
pub fn wait_for<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed() > PATIENCE => panic!("gave up waiting for {what}: {error:?}"),
            Err(_) => thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(250))),
        }
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()).ok_or("it never held"));
}

/// Runs `work` while `load` is repeated on another thread.
pub fn beside<T>(mut load: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        scope.spawn(|| {
            while !stopped.load(Ordering::Relaxed) {
                load();
            }
        });
        work()
    })
}
