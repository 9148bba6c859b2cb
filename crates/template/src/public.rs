//! Templates that their projects have made public. Any project can use them, and only their own can change them.

use aenv_types::{Project, Template};

use crate::{Error, ProjectTemplates, Result, family, name};

impl ProjectTemplates {
    /// Finds a template of this project's, or else a public one.
    pub async fn find_usable(&self, id_or_name: &str) -> Result<Template> {
        self.look_up_usable(id_or_name).await?.ok_or_else(|| Error::NotFound(id_or_name.into()))
    }

    /// A bare name finds only the operator's public templates, or any project could take a name that others rely on.
    /// Those of other projects are found by their ID, or as `PROJECT/NAME`.
    pub async fn look_up_usable(&self, id_or_name: &str) -> Result<Option<Template>> {
        if let Some(own) = self.look_up(id_or_name).await? {
            return Ok(Some(own));
        }
        let tidy = name::normalize(id_or_name);
        let by_id = self.catalog.owner_of_template(&tidy).await?.map(|owner| (owner, &tidy[..]));
        let by_prefix =
            tidy.split_once('/').and_then(|(owner, name)| Some((owner.to_owned().try_into().ok()?, name)));
        for (owner, name) in [by_id, Some((Project::default(), id_or_name)), by_prefix].into_iter().flatten()
        {
            let theirs = self.all.of(&owner);
            if owner != *self.catalog.project()
                && let Some(template) = theirs.look_up(name).await?
                && theirs.is_published(family::of(&template)).await?
            {
                return Ok(Some(for_others(template)));
            }
        }
        Ok(None)
    }
}

/// Leaves out what only its own project may know. Its rules still guard what it holds.
fn for_others(mut template: Template) -> Template {
    if let Some(network) = &mut template.network {
        network.egress.rules.headers.clear();
    }
    template.metadata.clear();
    template
}
