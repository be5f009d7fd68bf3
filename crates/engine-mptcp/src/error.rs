use std::net::IpAddr;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error("MPTCP is turned off; run: sysctl -w net.mptcp.enabled=1")]
    Disabled,
    #[error(
        "MPTCP's paths are managed by another program, such as mptcpd; stop it, and run: sysctl -w net.mptcp.pm_type=0"
    )]
    UserspacePathManager,
    #[error(
        "the MPTCP endpoint {0} belongs to another path manager; run `hawser mptcp teardown`, stop mptcpd or set \
         NetworkManager's connection.mptcp-flags to disabled, whichever made it, or remove it with `ip mptcp endpoint flush`"
    )]
    ForeignEndpoint(IpAddr),
    #[error("no link found: {0}")]
    NoLinks(String),
    #[error("the mptcp engine's tunnels carry IPv6, which this kernel lacks or was booted without")]
    NoIpv6,
    #[error("the mptcp engine needs CAP_NET_ADMIN at both ends, the hub too; run as root, or use the bond engine")]
    EngineNeedsRoot,
    #[error("`{program}` failed: {message}")]
    Program { program: &'static str, message: String },
}
