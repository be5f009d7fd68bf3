//! A link's UDP socket.

use std::net::SocketAddr;

use bond::{Carrier, Time};
use model::CarrierChoice;
use socket2::Type;

use super::{Link, overhead};
use crate::carrier::{Inbox, UdpCarrier};
use crate::reactor::{Key, Reactor};

impl Link {
    pub(super) fn open_udp(&mut self, reactor: &mut Reactor) {
        self.udp_opened = reactor.now;
        if self.settings.carrier == CarrierChoice::Tcp {
            self.udp = None;
            return;
        }
        // The old socket stays open meanwhile, so that the new one cannot get its port.
        let opened = self.socket(Type::DGRAM).and_then(|(socket, _)| {
            reactor.watch(&socket, Key::Link(self.slot))?;
            UdpCarrier::new(socket.into())
        });
        (self.udp, self.error) = opened.map_or_else(|error| (None, Some(error)), |udp| (Some(udp), None));
    }

    /// Returns whether more may be waiting.
    pub fn receive_udp(&mut self, reactor: &mut Reactor, bond: &mut bond::Router, inbox: &mut Inbox) -> bool {
        let Some(udp) = &self.udp else { return false };
        let more = inbox.fill(udp);
        let now = reactor.tick();
        for message in inbox.messages() {
            let overhead = u64::from(overhead(Carrier::Udp, Some(message.from)));
            for packet in message.packets {
                self.wire.udp.down += packet.len() as u64 + overhead;
                // The protocol counts what it drops.
                let _ = bond.handle_packet(now, self.udp_id, packet);
            }
        }
        more
    }

    /// Returns whether the kernel took the packets.
    pub(super) fn send_udp(&mut self, now: Time, remote: SocketAddr, packets: &[u8], segment: usize) -> bool {
        let Some(udp) = &mut self.udp else { return false };
        match udp.send(now, packets, segment, None, remote) {
            // A full queue is congestion, and a packet that is too large is an MTU probe.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOBUFS | libc::EMSGSIZE)) => false,
            outcome => {
                self.error = outcome.err();
                self.error.is_none()
            }
        }
    }
}
