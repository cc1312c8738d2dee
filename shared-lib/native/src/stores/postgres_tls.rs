//! Connects to Postgres with or without TLS, as `sslmode` says.

use std::sync::Arc;

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_postgres::{
    CancelToken, Client, Config, Connection, Socket,
    config::{ChannelBinding, SslMode},
    error::SqlState,
    tls::MakeTlsConnect,
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Error, Result};

type TlsStream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;

pub struct Connector {
    tls: MakeRustlsConnect,
    first: SslMode,
    /// What to try if the server refuses the first attempt.
    fallback: Option<SslMode>,
}

impl Connector {
    /// `mode` and `roots` are the URL's `sslmode` and `sslrootcert`.
    pub fn new(config: &Config, mode: Option<&str>, roots: Option<String>) -> Result<Self> {
        let (first, fallback) = match mode.unwrap_or("prefer") {
            "disable" => (SslMode::Disable, None),
            "allow" => (SslMode::Disable, Some(SslMode::Prefer)),
            "prefer" => (SslMode::Prefer, Some(SslMode::Disable)),
            "require" | "verify-ca" | "verify-full" => (SslMode::Require, None),
            other => return Err(Error::invalid(format!("unknown sslmode {other:?}"))),
        };
        let provider = super::tls_provider();
        let algorithms = provider.signature_verification_algorithms;
        let tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Error::invalid)?;
        let tls = if first == SslMode::Require {
            tls.with_root_certificates(trusted_roots(roots)?)
        } else {
            let check_signature = config.get_channel_binding() == ChannelBinding::Require;
            let verifier = AnyCertificate { algorithms, check_signature };
            tls.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        };
        let tls = MakeRustlsConnect::new(tls.with_no_client_auth());
        Ok(Self { tls, first, fallback })
    }

    pub async fn connect(
        &self,
        config: &Config,
    ) -> Result<(Client, Connection<Socket, TlsStream>), tokio_postgres::Error> {
        let connect = async |mode| config.clone().ssl_mode(mode).connect(self.tls.clone()).await;
        match (connect(self.first).await, self.fallback) {
            (Err(error), Some(fallback)) if may_be_about_tls(&error) => {
                // The second refusal often says only that TLS is required, and would hide the cause.
                connect(fallback).await.map_err(|second| {
                    if fallback == SslMode::Disable && may_be_about_tls(&second) {
                        error
                    } else {
                        second
                    }
                })
            }
            (connected, _) => connected,
        }
    }

    pub async fn cancel(&self, token: CancelToken) -> Result<(), tokio_postgres::Error> {
        token.cancel_query(self.tls.clone()).await
    }
}

/// A failed handshake, or a refusal by `pg_hba.conf` or by PgBouncer. A wrong password is not, so
/// it is never sent again in plain text.
fn may_be_about_tls(error: &tokio_postgres::Error) -> bool {
    match error.code() {
        Some(code) => [SqlState::INVALID_AUTHORIZATION_SPECIFICATION, SqlState::PROTOCOL_VIOLATION]
            .contains(code),
        // The client shows an error's kind only as text.
        None => error.to_string().contains("TLS handshake"),
    }
}

fn trusted_roots(file: Option<String>) -> Result<RootCertStore> {
    let certificates = match file.filter(|file| file != "system") {
        Some(file) => CertificateDer::pem_file_iter(&file)
            .and_then(Iterator::collect)
            .map_err(|error| Error::invalid(format!("cannot read sslrootcert {file}: {error}")))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Ok(roots)
}

/// Encrypts against eavesdroppers, and proves nothing about the server.
#[derive(Debug)]
struct AnyCertificate {
    algorithms: WebPkiSupportedAlgorithms,
    /// Only required channel binding gains from knowing that the server holds its certificate's
    /// key. Otherwise the check would send servers with X.509 v1 certificates to plain text.
    check_signature: bool,
}

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.check_signature {
            verify_tls12_signature(message, certificate, signature, &self.algorithms)?;
        }
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.check_signature {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)?;
        }
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
