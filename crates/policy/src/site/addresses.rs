//! Where each link may find a hub that is known by name.
//!
//! A name server's answer is only an offer to the link that got it, since a captive portal answers every name with
//! its own address. An address is trusted, shared between links and saved once the hub has authenticated there.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use model::Time;

/// For each name in one address family: those trusted, and those offered to one link.
const MOST_ADDRESSES: usize = 4;

/// By name, the most lately proved first.
pub type Trusted = BTreeMap<String, Vec<IpAddr>>;

struct Offer {
    address: IpAddr,
    first_made: Time,
    last_made: Time,
}

/// What one link knows of one name.
#[derive(Default)]
struct View {
    offers: Vec<Offer>,
    proved: Option<IpAddr>,
}

impl View {
    fn offered(&self) -> impl Iterator<Item = IpAddr> {
        self.offers.iter().map(|offer| offer.address)
    }
}

#[derive(Default)]
pub struct AddressBook {
    pub trusted: Trusted,
    /// By name, then by link.
    views: HashMap<String, BTreeMap<String, View>>,
}

fn same_family(one: IpAddr, other: IpAddr) -> bool {
    one.is_ipv4() == other.is_ipv4()
}

fn distinct(addresses: impl Iterator<Item = IpAddr>) -> Vec<IpAddr> {
    let mut seen = std::collections::HashSet::new();
    addresses.filter(|address| seen.insert(*address)).collect()
}

impl AddressBook {
    pub fn new(trusted: Trusted) -> Self {
        Self { trusted, views: HashMap::new() }
    }

    /// Forgets the names and links that are gone.
    pub fn retain(&mut self, has_name: impl Fn(&str) -> bool, has_link: impl Fn(&str) -> bool) {
        self.trusted.retain(|name, _| has_name(name));
        self.views.retain(|name, _| has_name(name));
        self.views.values_mut().for_each(|views| views.retain(|link, _| has_link(link)));
    }

    pub fn trusted(&self, name: &str) -> &[IpAddr] {
        self.trusted.get(name).map_or(&[], Vec::as_slice)
    }

    fn views(&self, name: &str) -> impl Iterator<Item = &View> {
        self.views.get(name).into_iter().flat_map(BTreeMap::values)
    }

    /// The trusted addresses or, while there is none, all that are being tried.
    pub fn known(&self, name: &str) -> Vec<IpAddr> {
        match self.trusted(name) {
            [] => distinct(self.views(name).flat_map(View::offered)),
            trusted => trusted.to_vec(),
        }
    }

    /// What a link should try, likeliest first.
    pub fn for_link(&self, name: &str, link: &str) -> Vec<IpAddr> {
        let (own, trusted) = (self.views.get(name).and_then(|views| views.get(link)), self.trusted(name));
        let offered = || own.into_iter().flat_map(View::offered);
        // A link of the other family, with no name server of its own, uses an answer that proved true elsewhere.
        let vouched = self.views(name).flat_map(|view| {
            let proved = view.proved.filter(|proved| view.offered().any(|address| address == *proved));
            view.offered().filter(move |address| proved.is_some_and(|proved| !same_family(proved, *address)))
        });
        let likeliest = own.and_then(|view| view.proved).into_iter().chain(offered());
        let likeliest = likeliest.filter(|address| trusted.contains(address));
        distinct(likeliest.chain(trusted.iter().copied()).chain(offered()).chain(vouched))
    }

    pub fn offer(&mut self, now: Time, name: &str, link: &str, addresses: &[IpAddr]) {
        let offers = &mut self.views.entry(name.to_owned()).or_default().entry(link.to_owned()).or_default().offers;
        for &address in addresses {
            if let Some(offer) = offers.iter_mut().find(|offer| offer.address == address) {
                offer.last_made = now;
                continue;
            }
            let family = || offers.iter().enumerate().filter(|(_, offer)| same_family(offer.address, address));
            if family().count() >= MOST_ADDRESSES
                && let Some((stalest, _)) = family().min_by_key(|(_, offer)| offer.last_made)
            {
                offers.remove(stalest);
            }
            offers.push(Offer { address, first_made: now, last_made: now });
        }
    }

    /// Each link that got an answer since `began` forgets the offers that were not repeated.
    pub fn lookup_ended(&mut self, name: &str, began: Time) {
        for view in self.views.get_mut(name).into_iter().flat_map(BTreeMap::values_mut) {
            if view.offers.iter().any(|offer| offer.last_made >= began) {
                view.offers.retain(|offer| offer.last_made >= began);
            }
        }
    }

    /// A link that sends to `address` last heard the hub at `heard`. Says whether the address is newly trusted.
    pub fn authenticated(&mut self, name: &str, link: &str, address: IpAddr, heard: Time) -> bool {
        let is_new = !self.trusted(name).contains(&address);
        // What was heard before the offer came from some other address.
        let was_offered = |offer: &Offer| offer.address == address && offer.first_made <= heard;
        if is_new && !self.views(name).flat_map(|view| &view.offers).any(was_offered) {
            return false;
        }
        self.views.entry(name.to_owned()).or_default().entry(link.to_owned()).or_default().proved = Some(address);
        if is_new {
            // The hub has moved from an address that no link uses or is offered any more.
            let is_current =
                |old: IpAddr| self.views(name).any(|view| view.offered().chain(view.proved).any(|one| one == old));
            let (family, others): (Vec<_>, Vec<_>) =
                self.trusted(name).iter().partition(|old| same_family(**old, address));
            let kept = family.into_iter().filter(|old| is_current(*old)).take(MOST_ADDRESSES - 1);
            let trusted = [address].into_iter().chain(kept).chain(others).collect();
            self.trusted.insert(name.to_owned(), trusted);
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn addresses() -> [IpAddr; 4] {
        ["198.51.100.2", "198.51.100.3", "2001:db8::2", "192.168.1.1"].map(|text| text.parse().unwrap())
    }

    #[test]
    fn a_portals_answer_stays_on_its_link_behind_what_is_trusted() {
        let ([hub, _, hub_v6, portal], now) = (addresses(), Time::ZERO);
        let mut book = AddressBook::default();
        book.offer(now, "hub", "marina", &[portal]);
        book.offer(now, "hub", "lte", &[hub, hub_v6]);
        assert_eq!((book.for_link("hub", "lte"), book.for_link("hub", "other")), (vec![hub, hub_v6], vec![]));
        assert_eq!(book.trusted("hub"), [] as [IpAddr; 0]);
        assert!(book.authenticated("hub", "lte", hub, now));
        assert_eq!(book.for_link("hub", "marina"), [hub, portal, hub_v6]);
        assert_eq!(book.for_link("hub", "other"), [hub, hub_v6]);
        assert_eq!(book.trusted("hub"), [hub]);
    }

    #[test]
    fn a_trusted_address_gives_way_only_to_one_at_which_the_hub_authenticates() {
        let ([old, new, hub_v6, _], before) = (addresses(), Time::ZERO);
        let now = before + Duration::from_secs(1);
        let mut book = AddressBook::new([("hub".into(), vec![old, hub_v6])].into());
        book.offer(now, "hub", "lte", &[new]);
        book.lookup_ended("hub", now);
        assert!(!book.authenticated("hub", "lte", new, before));
        assert_eq!(book.trusted("hub"), [old, hub_v6]);
        assert!(book.authenticated("hub", "lte", new, now));
        assert_eq!(book.trusted("hub"), [new, hub_v6]);
    }
}
