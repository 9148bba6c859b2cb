//! Decrypts what a sandbox's rules need, for the egress proxy. Nothing else ever reads a secret's value.

use std::collections::HashMap;
use std::io;

use aenv_catalog::{Catalog, ProjectCatalog};
use aenv_egress::{Authority, Credentials, Header, Vault};
use aenv_types::{HeaderTemplate, Policy, Project};
use async_trait::async_trait;

use crate::Cipher;

const UNKNOWN_KEY: &str = "was encrypted under an API key that this server never had";

pub struct CatalogVault {
    pub catalog: Catalog,
    pub cipher: Cipher,
}

#[async_trait]
impl Vault for CatalogVault {
    async fn credentials(&self, project: &Project, policy: &Policy) -> io::Result<Credentials> {
        let decrypt = |text| self.cipher.decrypt_text(project, text);
        let socks_password = policy.socks.as_ref().and_then(|socks| decrypt(socks.password.as_ref()?));
        let mut credentials = Credentials { socks_password, ..Credentials::default() };
        if policy.headers.is_empty() {
            return Ok(credentials);
        }
        let catalog = self.catalog.of(project);
        let texts =
            Vec::from_iter(policy.headers.values().flat_map(|headers| headers.values()).filter_map(decrypt));
        let templates = Vec::from_iter(texts.iter().flat_map(|text| HeaderTemplate::parse(text)));
        let references = Vec::from_iter(templates.iter().flat_map(HeaderTemplate::references));
        let secrets = catalog.secret_values(&references).await.map_err(io::Error::other)?;
        let secrets = secrets
            .into_iter()
            .map(|(name, value)| (name, self.cipher.decrypt_text(project, &value)))
            .collect();
        for (domain, headers) in &policy.headers {
            let headers = headers.iter().map(|(name, value)| header(name, decrypt(value), &secrets));
            credentials.headers.insert(domain.clone(), headers.collect());
        }
        Ok(Credentials { authority: Some(self.authority(&catalog).await?), ..credentials })
    }

    async fn revision(&self, project: &Project) -> io::Result<String> {
        Ok(format!("{:?}", self.catalog.of(project).secret_totals().await.map_err(io::Error::other)?))
    }
}

impl CatalogVault {
    /// Makes one if the project has none that can be read. All nodes end up with the same.
    async fn authority(&self, catalog: &ProjectCatalog) -> io::Result<Authority> {
        let project = catalog.project();
        loop {
            let stored = catalog.authority().await.map_err(io::Error::other)?;
            if let Some(json) = stored.as_ref().and_then(|stored| self.cipher.decrypt(project, stored)) {
                return Ok(serde_json::from_slice(&json)?);
            }
            let new = self.cipher.encrypt(project, serde_json::to_vec(&Authority::generate()?)?);
            catalog.replace_authority(stored.as_ref(), &new).await.map_err(io::Error::other)?;
        }
    }
}

/// `text` and the secrets are `None` if they could not be decrypted.
fn header(name: &str, text: Option<String>, secrets: &HashMap<String, Option<String>>) -> Header {
    let value_of = |reference: &str| match secrets.get(reference) {
        // A key that was read from a file often ends in a line break, which no header can hold.
        Some(Some(value)) => Ok(value.trim_start_matches('\u{FEFF}').trim_matches(['\r', '\n'])),
        Some(None) => Err(format!("its secret {UNKNOWN_KEY}: update the secret")),
        None => Err(format!("there is no secret {reference}: create it")),
    };
    let (value, is_randomized) = match text.as_deref().map(HeaderTemplate::parse) {
        Some(Ok(template)) => (template.fill(value_of), template.is_randomized()),
        Some(Err(cause)) => (Err(cause.into()), false),
        None => (Err(format!("it {UNKNOWN_KEY}: set the sandbox's rules again")), false),
    };
    Header { name: name.into(), value, only_for: text.filter(|_| is_randomized) }
}
