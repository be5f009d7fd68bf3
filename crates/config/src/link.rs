//! `[[link]]`: one link, or every link whose interface matches a pattern.

use std::net::SocketAddr;

use model::units::{Allowance, Rate, Size};
use model::{CarrierChoice, Cycle, Interface, Name, Profile, Tier, UpDown};

use super::section::{Error, Section, Shape};
use super::value::FromValue;

pub(super) const LINK: Shape = Shape {
    header: "[[link]]",
    keys: &[
        "interface",
        "name",
        "profile",
        "hub",
        "carrier",
        "tier",
        "cost",
        "cap_up",
        "cap_down",
        "rate_up",
        "rate_down",
        "quota",
        "billing_day",
        "idle_budget",
    ],
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinkEntry {
    /// The `name` given, or else the interface as written.
    pub name: String,
    /// Without one, the link is a plain socket that goes wherever the system routes it.
    pub interface: Option<Interface>,
    pub profile: Profile,
    /// Replaces the hub's address on this link.
    pub hub: Option<SocketAddr>,
    pub carrier: CarrierChoice,
    pub tier: Tier,
    pub cost: u8,
    /// Bits a second.
    pub cap: UpDown<Option<u64>>,
    pub known_rate: UpDown<Option<u64>>,
    pub quota: Option<Quota>,
    /// Bytes a day.
    pub idle_budget: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    /// Wire bytes in both directions together.
    pub bytes: u64,
    pub cycle: Cycle,
    /// The day of the month, or of the week from Monday as 1, on which the count starts again.
    pub billing_day: i8,
}

/// A quota as it is written: `20 GB`, `6 GB/day` or `1 GB per week`.
struct SizeEach(Size, Cycle);

impl FromValue for SizeEach {
    fn from_value(value: &toml_edit::Value) -> Result<Self, String> {
        let text = value.as_str().unwrap_or_default().to_lowercase().replace(" per ", "/");
        let (size, cycle) = text.split_once('/').unwrap_or((&text, Cycle::Month.name()));
        let cycle = Cycle::ALL.iter().find(|known| known.name() == cycle.trim());
        let expected = r#"a size with its unit, such as "20 GB" for a month, "5 GB/week" or "600 MB/day""#;
        size.parse().ok().zip(cycle).map(|(size, &cycle)| Self(size, cycle)).ok_or_else(|| expected.to_owned())
    }
}

impl LinkEntry {
    /// The entry of an interface that is used without being configured.
    pub fn found(device: &str) -> Self {
        Self { name: device.to_owned(), interface: Some(Interface(device.to_owned())), ..Self::default() }
    }

    pub(super) fn read(section: &Section, earlier: &[Self]) -> Result<Self, Error> {
        let interface: Option<Interface> = section.optional("interface")?;
        let name = match (section.optional("name")?, &interface) {
            (Some(Name(name)), _) => name,
            (None, Some(interface)) => interface.0.clone(),
            (None, None) => return Err(section.error("interface", r#"is missing: write interface = "wan0", say"#)),
        };
        if interface.is_some() && earlier.iter().any(|other| other.interface == interface) {
            return Err(section.error("interface", "repeats that of an earlier link; put all its settings in one"));
        }
        if earlier.iter().any(|other| other.name == name) {
            return Err(section.error("name", format!("repeats \"{name}\"; each link needs its own")));
        }
        let rates = |up, down| -> Result<_, Error> {
            let rate = |key| Ok::<_, Error>(section.optional(key)?.map(|Rate(bits)| bits));
            Ok(UpDown { up: rate(up)?, down: rate(down)? })
        };
        Ok(Self {
            name,
            interface,
            profile: section.optional("profile")?.unwrap_or_default(),
            hub: section.optional("hub")?,
            carrier: section.optional("carrier")?.unwrap_or_default(),
            tier: section.optional("tier")?.unwrap_or_default(),
            cost: section.optional("cost")?.unwrap_or_default(),
            cap: rates("cap_up", "cap_down")?,
            known_rate: rates("rate_up", "rate_down")?,
            quota: Quota::read(section)?,
            idle_budget: section.optional("idle_budget")?.map(|Allowance(bytes)| bytes),
        })
    }

    /// Whether its settings suggest that its bytes cost money.
    pub fn is_metered(&self) -> bool {
        let is_held_back = self.tier != Tier::Always || self.cost > 0 || self.profile == Profile::Iridium;
        is_held_back || self.quota.is_some() || self.idle_budget.is_some()
    }

    /// Whether this entry may stand for several links.
    pub fn is_pattern(&self) -> bool {
        self.interface.as_ref().is_some_and(Interface::is_pattern)
    }

    /// What the link on `device` is called: `wan0`, `starlink`, `ppp3`, or `iridium/ppp3` for a named pattern.
    pub fn link_name(&self, device: &str) -> String {
        match (self.is_pattern(), self.name.ends_with('*')) {
            (false, _) => self.name.clone(),
            (true, true) => device.to_owned(),
            (true, false) => format!("{}/{device}", self.name),
        }
    }

    /// If `word` means this entry or one of its interfaces, the name or pattern of the links it means.
    pub fn links_called(&self, word: &str) -> Option<String> {
        let interface = self.interface.as_ref();
        if word == self.name {
            Some(self.link_name(interface.map_or("", |interface| &interface.0)))
        } else {
            interface.filter(|interface| interface.matches(word)).map(|_| self.link_name(word))
        }
    }
}

impl Quota {
    fn read(section: &Section) -> Result<Option<Self>, Error> {
        let day = section.within::<i64>("billing_day", 1..=31, "a day of the month, from 1 to 31")?;
        match section.optional("quota")? {
            Some(SizeEach(_, Cycle::Day)) if day.is_some() => {
                Err(section.error("billing_day", "has no meaning for a quota by the day"))
            }
            Some(SizeEach(_, Cycle::Week)) if day > Some(7) => {
                Err(section.error("billing_day", "must be a day of the week, from 1 for Monday to 7"))
            }
            Some(SizeEach(Size(bytes), cycle)) => Ok(Some(Self { bytes, cycle, billing_day: day.unwrap_or(1) as i8 })),
            None if day.is_some() => Err(section.error("billing_day", r#"needs a quota, such as quota = "20 GB""#)),
            None => Ok(None),
        }
    }
}
