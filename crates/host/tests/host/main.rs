//! `Host` against the real kernel, with a stand-in for the proxy.

mod interception;
mod leaks;
mod links;
mod policy;
mod restoring;
mod router;
