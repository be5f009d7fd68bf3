//! Everything a driver can choose. The router chooses; its choices reach the hub and apply in both directions.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{GateKey, PublicKey, SecretKey};

/// The most links in one session, counting a TCP carrier as a link of its own.
pub const MAX_LINKS: usize = 64;
/// The longest [`Opening::address`].
pub const MAX_ADDRESS: usize = 300;
/// The longest datagram that an unreliable flow carries.
pub const MAX_DATAGRAM: usize = 65_535;
/// The largest packet sent or accepted, as a UDP payload.
pub const MAX_PACKET: usize = 9000;
/// The smallest [`LinkSettings::max_packet`].
pub const MIN_PACKET: usize = 400;

/// Which end of a session this is. It is also the parity of the flow ids that the end gives out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Router = 0,
    Hub = 1,
}

#[derive(Clone, Debug)]
pub struct RouterConfig {
    pub key: SecretKey,
    pub hub: PublicKey,
    pub gate: GateKey,
    pub options: Options,
    pub limits: Limits,
    /// Whether this processor has AES instructions. AES-GCM is used when both ends do, and ChaCha20 otherwise.
    pub fast_aes: bool,
    /// Different at every start. It decides nothing secret: keys come from an [`crate::Entropy`].
    pub seed: [u8; 32],
}

#[derive(Clone, Debug)]
pub struct HubConfig {
    pub key: SecretKey,
    /// For each router.
    pub limits: Limits,
    pub fast_aes: bool,
    /// Bits of the driver's own (such as "has IPv6"), told to each router in [`crate::Event::Established`].
    pub features: u32,
    pub seed: [u8; 32],
}

/// What one end of a session may hold. The two ends use the lower of their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub flows: u32,
    /// Bytes of flow data in each direction, beyond [`crate::FLOW_FLOOR`] for each flow.
    pub memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Limits { flows: 16_384, memory: 64 << 20 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub mode: Mode,
    pub scheduler: SchedulerKind,
    pub congestion: CongestionKind,
    /// How long flows outlive a total outage.
    pub outage: Duration,
    /// Keys older than this are replaced once they are used; heavy traffic replaces them sooner.
    pub rekey: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            mode: Mode::default(),
            scheduler: SchedulerKind::default(),
            congestion: CongestionKind::default(),
            outage: Duration::from_secs(30 * 60),
            rekey: Duration::from_secs(60 * 60),
        }
    }
}

/// Declares a choice with its name in configs and its number on the wire.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $code:literal, $text:literal;)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $text)] $variant = $code,)+
        }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant),+];

            pub fn name(self) -> &'static str {
                match self {
                    $($name::$variant => $text,)+
                }
            }

            /// A number from a later version stands for the default.
            pub(crate) fn from_code(code: u64) -> $name {
                match code {
                    $($code => $name::$variant,)+
                    _ => $name::default(),
                }
            }
        }
    };
}

choice! {
    Mode {
        #[default]
        Balanced = 0, "balanced";
        /// Keeps a longer queue on each link, and duplicates nothing for the sake of latency.
        Speed = 1, "speed";
        /// Replicates whatever is sparse.
        Reliable = 2, "reliable";
        /// Uses the fewest and cheapest links that meet the demand.
        Economy = 3, "economy";
    }
}

choice! {
    SchedulerKind {
        /// By expected arrival.
        #[default]
        Arrival = 0, "arrival";
        Boost = 1, "boost";
        MinRtt = 2, "minrtt";
        RoundRobin = 3, "round-robin";
        Redundant = 4, "redundant";
        Otias = 5, "otias";
    }
}

choice! {
    CongestionKind {
        /// Paces at the delivery rate and holds the link's queue to a small target.
        #[default]
        Taut = 0, "taut";
        Cubic = 1, "cubic";
        Lia = 2, "lia";
        Olia = 3, "olia";
        Balia = 4, "balia";
        Wvegas = 5, "wvegas";
    }
}

