use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// Something that one end told the other about the connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    Join { address_id: u8, backup: bool },
    AddAddress { address_id: u8, address: IpAddr, port: Option<u16>, echo: bool },
    RemoveAddress { address_ids: Vec<u8> },
    Priority { backup: bool },
    Fail {},
    FastClose {},
    Reset { reason: u8, transient: bool },
}

impl Signal {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Join { .. } => "MP_JOIN",
            Self::AddAddress { .. } => "ADD_ADDR",
            Self::RemoveAddress { .. } => "REMOVE_ADDR",
            Self::Priority { .. } => "MP_PRIO",
            Self::Fail {} => "MP_FAIL",
            Self::FastClose {} => "MP_FASTCLOSE",
            Self::Reset { .. } => "MP_TCPRST",
        }
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // RFC 8684, section 3.6.
        const RESET_REASONS: [&str; 7] = [
            "unspecified",
            "MPTCP error",
            "lack of resources",
            "administratively prohibited",
            "too much outstanding data",
            "unacceptable performance",
            "middlebox interference",
        ];
        let when = |condition: &bool, text| if *condition { text } else { "" };
        f.write_str(self.name())?;
        match self {
            Self::Join { address_id, backup } => write!(f, " from address {address_id}{}", when(backup, ", backup")),
            Self::AddAddress { address_id, address, port, echo } => {
                let address = port.map_or(address.to_string(), |port| SocketAddr::new(*address, port).to_string());
                write!(f, " {address_id} = {address}{}", when(echo, " (echo)"))
            }
            Self::RemoveAddress { address_ids } => address_ids.iter().try_for_each(|id| write!(f, " {id}")),
            Self::Priority { backup } => f.write_str(if *backup { " backup" } else { " regular" }),
            Self::Reset { reason, transient } => {
                let reason = RESET_REASONS.get(usize::from(*reason)).unwrap_or(&"unknown reason");
                write!(f, " {reason}{}", when(transient, ", transient"))
            }
            Self::Fail {} | Self::FastClose {} => Ok(()),
        }
    }
}
