//! Builds that start from one image.

use aenv_api_types::{NewBuild, Resources};
use aenv_build_plan::{Base, Plan, Stage};
use aenv_dockerfile::Template;
use aenv_image::Settings;
use aenv_types::Id;
use anyhow::Result;

use super::follow;
use crate::connection::{Connection, text};
use crate::import;

/// Pulls an image and builds on it. `amend` is given a plan with one empty stage to fill in.
pub(crate) async fn on_image(
    server: &Connection,
    reference: &str,
    name: String,
    resources: Resources,
    amend: impl FnOnce(&mut Plan),
) -> Result<String> {
    // Pull under a temporary name, because `name` must not move unless the build succeeds.
    let interim =
        import::pull(server, reference, Some(format!("pulled-{}", Id::random())), resources).await?;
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

/// Resolves a name to a template's ID, because the name may move before the build uses it.
pub(super) async fn template(server: &Connection, name: &str) -> Result<Template> {
    let id = text(&server.get(&["aenv", "v1", "templates", name]).await?, "templateID")?.to_owned();
    let config = server.get(&["aenv", "v1", "templates", &id, "config"]).await?;
    Ok(Template { id, defaults: serde_json::from_value::<Settings>(config)?.defaults() })
}
