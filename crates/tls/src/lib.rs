//! Which servers a TLS client trusts. Registries, S3 and PostgreSQL each let the operator name certificates of their own.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

pub use rustls::ClientConfig;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "the alternative, aws-lc, adds minutes of C to every cold build")]
    rustls::crypto::ring::default_provider()
}

/// How much of a server's certificate is verified.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Verify {
    Nothing,
    /// That a trusted authority has signed it, for any name.
    Authority,
    #[default]
    AuthorityAndName,
}

/// It starts out trusting nobody.
#[derive(Default)]
pub struct Trust {
    pub verify: Verify,
    trusted: Vec<CertificateDer<'static>>,
    identity: Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>,
}

impl Trust {
    /// `SSL_CERT_FILE` and `SSL_CERT_DIR` replace them, on every system.
    pub fn add_system_roots(&mut self) {
        self.trusted.extend(rustls_native_certs::load_native_certs().certs);
    }

    pub fn add_roots(&mut self, file: &Path) -> io::Result<()> {
        self.trusted.extend(certificates(file)?);
        Ok(())
    }

    /// Sets the certificate that the client shows.
    pub fn set_identity(&mut self, certificate: &Path, key: &Path) -> io::Result<()> {
        let secret = PrivateKeyDer::from_pem_slice(&read(key)?).map_err(|_| unfit(key, "unencrypted key"))?;
        self.identity = Some((certificates(certificate)?, secret));
        Ok(())
    }

    pub fn into_config(self) -> io::Result<ClientConfig> {
        let Self { verify, trusted, identity } = self;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let algorithms = provider().signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { verify, roots, trusted, algorithms }));
        match identity {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(io::Error::other),
            None => Ok(builder.with_no_client_auth()),
        }
    }
}

/// Whether TLS itself has failed, as over a certificate, and not the connection beneath it. Trying again cannot help.
pub fn is_rejection(error: &(dyn std::error::Error + 'static)) -> bool {
    // An `io::Error` leaves the error that it wraps out of its sources.
    let wrapped = error.downcast_ref().and_then(io::Error::get_ref).map(|inner| inner as _);
    error.is::<Error>() || wrapped.or(error.source()).is_some_and(is_rejection)
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let about =
        |error| io::Error::new(ErrorKind::InvalidInput, format!("cannot read {}: {error}", file.display()));
    let bytes = std::fs::read(file).map_err(about)?;
    Ok(bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes).into())
}

fn certificates(file: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(&read(file)?).map(Result::ok).collect();
    all.filter(|all| !all.is_empty()).ok_or_else(|| unfit(file, "certificate"))
}

fn unfit(file: &Path, wanted: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, format!("{} has no {wanted}: give a file in PEM", file.display()))
}

#[derive(Debug)]
struct Verifier {
    verify: Verify,
    roots: RootCertStore,
    trusted: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.verify == Verify::Nothing {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(own)?;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, chain, now, self.algorithms.all)
        {
            // `openssl req -x509` marks a self-signed certificate as an authority, which webpki refuses in a server.
            // OpenSSL and Go accept it if it is itself trusted. webpki has checked its dates by then.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if self.trusted.contains(own) => {}
            outcome => outcome?,
        }
        if self.verify == Verify::AuthorityAndName {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
