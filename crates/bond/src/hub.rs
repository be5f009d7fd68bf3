//! A hub: many routers' sessions behind one gate.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha20Rng;
use rustc_hash::FxHashMap;

use crate::handshake::{ATTEMPT_SECONDS, Admission, Gate, Greeted, MAX_ATTEMPTS, Pending, SessionId};
use crate::secret::wiping_stack;
use crate::settings::Role;
use crate::wire::Header;
use crate::{DropCounters, Dropped, Entropy, HubConfig, Limits, MAX_LINKS, Options, Path, PublicKey, Session, Time};

/// Answered handshakes kept for one router, beside those of the start of it that holds the session. For each start
/// the hub keeps all that the router may still take up.
const MAX_PENDING: usize = 2 * MAX_ATTEMPTS;
const PENDING_SECONDS: f64 = 2.0 * ATTEMPT_SECONDS;

/// Small and dense, and reused after [`Hub::remove_router`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouterId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// Drain this router's events before any other call on its flows, since a restarted router uses the same
    /// [`crate::FlowId`]s again. Then drain its transmits, and read its deadline again.
    Session(RouterId),
    /// The start of the packet's buffer now holds a reply of this length, to send back on the same path.
    Reply(usize),
}

#[derive(Default)]
struct Peer {
    session: Option<(SessionId, Box<Session>)>,
    /// The instance and attempt of the handshake last confirmed.
    confirmed: Option<(u32, u64)>,
    pending: Vec<Pending>,
    /// This router's entries in [`Hub::by_index`].
    indices: Vec<u32>,
}

pub struct Hub {
    config: HubConfig,
    /// For choices that need not be secret.
    rng: ChaCha20Rng,
    entropy: Entropy,
    gate: Gate,
    peers: Vec<Option<Peer>>,
    by_key: FxHashMap<PublicKey, RouterId>,
    by_index: FxHashMap<u32, RouterId>,
    by_ephemeral: FxHashMap<[u8; 32], u32>,
    dropped: DropCounters,
}

impl Hub {
    pub fn new(config: HubConfig) -> Hub {
        Hub::with_entropy(config, Entropy::system())
    }

    pub fn with_entropy(config: HubConfig, entropy: Entropy) -> Hub {
        Hub {
            gate: Gate::new(&config.key.gate(), entropy.bytes()),
            rng: ChaCha20Rng::from_seed(config.seed),
            config,
            entropy,
            peers: Vec::new(),
            by_key: FxHashMap::default(),
            by_index: FxHashMap::default(),
            by_ephemeral: FxHashMap::default(),
            dropped: DropCounters::default(),
        }
    }

    /// Adding a router twice gives the same id.
    pub fn add_router(&mut self, key: PublicKey) -> RouterId {
        *self.by_key.entry(key).or_insert_with(|| {
            let slot = self.peers.iter().position(Option::is_none).unwrap_or_else(|| {
                self.peers.push(None);
                self.peers.len() - 1
            });
            self.peers[slot] = Some(Peer::default());
            RouterId(slot as u32)
        })
    }

    /// Its session vanishes with no events.
    pub fn remove_router(&mut self, router: RouterId) {
        if self.peers.get_mut(router.0 as usize).and_then(Option::take).is_some() {
            self.by_key.retain(|_, id| *id != router);
            self.by_index.retain(|_, id| *id != router);
            self.by_ephemeral.retain(|_, index| self.by_index.contains_key(index));
        }
    }

    /// Applies from each router's next new session.
    pub fn set_limits(&mut self, limits: Limits) {
        self.config.limits = limits;
    }

    /// Applies from each router's next new session.
    pub fn set_features(&mut self, features: u32) {
        self.config.features = features;
    }

    /// `None` until the router has connected once.
    pub fn session(&mut self, router: RouterId) -> Option<&mut Session> {
        self.peer(router)?.session.as_mut().map(|(_, session)| &mut **session)
    }

    pub fn dropped(&self) -> DropCounters {
        self.dropped
    }

    /// Takes one packet, and decrypts it in place.
    pub fn handle_packet(&mut self, now: Time, path: Path, packet: &mut [u8]) -> Result<Received, Dropped> {
        let outcome = if Header::is_data(packet) {
            self.handle_data(now, path, packet).map(Received::Session)
        } else {
            self.handle_initiation(now, path, packet).map(Received::Reply)
        };
        outcome.inspect_err(|&why| self.dropped.count(why))
    }

    fn peer(&mut self, router: RouterId) -> Option<&mut Peer> {
        self.peers.get_mut(router.0 as usize)?.as_mut()
    }

    fn handle_data(&mut self, now: Time, path: Path, packet: &mut [u8]) -> Result<RouterId, Dropped> {
        let header = Header::read(packet)?;
        let router = *self.by_index.get(&header.index).ok_or(Dropped::Unauthenticated)?;
        let peer = self.peer(router).ok_or(Dropped::Unauthenticated)?;
        let confirms = peer.pending.iter().position(|pending| pending.keys.local_index == header.index);
        if let Some(at) = confirms {
            self.confirm(now, router, at, header, packet)?;
        }
        match self.session(router).ok_or(Dropped::Unauthenticated)?.handle_data(now, header, Some(path), packet) {
            // The session has changed all the same, so the driver must look at it.
            Err(why) if confirms.is_some() || why == Dropped::Overloaded => self.dropped.count(why),
            outcome => outcome?,
        }
        Ok(router)
    }

