//! Templates under the names and IDs that Docker gives to images.

use aenv_api_types::docker::UNTAGGED_PREFIX;
use aenv_control::containers::{SNAPSHOT_PREFIX, long_id};
use aenv_control::{TemplateQuery, Window};
use aenv_image::Reference;
use aenv_template::parse_name;
use aenv_types::{Id, Template, TemplateId};

use super::request::{Parameters, not_found};
use crate::{Caller, Error, Result};

pub(super) fn image_id(id: &TemplateId) -> String {
    format!("sha256:{}", long_id(id))
}

/// A name as Docker shows it, such as `ubuntu:latest`. A template's name that no image could have stays as it is.
pub(super) fn familiar(name: &str) -> String {
    name.parse::<Reference>().map_or(name.into(), |reference| reference.familiar().to_lowercase())
}

pub(super) fn shown_names(template: &Template) -> Vec<String> {
    let names = template.names.iter().filter(|name| !name.starts_with(UNTAGGED_PREFIX));
    let mut names = Vec::from_iter(names.map(|name| familiar(name)));
    names.sort();
    names.dedup();
    names
}

/// Reads the reference that two parameters make up. `repository` names the first of them, and the second is `tag`.
pub(super) fn reference(parameters: &Parameters, repository: &str) -> Result<Option<Reference>> {
    let Some(repository) = parameters.text(repository) else { return Ok(None) };
    let whole = match parameters.text("tag") {
        Some(digest) if digest.contains(':') => format!("{repository}@{digest}"),
        Some(tag) => format!("{}:{tag}", aenv_template::split_name(repository).0),
        None => repository.into(),
    };
    whole.parse().map(Some).map_err(|error| Error::invalid(format!("invalid reference format: {error}")))
}

pub(super) fn template_name(reference: &Reference) -> Result<String> {
    Ok(parse_name(&reference.familiar())?)
}

/// Newest first.
pub(super) async fn all(caller: &Caller) -> Result<Vec<Template>> {
    let mut templates = caller
        .templates
        .list(TemplateQuery { window: Window::newest(u32::MAX), ..TemplateQuery::default() })
        .await?;
    templates.retain(|template| !template.names.iter().any(|name| name.starts_with(SNAPSHOT_PREFIX)));
    Ok(templates)
}

fn spellings(name: &str) -> Vec<String> {
    let in_full = name.parse::<Reference>().map(|reference| reference.to_string());
    [familiar(name), name.into()].into_iter().chain(in_full).collect()
}

/// Finds only the project's own images. `name` may also be an ID, or the start of one.
pub(super) async fn look_up(caller: &Caller, name: &str) -> Result<Option<Template>> {
    for spelling in spellings(name) {
        if let Some(template) = caller.templates.look_up(&spelling).await? {
            return Ok(Some(template));
        }
    }
    let digits = name.strip_prefix("sha256:").unwrap_or(name);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(None);
    }
    let prefix = Some(digits[..digits.len().min(Id::RANDOM_DIGITS)].into());
    let mut found = caller
        .templates
        .list(TemplateQuery { prefix, window: Window::newest(2), ..TemplateQuery::default() })
        .await?;
    Ok(found.pop().filter(|template| found.is_empty() && long_id(&template.id).starts_with(digits)))
}

/// Also finds a public template, which the project can run but not change, by its name or its whole ID.
pub(super) async fn look_up_usable(caller: &Caller, name: &str) -> Result<Option<Template>> {
    if let Some(own) = look_up(caller, name).await? {
        return Ok(Some(own));
    }
    let id = name.strip_prefix("sha256:").and_then(|digits| digits.get(..Id::RANDOM_DIGITS));
    for spelling in id.map_or_else(|| spellings(name), |id| vec![id.into()]) {
        if let Some(template) = caller.templates.look_up_usable(&spelling).await? {
            return Ok(Some(template));
        }
    }
    Ok(None)
}

pub(super) async fn find(caller: &Caller, name: &str) -> Result<Template> {
    look_up(caller, name).await?.ok_or_else(|| no_such_image(name))
}

pub(super) async fn find_usable(caller: &Caller, name: &str) -> Result<Template> {
    look_up_usable(caller, name).await?.ok_or_else(|| no_such_image(name))
}

fn no_such_image(name: &str) -> Error {
    let shown = if name.starts_with("sha256:") { name.into() } else { familiar(name) };
    not_found(format!("No such image: {shown}"))
}
