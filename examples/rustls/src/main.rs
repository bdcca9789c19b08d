//! TLS on a stream, which is the way to encrypt: `cargo run -p example-rustls`.
//!
//! Only the stream's bytes are protected. Its method's name and its metadata are not.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use verbline::{ByteStream, HandlerError as Failure, Node, Peer};

const NAME: &str = "vault.example";

/// rustls deprecates ring for having no post-quantum key exchange. It is used here because it
/// builds quickly; prefer `aws_lc_rs` in production.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

/// Stands in for a certificate from your own authority.
fn certify() -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), Failure> {
    let certified = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
    Ok((certified.cert.into(), certified.signing_key.into()))
}

/// Starts a server that echoes under TLS. Returns the way to it, and its certificate.
fn start() -> Result<(Node, Peer, CertificateDer<'static>), Failure> {
    let (certificate, key) = certify()?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.clone()], key)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));

    let server = Node::builder().start_on(&Handle::current())?;
    server.serve_stream("echo", move |_, stream| {
        let handshake = acceptor.accept(ByteStream::from(stream));
        async {
            let (mut reader, mut writer) = tokio::io::split(handshake.await?);
            tokio::io::copy(&mut reader, &mut writer).await?;
            Ok(writer.shutdown().await?)
        }
    })?;
    let peer = Node::builder().start_on(&Handle::current())?.peer(server.listen("127.0.0.1:0")?);
    Ok((server, peer, certificate))
}

async fn echo(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    trusted: CertificateDer<'static>,
    secret: &[u8],
) -> Result<Vec<u8>, Failure> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted)?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let handshake =
        TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(NAME)?, stream);

    let (mut reader, mut writer) = tokio::io::split(handshake.await?);
    let send = async {
        writer.write_all(secret).await?;
        writer.shutdown().await
    };
    let mut echoed = Vec::new();
    tokio::try_join!(send, reader.read_to_end(&mut echoed))?;
    Ok(echoed)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Failure> {
    let (_server, peer, certificate) = start()?;
    let stream = ByteStream::from(peer.open("echo").await?);
    let echoed = echo(stream, certificate, b"the combination is 1234").await?;
    println!("{NAME} echoed under TLS: {}", String::from_utf8_lossy(&echoed));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &[u8] = b"the combination is 1234";

    #[tokio::test]
    async fn megabytes_come_back_and_a_close_is_clean() -> Result<(), Failure> {
        let (_server, peer, certificate) = start()?;
        let (stream, secret) = (ByteStream::from(peer.open("echo").await?), SECRET.repeat(200_000));
        assert!(echo(stream, certificate, &secret).await? == secret);
        Ok(())
    }

    #[tokio::test]
    async fn whoever_relays_the_stream_sees_no_plaintext() -> Result<(), Failure> {
        let (server, peer, certificate) = start()?;
        let relay = server.listener("relay")?;
        let stream = ByteStream::from(peer.open("relay").await?);
        let (near, far) = (relay.accept().await?.1, peer.open("echo").await?);
        let tap = async |from: &verbline::Stream, to: &verbline::Stream| {
            let mut seen = Vec::new();
            while let Some(message) = from.recv().await? {
                seen.extend_from_slice(&message);
                to.send(message).await?;
            }
            to.finish();
            Ok(seen)
        };
        let (echoed, up, down) = tokio::try_join!(
            echo(stream, certificate, SECRET),
            tap(&near, &far),
            tap(&far, &near)
        )?;
        assert_eq!(echoed, SECRET);
        for seen in [up, down] {
            assert!(seen.len() > SECRET.len() && seen.windows(SECRET.len()).all(|it| it != SECRET));
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_server_with_another_certificate_is_refused() -> Result<(), Failure> {
        let (_server, peer, _) = start()?;
        let stream = ByteStream::from(peer.open("echo").await?);
        let error = echo(stream, certify()?.0, SECRET).await.unwrap_err();
        assert!(error.to_string().contains("invalid peer certificate"), "{error}");
        Ok(())
    }
}