    /// Puts a pending handshake's keys to use, if `packet` was sealed with them.
    fn confirm(
        &mut self,
        now: Time,
        router: RouterId,
        at: usize,
        header: Header,
        packet: &[u8],
    ) -> Result<(), Dropped> {
        let peer = self.peers[router.0 as usize].as_mut().ok_or(Dropped::Unauthenticated)?;
        let pending = &mut peer.pending[at];
        let expected = match &peer.session {
            Some((id, session)) if *id == pending.session => session.expected_number(header.link),
            _ if pending.continues => return Err(Dropped::Replayed),
            _ => 0,
        };
        pending.keys.open(&Header { number: header.number_near(expected), ..header }, &mut packet.to_vec())?;

        let pending = peer.pending.remove(at);
        let begins = peer.session.as_ref().is_none_or(|(id, _)| *id != pending.session);
        self.by_ephemeral.remove(&pending.ephemeral);
        let (id, session) = peer.session.get_or_insert_with(|| {
            let (seed, entropy) = (self.rng.random(), self.entropy.clone());
            (pending.session, Box::new(Session::new(now, Role::Hub, Options::default(), pending.limits, seed, entropy)))
        });
        *id = pending.session;
        if begins {
            session.begin(now, pending.limits, self.config.features, pending.extended);
        }
        session.install(now, pending.keys);
        peer.confirmed = Some((pending.instance, pending.attempt));
        self.prune(router, |other| other.instance == pending.instance && other.attempt > pending.attempt);
        Ok(())
    }

    /// Drops the pending handshakes that `keep` refuses, and the table entries that nothing uses.
    fn prune(&mut self, router: RouterId, mut keep: impl FnMut(&Pending) -> bool) {
        let Some(peer) = self.peers[router.0 as usize].as_mut() else { return };
        for dropped in peer.pending.extract_if(.., |pending| !keep(pending)) {
            self.by_ephemeral.remove(&dropped.ephemeral);
        }
        let used = |index: u32| {
            peer.pending.iter().any(|pending| pending.keys.local_index == index)
                || peer.session.as_ref().is_some_and(|(_, session)| session.holds_keys(index))
        };
        for index in peer.indices.extract_if(.., |index| !used(*index)) {
            self.by_index.remove(&index);
        }
    }

    fn handle_initiation(&mut self, now: Time, path: Path, packet: &mut [u8]) -> Result<usize, Dropped> {
        let reply = match self.gate.admit(now, path.remote, packet)? {
            Admission::Cookie(reply) => reply.to_vec(),
            Admission::Repeated(ephemeral) => self.repeat(&ephemeral).ok_or(Dropped::Replayed)?,
            Admission::Fresh(ephemeral, message) => wiping_stack(|| self.answer(now, ephemeral, message))?,
        };
        // Every reply is shorter than any initiation, so a hub amplifies nothing.
        packet.get_mut(..reply.len()).ok_or(Dropped::Malformed)?.copy_from_slice(&reply);
        Ok(reply.len())
    }

    fn repeat(&mut self, ephemeral: &[u8; 32]) -> Option<Vec<u8>> {
        let router = *self.by_index.get(self.by_ephemeral.get(ephemeral)?)?;
        let pending = self.peer(router)?.pending.iter_mut().find(|pending| pending.ephemeral == *ephemeral)?;
        pending.repeats += 1;
        (pending.repeats < MAX_LINKS).then(|| pending.response.clone())
    }

    fn answer(&mut self, now: Time, ephemeral: [u8; 32], message: &[u8]) -> Result<Vec<u8>, Dropped> {
        let greeted = Greeted::read(&self.config.key, &self.entropy, message)?;
        let router = *self.by_key.get(&greeted.router).ok_or(Dropped::Unauthenticated)?;
        if greeted.version().is_none() {
            return greeted.refuse();
        }
        self.make_room(now, router, greeted.offer.instance, greeted.offer.attempt)?;
        let index = loop {
            let index = self.rng.random::<u32>() >> 8;
            if !self.by_index.contains_key(&index) {
                break index;
            }
        };
        let peer = self.peers[router.0 as usize].as_mut().ok_or(Dropped::Unauthenticated)?;
        let held = peer.session.as_ref().map(|(id, _)| *id);
        let pending = greeted.accept(now, &self.config, held, &peer.pending, index, ephemeral)?;
        let response = pending.response.clone();
        peer.pending.push(pending);
        peer.indices.push(index);
        self.by_index.insert(index, router);
        self.by_ephemeral.insert(ephemeral, index);
        Ok(response)
    }

    /// Only a later attempt by the same start of a router displaces a pending handshake, so a replay never does.
    fn make_room(&mut self, now: Time, router: RouterId, instance: u32, attempt: u64) -> Result<(), Dropped> {
        self.prune(router, |pending| now.seconds_since(pending.made) < PENDING_SECONDS);
        let peer = self.peer(router).ok_or(Dropped::Unauthenticated)?;
        if peer.confirmed.is_some_and(|confirmed| confirmed.0 == instance && confirmed.1 >= attempt) {
            return Err(Dropped::Replayed);
        }
        let own = || peer.pending.iter().filter(|pending| pending.instance == instance).map(|pending| pending.attempt);
        let holds_session = peer.confirmed.is_some_and(|confirmed| confirmed.0 == instance);
        if own().count() < MAX_ATTEMPTS && (holds_session || peer.pending.len() < MAX_PENDING) {
            return Ok(());
        }
        let oldest = own().min().filter(|&oldest| oldest < attempt).ok_or(Dropped::Overloaded)?;
        self.prune(router, |pending| (pending.instance, pending.attempt) != (instance, oldest));
        Ok(())
    }
}
