//! What an operator writes to name a cluster's database.

use aenv_catalog::PostgresUrl;

use crate::{MIB, memory};

const PASSWORD: &str = "hunter2";

pub fn check(input: &[u8]) -> bool {
    let url = String::from_utf8_lossy(input).replace(PASSWORD, "").replace('!', PASSWORD);
    let variable = |name: &str| (name == "HOME").then(|| "/nowhere".into());
    let parsed = memory::within(MIB + 256 * url.len(), || PostgresUrl::parse(&url, variable));
    parsed.inspect_err(|refusal| assert!(!refusal.to_string().contains(PASSWORD))).is_ok()
}

/// An exclamation mark stands for the password.
pub fn seeds() -> Vec<Vec<u8>> {
    [
        "postgres://me:!@one:5432,[::1]:6432/aenv?sslmode=verify-full&sslrootcert=%2Fca.pem",
        "postgresql:///aenv?host=/run/db&password=!&connect_timeout=3&channel_binding=disable",
    ]
    .map(Into::into)
    .into()
}