choice! {
    /// When a link carries traffic.
    Tier {
        #[default]
        Always = 0, "always";
        /// Only when the others are full.
        Overflow = 1, "overflow";
        /// Only when the others are dead.
        Backup = 2, "backup";
    }
}

choice! {
    /// What the driver sends a link's packets over.
    Carrier {
        #[default]
        Udp = 0, "udp";
        /// Reliable and congestion-controlled already: nothing is resent on it while it lives, and the
        /// driver reports a full socket with [`crate::Session::set_blocked`].
        Tcp = 1, "tcp";
    }
}

choice! {
    Priority {
        /// Ahead of bulk while the flow is sparse, and bulk otherwise.
        #[default]
        Normal = 0, "normal";
        High = 1, "high";
        Low = 2, "low";
    }
}

/// A value for each direction of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UpDown<T> {
    /// From router to hub.
    pub up: T,
    pub down: T,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkSettings {
    /// Shown in the hub's status; cut to 32 bytes.
    pub name: String,
    pub carrier: Carrier,
    pub tier: Tier,
    /// Orders the links of one tier, lowest first. For [`Tier::Always`] it does so only in [`Mode::Economy`].
    pub cost: u8,
    /// A link that is not enabled drains, and then sends nothing but answers.
    pub enabled: bool,
    /// The largest UDP payload that the device takes. What the path takes is probed, up to this.
    pub max_packet: u16,
    /// IP and UDP header bytes around each packet, which count towards rates and wire bytes.
    pub overhead: u8,
    /// Bits a second, as IP bytes, never exceeded.
    pub cap: UpDown<Option<u64>>,
    /// Bits a second, as IP bytes. The link is paced at this rate instead of having its rate measured.
    pub known_rate: UpDown<Option<u64>>,
    /// Every byte counts: no padding, no MTU probes, few acknowledgements and long timers.
    pub thrifty: bool,
    /// Wire bytes a day, both directions together, spent on watching the link while it carries nothing.
    pub idle_budget: Option<u64>,
    /// Bit `n` is set when flows with [`Policy::links`] equal to `n` may use this link.
    pub labels: u64,
}

impl LinkSettings {
    /// An ordinary IPv4 link with an MTU of 1,500 bytes.
    pub fn new(name: impl Into<String>) -> LinkSettings {
        LinkSettings {
            name: name.into(),
            carrier: Carrier::Udp,
            tier: Tier::Always,
            cost: 0,
            enabled: true,
            max_packet: 1472,
            overhead: 28,
            cap: UpDown::default(),
            known_rate: UpDown::default(),
            thrifty: false,
            idle_budget: None,
            labels: 0,
        }
    }

    /// The `iridium` profile: 550-byte packets at 2.4 kbit/s.
    pub fn iridium(name: impl Into<String>) -> LinkSettings {
        LinkSettings {
            max_packet: 550 - 28,
            known_rate: UpDown { up: Some(2400), down: Some(2400) },
            thrifty: true,
            ..LinkSettings::new(name)
        }
    }
}

/// How a flow is treated, in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub priority: Priority,
    /// Sent on every allowed link of [`Tier::Always`], and on others too when `links` names them.
    pub replicate: bool,
    /// Only links with this label (below 64); see [`LinkSettings::labels`].
    pub links: Option<u8>,
    /// Flows with the same number share one device's fair share. Small numbers are cheaper on the wire.
    pub device: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowKind {
    /// Bytes, delivered once and in order.
    Stream,
    /// Messages, delivered at most once.
    Datagram,
}

/// What is said of a flow when it opens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Opening {
    pub kind: FlowKind,
    pub policy: Policy,
    /// Asks for [`crate::Event::Confirmed`], as a SOCKS reply needs. Data need not wait for it.
    pub confirm: bool,
    /// Where the flow leads, in the driver's own encoding.
    pub address: Vec<u8>,
}
