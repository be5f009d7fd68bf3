//! A download over real QUIC, which the system under test sees as UDP.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use anyhow::Result;
use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{ClientConfig, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig, VarInt};

use super::exchange::{ENDLESS, Request};
use super::{Client, Environment, Job, UDP_BUFFER, origin};
use crate::network::ORIGIN;
use crate::scenario::workload::Quic;
use crate::sys::bind_udp;

const NAME: &str = "origin.example";
/// Large enough that the links, and not flow control, set the rate.
const WINDOW: u32 = 32 << 20;

pub fn prepare(quic: &Quic, client: Client, environment: &Environment) -> Result<Job> {
    let identity = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;
    let mut transport = TransportConfig::default();
    transport.stream_receive_window(VarInt::from_u32(WINDOW)).send_window(WINDOW.into());
    let transport = Arc::new(transport);
    let mut server_config = ServerConfig::with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    server_config.transport_config(Arc::clone(&transport));
    let mut client_config = ClientConfig::with_root_certificates(Arc::new(roots))?;
    client_config.transport_config(transport);

    let target = SocketAddr::from((ORIGIN, 8443 + client.index));
    let socket = environment.network.origin.run(|| bind_udp(target, UDP_BUFFER))??;
    environment.origin.spawn(async move {
        let endpoint = endpoint(socket, Some(server_config))?;
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(async move {
                let (send, receive) = incoming.await?.accept_bi().await?;
                origin::answer(tokio::io::join(receive, send), Arc::new([])).await
            });
        }
        io::Result::Ok(())
    });

    let request = Request { download: quic.size.map_or(ENDLESS, |size| size.0), ..Request::default() };
    Ok(Box::pin(async move {
        let mut transfer = client.meter.begin();
        let outcome = async {
            let endpoint = endpoint(bind_udp((Ipv4Addr::UNSPECIFIED, 0), UDP_BUFFER)?, None)?;
            let connection = endpoint.connect_with(client_config, target, NAME).map_err(io::Error::other)?.await?;
            let (send, receive) = connection.open_bi().await?;
            request.exchange(&mut tokio::io::join(receive, send), |bytes| transfer.arrived(bytes)).await
        };
        let outcome = outcome.await;
        transfer.end(&outcome);
    }))
}

fn endpoint(socket: UdpSocket, server: Option<ServerConfig>) -> io::Result<Endpoint> {
    Endpoint::new(EndpointConfig::default(), server, socket, Arc::new(TokioRuntime))
}
