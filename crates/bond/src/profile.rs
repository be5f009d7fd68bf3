//! The parameters that differ between an ordinary link and a narrowband one, such as an Iridium call, where every
//! byte counts and a full packet takes seconds to send. Spans are seconds.

use crate::LinkSettings;

#[derive(Debug)]
pub(crate) struct Profile {
    /// Any link that is not slow is preferred to it, and repeats what it holds on becoming healthy.
    pub slow: bool,
    /// The round trip that is assumed, and the packets that may be in flight, before anything is measured.
    pub initial_rtt: f64,
    pub initial_packets: f64,
    /// An acknowledgement is sent after this many packets, or else after a wait: this share of the least round trip
    /// plus the time of this many full packets, within these bounds.
    pub ack_packets: u32,
    pub ack_delay_rtts: f64,
    pub ack_delay_packets: f64,
    pub ack_delay_bounds: (f64, f64),
    /// The longest wait after a short packet. None follows it, but a server's reply may come in time to share a packet.
    pub short_ack_delay: f64,
    /// Whether an acknowledgement is allowed a full packet's time, since it may ride in one or wait behind one.
    pub ack_takes_packet_time: bool,
    /// It is also allowed this many variations of the round trip, up to these shares of the smoothed and the least one.
    pub ack_variations: f64,
    pub ack_variation_limit: (f64, f64),
    /// The time of two packets, up to this long, takes the place of those variations if it is more.
    pub ack_queue_limit: f64,
    /// Between probes when there is no traffic. It is inside the usual 30-60 s for which a NAT keeps a mapping.
    pub idle_probe_interval: f64,
    /// Probes of a silent link back off to this many round trips, or this long if that is more.
    pub silent_probe_interval: (f64, f64),
    /// Whether it is probed while other links carry the traffic, and watched for a delay that grows.
    pub monitored: bool,
    /// Added to its expected delay for each second of silence, since a link that is seldom probed may die unnoticed.
    /// It outweighs the differences between round trips, so that an answer takes the link of its question.
    pub silence_penalty: f64,
    /// Between reports of its capacity, which serve only the peer's status.
    pub report_interval: f64,
    /// Between handshake initiations: within these bounds, and at least this many round trips.
    pub handshake_retry: (f64, f64),
    pub handshake_retry_rtts: f64,
    /// Whether its failure may mean that the hub has restarted, and so is worth a handshake.
    pub failure_starts_handshake: bool,
    /// Whether the response to a path challenge goes alone and first. The hub sends nothing until it arrives.
    pub hurries_response: bool,
    /// Whether padding is sent to measure its MTU, rate and loss.
    pub pads: bool,
    /// Whether data that is not known to be lost is repeated to save time.
    pub hedges: bool,
    /// Whether lost datagrams are repaired though no rule gives them a deadline.
    pub repairs_datagrams: bool,

    // The rest apply to a session as a whole, which has the profile of the fastest link that it relies on.
    /// A stream's first message waits for the far connection, which may be refused, if it has more bytes than this.
    pub unconfirmed_bytes: Option<u64>,
    /// Lost data up to this many bytes is resent on more than one link, where a second loss would cost too long.
    pub duplicated_bytes: Option<u64>,
    /// Bytes that a copied frame leaves free, so that an acknowledgement does not push it into the next packet.
    pub copy_headroom: usize,
    /// Whether bulk data fills up a packet that holds a sparse stream's message, which then takes longer to arrive.
    pub fills_sparse_packets: bool,
    /// Whether devices take turns. Otherwise each stream has a turn, and all datagrams have one between them.
    pub shares_by_device: bool,
    /// The fewest bytes in a turn: about one packet.
    pub least_turn: f64,
    /// The most datagrams that one flow queues, however fresh they are.
    pub queued_datagrams: usize,
    /// Whether a datagram flow is placed so as to arrive in order, or takes every link.
    pub orders_datagrams: bool,
    /// Whether readers report their progress after an outage, which spares the peer resending what they have read.
    pub reports_after_outage: bool,
}

const BROADBAND: Profile = Profile {
    slow: false,
    initial_rtt: 0.25,
    initial_packets: 24.0,
    ack_packets: 96,
    ack_delay_rtts: 0.125,
    ack_delay_packets: 0.0,
    ack_delay_bounds: (0.001, 0.008),
    short_ack_delay: f64::INFINITY,
    ack_takes_packet_time: false,
    ack_variations: 4.0,
    ack_variation_limit: (2.0, 0.0),
    ack_queue_limit: 3.0,
    idle_probe_interval: 5.0,
    silent_probe_interval: (1.0, 0.25),
    monitored: true,
    silence_penalty: 0.0,
    report_interval: 1.0,
    handshake_retry: (0.5, 2.0),
    handshake_retry_rtts: 1.5,
    failure_starts_handshake: true,
    hurries_response: false,
    pads: true,
    hedges: true,
    repairs_datagrams: true,
    unconfirmed_bytes: None,
    duplicated_bytes: None,
    copy_headroom: 0,
    fills_sparse_packets: true,
    shares_by_device: true,
    least_turn: 1400.0,
    queued_datagrams: usize::MAX,
    orders_datagrams: true,
    reports_after_outage: false,
};

const NARROWBAND: Profile = Profile {
    slow: true,
    initial_rtt: 2.0,
    initial_packets: 4.0,
    ack_packets: 2,
    ack_delay_rtts: 0.0,
    ack_delay_packets: 1.1,
    ack_delay_bounds: (0.1, f64::INFINITY),
    short_ack_delay: 0.3,
    ack_takes_packet_time: true,
    ack_variations: 2.0,
    ack_variation_limit: (0.0, 0.25),
    ack_queue_limit: 0.0,
    idle_probe_interval: 28.0,
    silent_probe_interval: (3.0, 3.0),
    monitored: false,
    silence_penalty: 0.2,
    report_interval: f64::INFINITY,
    handshake_retry: (8.0, 8.0),
    handshake_retry_rtts: 0.0,
    failure_starts_handshake: false,
    hurries_response: true,
    pads: false,
    hedges: false,
    repairs_datagrams: false,
    unconfirmed_bytes: Some(160),
    duplicated_bytes: Some(3000),
    copy_headroom: 20,
    fills_sparse_packets: false,
    shares_by_device: false,
    least_turn: 400.0,
    queued_datagrams: 3,
    orders_datagrams: false,
    reports_after_outage: true,
};

impl Profile {
    pub fn of(link: &LinkSettings) -> &'static Profile {
        if link.thrifty { &NARROWBAND } else { &BROADBAND }
    }
}

impl Default for &Profile {
    fn default() -> Self {
        &BROADBAND
    }
}
