//! The kernel's WireGuard, configured with `wg`.

use std::collections::HashMap;
use std::io::Write;
use std::process::{Command, Stdio};

use host::Context;
use host::netlink::{CREATE, Netlink, Payload};
use zeroize::Zeroizing;

use super::{Config, Key, Transfer, Tunnel, decode, encode};
use crate::{Error, Result};

pub struct Kernel {
    name: String,
    /// The generation for which a port was last chosen.
    generation: Option<u64>,
}

impl Kernel {
    pub(super) fn create(name: &str) -> Result<Self> {
        wg(&["--version"], "")?;
        let header = Payload(vec![0; size_of::<libc::ifinfomsg>()]);
        let kind = Payload::default().text(libc::IFLA_INFO_KIND, "wireguard");
        let request = header.text(libc::IFLA_IFNAME, name).nest(libc::IFLA_LINKINFO, kind);
        let created = Netlink::route().and_then(|mut netlink| netlink.request(libc::RTM_NEWLINK, CREATE, &request.0));
        created.cannot("make a WireGuard interface in the kernel")?;
        Ok(Self::adopt(name))
    }

    /// Takes over any interface that `wg` can configure.
    pub fn adopt(name: &str) -> Self {
        Self { name: name.into(), generation: None }
    }
}

impl Tunnel for Kernel {
    fn configure(&mut self, config: &Config) -> Result<()> {
        let mut text = format!("FwMark = {}\n", config.mark.unwrap_or(0));
        // Leaving the port out would ask for a new one, as 0 does.
        let port = match config.listen {
            Some(address) => address.port().to_string(),
            None if self.generation == Some(config.generation) => {
                wg(&["show", &self.name, "listen-port"], "")?.to_string()
            }
            None => "0".into(),
        };
        text += &format!("ListenPort = {}\n", port.trim());
        for peer in &config.peers {
            text += &format!("[Peer]\nPublicKey = {}\nAllowedIPs = {}/128\n", encode(&peer.public_key), peer.address);
            text.extend(peer.endpoint.map(|endpoint| format!("Endpoint = {endpoint}\n")));
        }
        let key = Zeroizing::new(encode(&config.private_key));
        let text = Zeroizing::new(["[Interface]\nPrivateKey = ", &key, "\n", &text].concat());
        // Through a pipe, so that the key is on neither a disk nor a command line.
        wg(&["syncconf", &self.name, "/dev/stdin"], &text)?;
        self.generation = Some(config.generation);
        Ok(())
    }

    fn transfers(&mut self) -> HashMap<Key, Transfer> {
        let peer = |line: &str| {
            let fields: Vec<&str> = line.split('\t').collect();
            let [key, _, endpoint, _, _, received, sent, _] = fields[..] else { return None };
            let transfer = Transfer {
                endpoint: endpoint.parse().ok(),
                sent: sent.parse().ok()?,
                received: received.parse().ok()?,
                failed_sends: 0,
            };
            Some((decode(key)?, transfer))
        };
        wg(&["show", &self.name, "dump"], "").unwrap_or_default().lines().filter_map(peer).collect()
    }
}

/// The output is wiped when dropped, since a dump holds the private key.
fn wg(arguments: &[&str], input: &str) -> Result<Zeroizing<String>> {
    let run = || {
        let mut command = Command::new("wg");
        let mut child =
            command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        // If wg stopped reading, its own message says more than a broken pipe.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    };
    let output = run().cannot("run `wg` (on Debian, it is in wireguard-tools)")?;
    if !output.status.success() {
        return Err(Error::Program { program: "wg", message: String::from_utf8_lossy(&output.stderr).trim().into() });
    }
    Ok(Zeroizing::new(String::from_utf8_lossy(&Zeroizing::new(output.stdout)).into_owned()))
}
