//! The templates that share a name and differ in its tag. E2B calls the family a template, and each member a build.

use aenv_catalog::{TemplateQuery, Window};
use aenv_types::Template;

use crate::{Error, ProjectTemplates, Result, name, split_name};

pub struct Family {
    pub name: String,
    /// The template that was asked for, or the latest build if the default tag was asked for and no build has it.
    pub member: Template,
}

/// A template that has no name is a family of its own.
pub(crate) fn of(template: &Template) -> &str {
    let named = || template.names.first().map(|name| split_name(name).0);
    template.family().or_else(named).unwrap_or(template.id.as_str())
}

impl From<Template> for Family {
    fn from(template: Template) -> Self {
        Self { name: of(&template).into(), member: template }
    }
}

impl ProjectTemplates {
    /// Unlike [`Self::find`], this takes a name whose builds all have other tags than the default.
    pub async fn family(&self, id_or_name: &str) -> Result<Family> {
        let template = match self.look_up(id_or_name).await? {
            Some(template) => Some(template),
            None => self.latest_builds(&name::normalize(id_or_name), 1).await?.pop(),
        };
        template.map(Family::from).ok_or_else(|| Error::NotFound(id_or_name.into()))
    }

    /// Newest first.
    pub async fn latest_builds(&self, family: &str, limit: u32) -> Result<Vec<Template>> {
        let window = Window::newest(limit);
        self.list(TemplateQuery { family: Some(family.into()), window, ..Default::default() }).await
    }

    /// Moves `tags` to `template` from whichever members of its family have them.
    pub async fn assign_tags(&self, template: &Template, tags: &[String]) -> Result<()> {
        self.move_tags(of(template), tags, Some(template.id.clone())).await
    }

    pub async fn remove_tags(&self, family: &str, tags: &[String]) -> Result<()> {
        self.move_tags(family, tags, None).await
    }

    pub(crate) async fn delete_builds_of(&self, family: &str) -> Result<()> {
        while let Some(build) = self.latest_builds(family, 1).await?.pop() {
            self.remove(build).await?;
        }
        self.set_published(family, false).await
    }
}
