//! The commands that build. Each makes a plan, which the server carries out, and returns the template's name.

mod code_interpreter;
mod dockerfile;
mod follow;
mod startup;
mod upload;

use aenv_api_types::{NewBuild, Resources};
use aenv_build_plan::{Base, Plan, Stage};
use aenv_dockerfile::Template;
use aenv_image::Settings;
use aenv_types::Id;
use anyhow::Result;

pub(super) use self::code_interpreter::code_interpreter;
pub(super) use self::dockerfile::dockerfile;
pub(super) use self::follow::watch;
use super::{Connection, pull, text};

/// Pulls an image, and builds what `amend` makes of a plan with one stage that leaves it as it is.
pub(super) async fn on_image(
    server: &Connection,
    reference: &str,
    name: String,
    resources: Resources,
    amend: impl FnOnce(&mut Plan),
) -> Result<String> {
    // The name must stay where it is unless the build succeeds.
    let interim = pull::pull(server, reference, Some(format!("pulled-{}", Id::random())), resources).await?;
    let built = async {
        let Template { id, defaults } = template(server, &interim).await?;
        let stages = vec![Stage { base: Base::Template(id), steps: Vec::new() }];
        let mut plan = Plan { stages, defaults, ..Plan::default() };
        amend(&mut plan);
        follow::build(server, &NewBuild { name, plan, resources }).await
    };
    let built = built.await;
    let deleted = server.delete(&["templates", &interim]).await;
    built.and_then(|name| deleted.map(|()| name))
}

/// By its ID, because its name may move before the build gets to it.
async fn template(server: &Connection, name: &str) -> Result<Template> {
    let id = text(&server.get(&["aenv", "v1", "templates", name]).await?, "templateID")?.to_owned();
    let config = server.get(&["aenv", "v1", "templates", &id, "config"]).await?;
    Ok(Template { id, defaults: serde_json::from_value::<Settings>(config)?.defaults() })
}
