//! What each sandbox and snapshot comes from.

use serde::{Deserialize, Serialize};

use crate::{Id, Sandbox, SandboxId, Source, Template};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Descent {
    /// The first sandbox of the lineage, which was created from an image or a build.
    pub founder: SandboxId,
    /// A template, a snapshot or a sandbox.
    pub parent: Id,
}

impl Sandbox {
    pub fn descent(&self) -> Descent {
        let own = || Descent { founder: self.id.clone(), parent: self.settings.template.clone().into() };
        self.settings.descent.clone().unwrap_or_else(own)
    }

    /// The descent of whatever is made from it.
    pub fn as_parent(&self) -> Descent {
        Descent { parent: self.id.clone().into(), ..self.descent() }
    }
}

impl Template {
    /// Only a snapshot has one.
    pub fn descent(&self) -> Option<Descent> {
        let Source::Sandbox(sandbox) = &self.source else { return None };
        let own = || Descent { founder: sandbox.clone(), parent: sandbox.clone().into() };
        Some(self.descent.clone().unwrap_or_else(own))
    }

    /// The descent of whatever is made from it.
    pub fn as_parent(&self) -> Option<Descent> {
        Some(Descent { parent: self.id.clone().into(), ..self.descent()? })
    }
}
