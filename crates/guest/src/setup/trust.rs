//! Makes programs trust the egress proxy's authority. No file of the image changes, so no snapshot or diff has it.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;

use aenv_guest_protocol::environment::Variables;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// Each of these names a file with all the roots that a program trusts.
const BUNDLE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE"];
/// This one's adds to the roots that Node has built in.
const EXTRA_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// Nothing under /dev is part of the image.
const DIRECTORY: &str = "/dev/.trust";
const MAX_BUNDLE: u64 = 4 << 20;

/// A file that a variable names already stays trusted.
pub(super) fn add(authority: &str, env: &mut Variables) -> io::Result<()> {
    let is_bundle = |path: &&str| fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() <= MAX_BUNDLE);
    let system = SYSTEM_BUNDLES.into_iter().find(is_bundle);
    for name in BUNDLE_VARIABLES.into_iter().chain([EXTRA_VARIABLE]) {
        let own = env.get(name).map(String::as_str).filter(is_bundle);
        let is_whole = name != EXTRA_VARIABLE;
        let bundle = bundle(authority, own.or(system.filter(|_| is_whole)), is_whole)?;
        env.insert(name.into(), bundle);
    }
    Ok(())
}

/// Returns the path of a file with the authority and `base`. With no base, one that `is_whole` has Mozilla's roots.
fn bundle(authority: &str, base: Option<&str>, is_whole: bool) -> io::Result<String> {
    let mut hasher = DefaultHasher::new();
    (authority, base, is_whole, base.and_then(|path| fs::metadata(path).ok()?.modified().ok()))
        .hash(&mut hasher);
    let path = format!("{DIRECTORY}/{:016x}.pem", hasher.finish());
    if !Path::new(&path).exists() {
        let roots = match base {
            Some(base) => fs::read(base)?,
            None if is_whole => {
                webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().flat_map(|root| as_pem(root)).collect()
            }
            None => Vec::new(),
        };
        fs::create_dir_all(DIRECTORY)?;
        let partial = format!("{path}.new");
        fs::write(&partial, [authority.as_bytes(), &roots].concat())
            .and_then(|()| fs::rename(partial, &path))?;
    }
    Ok(path)
}

fn as_pem(certificate: &[u8]) -> Vec<u8> {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n").into()
}
