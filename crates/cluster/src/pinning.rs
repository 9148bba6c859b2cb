//! A node trusts exactly the certificate that another has named in the catalog. So nodes need no common authority, and
//! no certificate for their own addresses.

use std::sync::Arc;

use aenv_types::Id;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use tokio_rustls::TlsConnector;

pub fn fingerprint(certificate: &CertificateDer<'_>) -> Id {
    Id::derived(&[b"certificate", certificate])
}

/// With `None`, it takes any certificate.
pub fn connector(expected: Option<Id>) -> Result<TlsConnector, Error> {
    let provider = Arc::new(aenv_tls::provider());
    let verifier = Arc::new(Pinned { expected, algorithms: provider.signature_verification_algorithms });
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth()).into())
}

#[derive(Debug)]
struct Pinned {
    expected: Option<Id>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.expected.as_ref().is_none_or(|expected| fingerprint(certificate) == *expected) {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(Error::General("its certificate is not the one that the catalog names".into())),
        }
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
