//! Keeps the path manager's endpoints and limits as wanted, on the undo record.

use std::time::Duration;

use host::path_manager::{Endpoint, Limits, PathManager};
use host::{Change, Ledger};

use crate::{Error, Result};

/// The most that every kernel allows.
pub(crate) const MOST_SUBFLOWS: u32 = 8;
/// How often endpoints and limits are read, since the kernel tells nobody when another program changes them.
pub(crate) const AUDIT_INTERVAL: Duration = Duration::from_secs(1);

fn is_ours(ledger: &Ledger, endpoint: &Endpoint) -> bool {
    ledger.changes().contains(&Change::MptcpEndpoint { address: endpoint.address })
}

/// Two path managers would undo each other's work.
pub(crate) fn check_unowned(manager: &mut PathManager, ledger: &Ledger) -> Result<()> {
    let foreign =
        manager.endpoints()?.into_iter().find(|endpoint| !endpoint.is_implicit() && !is_ours(ledger, endpoint));
    foreign.map_or(Ok(()), |endpoint| Err(Error::ForeignEndpoint(endpoint.address)))
}

pub(crate) fn set_limits(manager: &mut PathManager, ledger: &mut Ledger, limits: Limits) -> Result<()> {
    if !ledger.changes().iter().any(|change| matches!(change, Change::MptcpLimits { .. })) {
        let implicit = manager.endpoints()?.into_iter().filter(Endpoint::is_implicit).map(|endpoint| endpoint.address);
        let implicit = implicit.collect();
        ledger.record(Change::MptcpLimits { original: manager.limits()?, implicit });
    }
    if manager.limits()? != limits {
        manager.set_limits(limits)?;
    }
    Ok(())
}

/// Makes our endpoints these. Removing a dead link's endpoint moves its data to the other subflows at once, and
/// adding it again is what makes open connections use the link when it returns.
pub(crate) fn reconcile(manager: &mut PathManager, ledger: &mut Ledger, wanted: &[Endpoint]) -> Result<()> {
    let present = manager.endpoints()?;
    for endpoint in wanted.iter().filter(|endpoint| !present.contains(endpoint)) {
        ledger.record(Change::MptcpEndpoint { address: endpoint.address });
        // The kernel replaces an implicit endpoint by itself, without closing its subflows.
        manager.remove(|other| other.address == endpoint.address && !other.is_implicit())?;
        manager.add(*endpoint)?;
    }
    // With every link dead, the last subflows are all that connections have to come back to.
    let is_stale = |address: std::net::IpAddr| {
        wanted.iter().any(|kept| kept.address.is_ipv4() == address.is_ipv4())
            && wanted.iter().all(|kept| kept.address != address)
    };
    manager.remove(|endpoint| is_ours(ledger, endpoint) && is_stale(endpoint.address))?;
    ledger.forget(|change| matches!(change, Change::MptcpEndpoint { address } if is_stale(*address)));
    Ok(())
}
