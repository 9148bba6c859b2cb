//! The certificate authority with which the proxy stands in for the sites that get headers.

use std::io;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};

/// Each project has its own. Both parts are in PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Authority {
    pub certificate: String,
    key: String,
}

impl Authority {
    pub fn generate() -> io::Result<Self> {
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = parameters().self_signed(&key).map_err(io::Error::other)?.pem();
        Ok(Self { certificate, key: key.serialize_pem() })
    }

    /// Settings for a server with a new certificate for `name`. It never expires, so no guest's clock is too far off.
    pub(crate) fn server_for(&self, name: &str) -> io::Result<Arc<ServerConfig>> {
        let sign = || {
            let mut leaf = CertificateParams::new([name.into()])?;
            leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            leaf.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            let issuer = Issuer::new(parameters(), KeyPair::from_pem(&self.key)?);
            leaf.signed_by(&key, &issuer).map(|certificate| (certificate, key))
        };
        let (certificate, key) = sign().map_err(io::Error::other)?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let builder = ServerConfig::builder_with_provider(aenv_tls::provider().into());
        let mut config = builder
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into()))
            .map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(config.into())
    }
}

/// Stored authorities were made with these, so their name must not change.
fn parameters() -> CertificateParams {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "aenv egress proxy");
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    authority
}
