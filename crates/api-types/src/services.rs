//! Starting several services in one sandbox, and adding an image to a sandbox that exists.

use std::collections::{BTreeMap, BTreeSet};

use aenv_guest_protocol::service::Dependency;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stack {
    /// By name.
    pub services: BTreeMap<String, NewService>,
    /// The service that E2B's commands and files go to.
    pub main: String,
    /// The networks that have no way out of the sandbox.
    #[serde(default)]
    pub internal_networks: BTreeSet<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewService {
    /// The body of Docker's `POST /containers/create`. Its `Image` is a template, and `container:NAME` names a service.
    #[schema(value_type = Object)]
    pub container: Value,
    /// Each has a `service` and one of Compose's `condition`s.
    #[serde(default)]
    #[schema(value_type = Vec<BTreeMap<String, String>>)]
    pub depends_on: Vec<Dependency>,
}

impl Stack {
    /// Checks that the services that are named exist, and that none waits for itself.
    pub fn check(&self) -> Result<(), String> {
        let missing = |name| format!("there is no service {name:?}: choose among {:?}", self.services.keys());
        let dependencies =
            self.services.values().flat_map(|service| &service.depends_on).map(|it| &it.service);
        if let Some(name) = dependencies.chain([&self.main]).find(|name| !self.services.contains_key(*name)) {
            return Err(missing(name));
        }
        let mut waiting = BTreeSet::from_iter(self.services.keys());
        let is_free = |name: &String, waiting: &BTreeSet<&String>| {
            self.services[name].depends_on.iter().all(|dependency| !waiting.contains(&dependency.service))
        };
        while let Some(free) = waiting.iter().copied().find(|name| is_free(name, &waiting)) {
            waiting.remove(free);
        }
        match waiting.is_empty() {
            true => Ok(()),
            false => Err(format!("the services {waiting:?} wait for each other: take one out of depends_on")),
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewMount {
    /// A template that was pulled, or the reference of an image with its tag.
    pub image: String,
    /// Where its files show. They hide what the sandbox has there.
    pub path: String,
}
