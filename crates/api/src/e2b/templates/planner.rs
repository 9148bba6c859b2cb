//! A recipe waits in the catalog as its client sent it, except that its registry login is encrypted. Whichever server
//! runs the build makes the plan.

use std::sync::Arc;

use aenv_build::{Input, Log, Planner};
use aenv_build_plan::Plan;
use aenv_control::{Cipher, ProjectControl};
use aenv_template::{Importer, Templates};
use aenv_types::Project;
use anyhow::{Context, anyhow};
use futures_util::future::BoxFuture;
use serde_json::Value;

use super::recipe::Recipe;
use crate::{Error, Result};

const LOGIN: &str = "fromImageRegistry";

pub struct RecipePlanner {
    templates: Templates,
    importer: Arc<Importer>,
    cipher: Cipher,
}

/// Refuses a recipe that cannot make a plan.
pub(super) fn input_for(mut recipe: Value, project: &ProjectControl) -> Result<Input> {
    check(&recipe)?;
    // Serde would also take the fields as an array, in which the login could not be found.
    let fields = recipe
        .as_object_mut()
        .ok_or_else(|| Error::invalid("the request's JSON is wrong: send an object"))?;
    if let Some(login) = fields.get_mut(LOGIN).filter(|login| !login.is_null()) {
        *login = project.encrypt(login.to_string()).0.into();
    }
    Ok(Input::Recipe(recipe))
}

fn check(recipe: &Value) -> Result<Recipe> {
    let wrong = |error| Error::invalid(format!("the request's JSON is wrong: {error}"));
    serde_path_to_error::deserialize::<_, Recipe>(recipe).map_err(wrong)?.check()
}

impl RecipePlanner {
    pub fn new(templates: Templates, importer: Arc<Importer>, cipher: Cipher) -> Self {
        Self { templates, importer, cipher }
    }
}

impl Planner for RecipePlanner {
    fn plan<'a>(
        &'a self,
        project: &'a Project,
        recipe: &'a Value,
        log: &'a Log,
    ) -> BoxFuture<'a, anyhow::Result<Plan>> {
        Box::pin(async move {
            let mut recipe = recipe.clone();
            if let Some(text) = recipe[LOGIN].as_str() {
                recipe[LOGIN] = serde_json::from_slice(&self.decrypt(project, text)?)?;
            }
            let recipe = check(&recipe).map_err(|error| anyhow!(error.into_message()))?;
            recipe.plan(&self.templates.of(project), &self.importer.of(project), log).await
        })
    }

    fn decrypt(&self, project: &Project, text: &str) -> anyhow::Result<Vec<u8>> {
        let cause =
            "the server's API key has changed, so the build's registry login or secrets cannot be read";
        self.cipher
            .decrypt(project, &aenv_types::Encrypted(text.into()))
            .with_context(|| format!("{cause}: build again"))
    }
}
