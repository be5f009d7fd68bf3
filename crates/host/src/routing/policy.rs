use std::{fmt, io};

use ipnet::IpNet;
use netlink_packet_core::Parseable;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use super::Family;
use crate::mark;
use crate::netlink::{CREATE, Netlink, emit};

/// A policy routing rule, as `ip rule` lists them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub family: Family,
    pub priority: u32,
    pub source: Option<IpNet>,
    /// Compared under [`mark::MASK`].
    pub mark: Option<u32>,
    /// The interface that a packet came in by; `lo` for those that this machine sends.
    pub from_interface: Option<String>,
    /// An IP protocol number.
    pub protocol: Option<u8>,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Table(u32),
    /// The rule with this priority.
    Goto(u32),
}

impl Policy {
    pub fn new(family: Family, priority: u32, target: Target) -> Self {
        Self { family, priority, source: None, mark: None, from_interface: None, protocol: None, target }
    }

    /// Those of `all` that share this rule's place in the order.
    pub(super) fn peers_in<'a>(&self, all: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        all.iter().filter(|other| (other.family, other.priority) == (self.family, self.priority))
    }

    pub(super) fn dump(netlink: &mut Netlink, protocol: u8) -> io::Result<Vec<Self>> {
        let payloads = netlink.dump(libc::RTM_GETRULE, &emit(&RuleMessage::default()))?;
        let messages = payloads.iter().filter_map(|payload| RuleMessage::parse(payload).ok());
        let ours = messages.filter(|message| message.attributes.contains(&RuleAttribute::Protocol(protocol.into())));
        Ok(ours.filter_map(|message| Self::from_message(&message)).collect())
    }

    pub(super) fn add(&self, netlink: &mut Netlink, protocol: u8) -> io::Result<()> {
        netlink.change(libc::RTM_NEWRULE, CREATE, &self.to_message(protocol))
    }

    pub(super) fn delete(&self, netlink: &mut Netlink, protocol: u8) -> io::Result<()> {
        netlink.change(libc::RTM_DELRULE, 0, &self.to_message(protocol))
    }

    fn from_message(message: &RuleMessage) -> Option<Self> {
        let mut policy = Self::new(Family::from_netlink(message.header.family)?, 0, Target::Table(0));
        let (mut table, mut goto) = (0, None);
        for attribute in &message.attributes {
            match attribute {
                RuleAttribute::Priority(priority) => policy.priority = *priority,
                RuleAttribute::Source(address) => policy.source = IpNet::new(*address, message.header.src_len).ok(),
                RuleAttribute::FwMark(mark) => policy.mark = Some(*mark),
                // The kernel leaves out a mark of zero.
                RuleAttribute::FwMask(_) => policy.mark = policy.mark.or(Some(0)),
                RuleAttribute::Iifname(name) => policy.from_interface = Some(name.clone()),
                RuleAttribute::IpProtocol(protocol) => policy.protocol = Some((*protocol).into()),
                RuleAttribute::Table(number) => table = *number,
                RuleAttribute::Goto(priority) => goto = Some(*priority),
                _ => {}
            }
        }
        policy.target = goto.map_or(Target::Table(table), Target::Goto);
        Some(policy)
    }

    fn to_message(&self, protocol: u8) -> RuleMessage {
        let mut message = RuleMessage::default();
        message.header.family = self.family.to_netlink();
        message.header.src_len = self.source.map_or(0, |source| source.prefix_len());
        message.header.action = RuleAction::ToTable;
        let attributes = &mut message.attributes;
        attributes.extend([RuleAttribute::Priority(self.priority), RuleAttribute::Protocol(protocol.into())]);
        attributes.extend(self.source.map(|source| RuleAttribute::Source(source.addr())));
        if let Some(mark) = self.mark {
            attributes.extend([RuleAttribute::FwMark(mark), RuleAttribute::FwMask(mark::MASK)]);
        }
        attributes.extend(self.from_interface.clone().map(RuleAttribute::Iifname));
        attributes.extend(self.protocol.map(|number| RuleAttribute::IpProtocol(number.into())));
        match self.target {
            Target::Table(table) => attributes.push(RuleAttribute::Table(table)),
            Target::Goto(priority) => {
                attributes.push(RuleAttribute::Goto(priority));
                message.header.action = RuleAction::Goto;
            }
        }
        message
    }
}

/// The rule as `ip rule add` takes it.
impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [
            Some(format!("priority {}", self.priority)),
            self.source.map(|source| format!("from {source}")),
            self.mark.map(|mark| format!("fwmark {mark:#x}/{:#x}", mark::MASK)),
            self.from_interface.as_ref().map(|name| format!("iif {name}")),
            self.protocol.map(|number| format!("ipproto {number}")),
            Some(match self.target {
                Target::Table(table) => format!("table {table}"),
                Target::Goto(priority) => format!("goto {priority}"),
            }),
        ];
        formatter.write_str(&words.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}
