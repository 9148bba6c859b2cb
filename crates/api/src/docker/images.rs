//! Images, which are the project's templates and snapshots.

use aenv_control::containers::{self, Container, Event};
use aenv_image::{Credentials, Login, Settings};
use aenv_template::split_name;
use aenv_types::{Shape, Template};
use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::config::Config;
use super::filters::Filters;
use super::image_names::{self, familiar, image_id, reference, shown_names, template_name};
use super::inspect::{Description, merge};
use super::request::{Named, Parameters, conflict, parse_object, typed};
use crate::extract::Buffered;
use crate::{Caller, Error, Result};

fn announce(caller: &Caller, action: &str, image: &Template, name: &str) {
    Event::new("image", action, &image_id(&image.id)).with("name", name).announce(caller);
}

/// An image's name may hold slashes, so the router cannot tell it from the action that follows.
fn name_before<'a>(parameters: &'a Parameters, action: &str) -> Result<&'a str> {
    let path = parameters.segment("name");
    path.strip_suffix(action).ok_or_else(|| {
        Error::new(StatusCode::NOT_IMPLEMENTED, format!("aenv does not support /images/{path}"))
    })
}

/// Returns what lists and `inspect` have in common, and the image's configuration.
async fn describe(caller: &Caller, image: &Template) -> Result<(Value, Settings)> {
    let content = caller.templates.manifest(image).await?.image;
    let (digests, tags): (Vec<_>, Vec<_>) =
        shown_names(image).into_iter().partition(|name| name.contains('@'));
    let size = content.layers.iter().map(|layer| layer.size).sum::<u64>() + image.added.disk_bytes;
    let view = json!({"Id": image_id(&image.id), "RepoTags": tags, "RepoDigests": digests, "Size": size});
    Ok((view, content.defaults.into()))
}

pub(super) async fn inspect(caller: Caller, parameters: Parameters) -> Result<Json<Value>> {
    let image = image_names::find_usable(&caller, name_before(&parameters, "/json")?).await?;
    let (view, config) = describe(&caller, &image).await?;
    let unset = json!({"User": "", "WorkingDir": "", "Cmd": null, "Entrypoint": null, "Labels": null, "Volumes": null});
    Ok(Json(merge(
        view,
        json!({
            "Created": image.created_at, "Os": "linux", "Architecture": "amd64", "Parent": "", "Author": "", "Comment": "",
            "Config": merge(unset, json!(config)), "RootFS": {"Type": "layers"}, "Metadata": {"LastTagTime": image.created_at},
        }),
    )))
}

pub(super) async fn list(caller: Caller, parameters: Parameters) -> Result<Json<Vec<Value>>> {
    let filters = Filters::parse(&parameters, &["dangling", "label", "reference", "until"])?;
    let patterns = filters.values("reference").iter().map(|pattern| glob::Pattern::new(pattern));
    let patterns: Vec<_> = patterns.collect::<std::result::Result<_, _>>().map_err(Error::invalid)?;
    let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
    let is_wanted = |name: &String| {
        patterns
            .iter()
            .any(|it| it.matches_with(name, options) || it.matches_with(split_name(name).0, options))
    };
    let mut views = Vec::new();
    for mut image in image_names::all(&caller).await? {
        image.names = shown_names(&image);
        if filters.flag("dangling").is_some_and(|wanted| wanted != image.names.is_empty())
            || !filters.allows_age(image.created_at)
        {
            continue;
        }
        image.names.retain(|name| patterns.is_empty() || is_wanted(name));
        if patterns.is_empty() || !image.names.is_empty() {
            let (view, Settings { labels, .. }) = describe(&caller, &image).await?;
            let labels = labels.unwrap_or_default();
            let rest = json!({"Created": image.created_at.as_second(), "Labels": labels, "ParentId": "", "SharedSize": -1, "Containers": -1});
            views.extend(filters.allows_labels(&labels).then(|| merge(view, rest)));
        }
    }
    Ok(Json(views))
}

/// The reply waits for the outcome, so that a failure has a status that every client notices.
pub(super) async fn pull(
    caller: Caller,
    parameters: Parameters,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    parameters.check_platform()?;
    let no_import =
        || Error::invalid("aenv cannot import a filesystem: build an image with `FROM scratch` and `ADD`");
    let reference = reference(&parameters, "fromImage")?.ok_or_else(no_import)?;
    let name = template_name(&reference)?;
    let old = image_names::look_up(&caller, &name).await?;
    let content = caller.importer.pull(reference, login(&headers).map(Login::Password)).await?;
    let image = caller
        .templates
        .add_image(name.clone(), content, old.as_ref().map_or(Shape::default(), |old| old.shape))
        .await?;
    announce(&caller, "pull", &image, &name);
    let outcome = if old.is_some_and(|old| old.id == image.id) {
        "Image is up to date"
    } else {
        "Downloaded newer image"
    };
    let line = json!({"status": format!("Status: {outcome} for {name}")});
    Ok(([(CONTENT_TYPE, "application/json")], format!("{line}\r\n")))
}

