//! The server's certificate: the operator's, or one from an authority of its own.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_client::local::{read_text, write_private};
use aenv_types::Id;
use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::config::Tls;
use crate::home::Home;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Apple's systems refuse more than 825. Every start and reload makes a new certificate.
const DAYS_VALID: u32 = 820;

/// Returns the acceptor, and the fingerprint by which other nodes know its certificate.
pub(crate) fn acceptor(tls: &Tls, home: &Home) -> Result<(TlsAcceptor, Id)> {
    let (chain, key) = match tls {
        Tls::Given { certificate, key } => (read_text(certificate)?, read_text(key)?),
        Tls::Generated { host } => generate(host, home)?,
    };
    let chain =
        CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    ensure!(!chain.is_empty(), "--tls-cert holds no certificate: give one in PEM");
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .context("--tls-key holds no key: give one in PEM, unencrypted")?;

    let fingerprint = aenv_cluster::fingerprint(&chain[0]);
    let builder = ServerConfig::builder_with_provider(Arc::new(aenv_tls::provider()));
    let config = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    let mut config = config
        .with_single_cert(chain, key)
        .context("--tls-key must be the key of --tls-cert's first certificate")?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok((Arc::new(config).into(), fingerprint))
}

/// Returns a new certificate and its key, in PEM. The authority is made once, so clients need to trust it only once.
fn generate(host: &str, home: &Home) -> Result<(String, String)> {
    let authority = authority(host);
    let (certificate_file, key_file) = home.authority(host);
    if !(certificate_file.exists() && key_file.exists()) {
        let key = KeyPair::generate()?;
        write_private(&key_file, &key.serialize_pem())?;
        write_private(&certificate_file, &authority.self_signed(&key)?.pem())?;
        fs::set_permissions(&certificate_file, Permissions::from_mode(0o644))?;
    }
    let damaged =
        || format!("{} is damaged: delete it, and give clients the new certificate", key_file.display());
    let issuer = Issuer::new(authority, KeyPair::from_pem(&read_text(&key_file)?).with_context(damaged)?);
    tracing::info!("clients must trust {}", certificate_file.display());

    let mut leaf = CertificateParams::new([host.into(), format!("*.{host}")])?;
    leaf.distinguished_name.push(DnType::CommonName, "aenv");
    leaf.not_before = (SystemTime::now() - DAY).into();
    leaf.not_after = (SystemTime::now() + DAY * DAYS_VALID).into();
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    Ok((leaf.signed_by(&key, &issuer)?.pem(), key.serialize_pem()))
}

/// The authority can sign only names under `host`, so a client that trusts it trusts this server for no other site.
fn authority(host: &str) -> CertificateParams {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, format!("aenv for {host}"));
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let every_address = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
    authority.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName(host.into())],
        excluded_subtrees: every_address.map(GeneralSubtree::IpAddress).into(),
    });
    authority
}
