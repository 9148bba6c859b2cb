//! What a build is to make. It stays in the catalog until the build ends, so that any server can carry the build on.

use aenv_build_plan::Plan;
use aenv_types::Project;
use anyhow::{Context, Result, ensure};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Log;

const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Plan(Box<Plan>),
    /// A request that the [`Planner`] turns into a plan. It is stored as it is, so it must hold no password in the clear.
    Recipe(Value),
}

/// Turns a recipe into a plan, which may mean pulling its base image. It runs again each time a build is resumed.
pub trait Planner: Send + Sync {
    fn plan<'a>(
        &'a self,
        project: &'a Project,
        recipe: &'a Value,
        log: &'a Log,
    ) -> BoxFuture<'a, Result<Plan>>;

    /// Decrypts one of a stored plan's secrets.
    fn decrypt(&self, project: &Project, text: &str) -> Result<Vec<u8>>;
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    input: T,
}

impl Input {
    pub(crate) fn encode(&self) -> serde_json::Result<String> {
        serde_json::to_string(&Versioned { version: VERSION, input: self })
    }

    pub(crate) fn decode(text: &str) -> Result<Self> {
        const DAMAGED: &str = "the build's record is damaged: build again";
        let Versioned::<Value> { version, input } = serde_json::from_str(text).context(DAMAGED)?;
        ensure!(
            version == VERSION,
            "a newer aenv started the build, and this one cannot resume it: build again"
        );
        serde_json::from_value(input).context(DAMAGED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_a_later_one_is_refused() {
        let stored = r#"{"version":1,"input":{"plan":{"stages":[],"defaults":{"env":{}},"force":true}}}"#;
        let input = Input::Plan(Box::new(Plan { force: true, ..Plan::default() }));
        for text in [stored, &input.encode().unwrap()] {
            assert_eq!(Input::decode(text).unwrap(), input);
        }
        let refusal = Input::decode(r#"{"version":2,"input":"other"}"#).unwrap_err();
        assert!(refusal.to_string().contains("newer aenv"));
    }
}