/// As under Docker, a header that cannot be read is no login.
fn login(headers: &HeaderMap) -> Option<Credentials> {
    let encoded = headers.get("x-registry-auth")?.to_str().ok()?.trim_end_matches('=');
    let fields: serde_json::Map<_, _> =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()?;
    let field = |wanted: &str| {
        let (_, value) = fields.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
        value.as_str().filter(|text| !text.is_empty()).map(String::from)
    };
    match field("identitytoken") {
        Some(token) => Some(Credentials::identity_token(token)),
        None => Some(Credentials { username: field("username")?, password: field("password")? }),
    }
}

pub(super) async fn tag(caller: Caller, parameters: Parameters) -> Result<StatusCode> {
    let image = image_names::find(&caller, name_before(&parameters, "/tag")?).await?;
    let name = template_name(
        &reference(&parameters, "repo")?
            .ok_or_else(|| Error::invalid("repo is missing: give the new name"))?,
    )?;
    caller.templates.move_names(vec![name.clone()], Some(image.id.clone())).await?;
    announce(&caller, "tag", &image, &name);
    Ok(StatusCode::CREATED)
}

pub(super) async fn remove(caller: Caller, parameters: Parameters) -> Result<Json<Vec<Value>>> {
    let given = parameters.segment("name");
    let image = image_names::find(&caller, given).await?;
    let (name, names) = (familiar(given), shown_names(&image));
    let is_by_name = names.contains(&name);
    if is_by_name && names.len() > 1 {
        let spellings = image.names.iter().filter(|spelling| familiar(spelling) == name).cloned().collect();
        caller.templates.move_names(spellings, None).await?;
        announce(&caller, "untag", &image, &name);
        return Ok(Json(vec![json!({"Untagged": name})]));
    }
    if !parameters.flag("force") {
        let refusal = |why| conflict(format!("conflict: unable to remove {given} (must be forced) - {why}"));
        if let Some(user) = containers::list(&caller).await?.iter().find(|container| uses(container, &image))
        {
            return Err(refusal(format!(
                "container {} is using its referenced image",
                &user.id().as_str()[..12]
            )));
        } else if names.len() > 1 {
            return Err(refusal("image is referenced in multiple repositories".into()));
        }
    }
    delete(&caller, image).await.map(Json)
}

fn uses(container: &Container, image: &Template) -> bool {
    container.record.template.as_ref() == Some(&image.id)
}

async fn delete(caller: &Caller, image: Template) -> Result<Vec<Value>> {
    caller.templates.remove(image.clone()).await?;
    let id = image_id(&image.id);
    announce(caller, "delete", &image, &id);
    let untagged = shown_names(&image).into_iter().map(|name| json!({"Untagged": name}));
    Ok(untagged.chain([json!({"Deleted": id})]).collect())
}

/// Snapshots are spared, because those that were taken through other APIs have no names, and are not waste.
pub(super) async fn prune(caller: Caller, parameters: Parameters) -> Result<Json<Value>> {
    let filters = Filters::parse(&parameters, &["dangling", "label", "label!", "until"])?;
    let containers = containers::list(&caller).await?;
    let mut deleted = Vec::new();
    for image in image_names::all(&caller).await? {
        if !matches!(image.source, aenv_types::Source::Sandbox(_))
            && (shown_names(&image).is_empty() || filters.flag("dangling") == Some(false))
            && filters.allows_age(image.created_at)
            && !containers.iter().any(|container| uses(container, &image))
            && filters.allows_labels(&describe(&caller, &image).await?.1.labels.unwrap_or_default())
        {
            deleted.extend(delete(&caller, image).await?);
        }
    }
    Ok(Json(json!({"ImagesDeleted": deleted, "SpaceReclaimed": 0})))
}

pub(super) async fn commit(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    Buffered(call): Buffered,
) -> Result<impl IntoResponse> {
    let name = reference(&parameters, "repo")?.as_ref().map(template_name).transpose()?;
    let own = typed::<Settings>(&Description::of(&container).config)?.defaults();
    let defaults = typed::<Config>(&parse_object(call.body())?)?.over(own)?;
    let changes = Vec::from_iter(parameters.all("changes").map(String::from));
    let defaults = aenv_dockerfile::apply_changes(defaults, &changes)
        .map_err(|error| Error::invalid(format!("{error:#}")))?;
    let image = containers::commit(&caller, &container, name, defaults).await?;
    Ok((StatusCode::CREATED, Json(json!({"Id": image_id(&image.id)}))))
}
