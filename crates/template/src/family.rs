//! The templates that share a name and differ in its tag. E2B calls the family a template, and each member a build.

use aenv_catalog::{TemplateQuery, Window};
use aenv_types::{Template, TemplateId};

use crate::{Error, ProjectTemplates, Result, name, split_name, tagged_names};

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
        self.list(TemplateQuery {
            family: Some(family.into()),
            window: Window::newest(limit),
            ..TemplateQuery::default()
        })
        .await
    }

    pub async fn count_builds(&self, family: &str) -> Result<i64> {
        Ok(self.catalog.count_templates_of(family).await?)
    }

    pub async fn tags(&self, family: &str) -> Result<Vec<(String, Template)>> {
        let mut tags = Vec::new();
        for name in self.catalog.names_in(family).await? {
            if let (own, tag) = split_name(&name)
                && own == family
            {
                tags.extend(self.catalog.template(&name).await?.map(|template| (tag.into(), template)));
            }
        }
        Ok(tags)
    }

    /// Moves `tags` to `template` from whichever members of its family have them.
    pub async fn assign_tags(&self, template: &Template, tags: &[String]) -> Result<()> {
        self.move_tags(of(template), tags, Some(template.id.clone())).await
    }

    pub async fn remove_tags(&self, family: &str, tags: &[String]) -> Result<()> {
        self.move_tags(family, tags, None).await
    }

    /// The flag is only stored: no other project sees the template either way.
    pub async fn set_published(&self, family: &str, is_published: bool) -> Result<()> {
        Ok(self.catalog.set_published(family, is_published).await?)
    }

    pub async fn is_published(&self, family: &str) -> Result<bool> {
        Ok(self.catalog.is_published(family).await?)
    }

    pub(crate) async fn delete_builds_of(&self, family: &str) -> Result<()> {
        while let Some(build) = self.latest_builds(family, 1).await?.pop() {
            self.remove(build).await?;
        }
        self.set_published(family, false).await
    }

    async fn move_tags(&self, family: &str, tags: &[String], to: Option<TemplateId>) -> Result<()> {
        let names = tagged_names(family, tags)?;
        let this = self.clone();
        self.write(async move {
            let mut changed = this.catalog.move_names(&names, to.as_ref()).await?;
            changed.extend(to.map(|id| id.to_string()));
            this.renew_roots(changed).await
        })
        .await
    }
}
