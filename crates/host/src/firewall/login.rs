//! The rules that let one device reach a link's captive portal.

use super::conditions::matching;
use super::syntax::{header, nfproto};
use super::{Origin, Table};
use crate::Traffic;
use crate::routing::Family;

const DNS_PORT: u16 = 53;
/// The daemon ends a login on time. The kernel does so this many seconds later, in case the daemon has died.
const MARGIN: u64 = 3;

impl Table<'_> {
    /// Writes the set whose elements expire with the login, and the chain that redirects the device's DNS. The
    /// router's own resolver would ask through the bond, which may be down and does not know the portal's name.
    pub(super) fn login(&mut self) {
        let Some(login) = &self.site.intercept.login else { return };
        let seconds = login.lasts.as_secs() + MARGIN;
        let families = ["ipv4", "ipv6"].map(|family| format!("{family} timeout {seconds}s"));
        self.set("login", "type nf_proto; flags timeout", families.into());
        let mut rules = rules!["type nat hook prerouting priority dstnat - 1;", "iifname != @lan accept"];
        for server in &login.name_servers {
            let family = Family::of(server.ip());
            let redirect = format!("{} dnat {} to {server}", nfproto(family), header(family));
            rules.extend(
                self.during_login(true, &redirect).into_iter().filter(|rule| rule.starts_with(nfproto(family))),
            );
        }
        self.chain("login_dns", rules);
    }

    /// Rules that send the device's DNS, or all of its traffic, out by the link.
    pub(super) fn login_exits(&mut self, only_dns: bool) -> Vec<String> {
        let Some(login) = &self.site.intercept.login else { return Vec::new() };
        let way_out = self.unbonded(Origin::Lan, Some(std::slice::from_ref(&login.interface)));
        // A question to the router in a family with no server to redirect it to stays with the router.
        let is_redirected =
            |rule: &String| login.name_servers.iter().any(|server| rule.starts_with(nfproto(Family::of(server.ip()))));
        let rules = self.during_login(only_dns, &format!("goto {way_out}"));
        rules.into_iter().filter(|rule| !only_dns || is_redirected(rule)).collect()
    }

    fn during_login(&self, only_dns: bool, verdict: &str) -> Vec<String> {
        let Some(login) = &self.site.intercept.login else { return Vec::new() };
        let ports = Vec::from_iter(only_dns.then_some(DNS_PORT..=DNS_PORT));
        let traffic = Traffic { ports, ..login.device.clone() };
        matching(self.site, &traffic, Origin::Lan, &format!("meta nfproto @login {verdict}"))
    }
}
