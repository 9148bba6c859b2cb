//! How a request and its reply prove that they come from a node. The secret itself is never sent.
//!
//! A proof is a truncated SHA-256 over length-prefixed fields, one of which is the secret. Nodes of two versions meet
//! during an upgrade, so this construction cannot change.

use aenv_catalog::KeyHolder;
use aenv_types::{Id, NodeId, Sandbox, SandboxId, Template};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use hyper::header::HeaderValue;
use hyper::{HeaderMap, Request};
use serde::{Deserialize, Deserializer, Serialize};
use subtle::ConstantTimeEq;

pub const PEER_HEADER: &str = "aenv-peer";
const MAX_FOUND: usize = 16 << 10;

/// What a node tells the next about a request.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Hop {
    /// How many nodes have forwarded the request.
    pub count: u8,
    /// Whether its client used TLS.
    pub is_https: bool,
    /// Whose key it had, if that has been checked.
    pub holder: Option<KeyHolder>,
    /// The sandbox and the port, if it is for a guest.
    pub guest: Option<(SandboxId, u16)>,
    /// What the sender has read in order to place it, so that the next node need not read that again.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "if_readable")]
    pub found: Option<Found>,
    /// Whether the sender tries another node if this one declines the request without reading its body.
    #[serde(default)]
    pub may_decline: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Found {
    /// One that is in the store, and its names.
    Template(Box<Template>, Vec<String>),
    /// One that has no owner.
    Sandbox(Box<Sandbox>),
}

impl Found {
    /// Whether it is small enough for a header.
    pub fn fits(&self) -> bool {
        serde_json::to_vec(self).is_ok_and(|json| json.len() <= MAX_FOUND)
    }
}

/// It may come from a node of a newer version.
fn if_readable<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Found>, D::Error> {
    Ok(serde_json::from_value(Deserialize::deserialize(json)?).ok())
}

/// What the reply to one request must carry.
pub struct Receipt(Id);

pub(crate) fn seal<B>(secret: &str, to: &NodeId, hop: &Hop, request: &mut Request<B>) -> Receipt {
    let hop = BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(hop).expect("its keys are text"));
    let (proof, receipt) = prove(secret, to, &hop, request);
    request.headers_mut().insert(PEER_HEADER, header(format!("{hop}.{proof}")));
    receipt
}

pub(crate) fn unseal<B>(secret: &str, to: &NodeId, request: &mut Request<B>) -> Option<(Hop, Receipt)> {
    let value = request.headers_mut().remove(PEER_HEADER)?;
    let (hop, given) = value.to_str().ok()?.split_once('.')?;
    let (proof, receipt) = prove(secret, to, hop, request);
    is_same(given.as_bytes(), &proof).then_some(())?;
    Some((serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(hop).ok()?).ok()?, receipt))
}

fn prove<B>(secret: &str, to: &NodeId, hop: &str, request: &Request<B>) -> (Id, Receipt) {
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let proof = Id::derived(
        &["request", secret, to.as_str(), hop, request.method().as_str(), target].map(str::as_bytes),
    );
    let receipt = Id::derived(&["reply", secret, proof.as_str()].map(str::as_bytes));
    (proof, Receipt(receipt))
}

impl Receipt {
    pub fn sign(&self, reply: &mut HeaderMap) {
        reply.insert(PEER_HEADER, header(self.0.to_string()));
    }

    /// Checks a reply, and removes the receipt from it.
    pub(crate) fn is_on(&self, reply: &mut HeaderMap) -> bool {
        reply.remove(PEER_HEADER).is_some_and(|given| is_same(given.as_bytes(), &self.0))
    }
}

fn header(text: String) -> HeaderValue {
    text.try_into().expect("it is letters, digits and punctuation")
}

fn is_same(given: &[u8], proof: &Id) -> bool {
    given.ct_eq(proof.as_str().as_bytes()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_holds_for_one_cluster_one_node_and_one_request() {
        let (node, hop) = (NodeId::random(), Hop { count: 2, ..Hop::default() });
        let mut sealed = Request::post("/a?b").body(()).unwrap();
        let expected = seal("secret", &node, &hop, &mut sealed);
        let (heard, receipt) = unseal("secret", &node, &mut sealed.clone()).unwrap();
        let mut reply = sealed.headers().clone();
        assert!(heard.count == 2 && !expected.is_on(&mut reply), "an echo is no receipt");
        receipt.sign(&mut reply);
        assert!(expected.is_on(&mut reply) && reply.is_empty());

        let (mut elsewhere, mut promoted) = (sealed.clone(), sealed.clone());
        *elsewhere.uri_mut() = "/a?c".parse().unwrap();
        seal("guess", &node, &Hop { holder: Some(KeyHolder::Operator), ..hop }, &mut promoted);
        assert!(unseal("secret", &node, &mut elsewhere).is_none());
        assert!(unseal("secret", &node, &mut promoted).is_none());
        assert!(unseal("secret", &NodeId::random(), &mut sealed).is_none());
    }
}
