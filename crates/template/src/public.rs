//! Templates that their projects have made public. Any project can use them, and only their own can change them.

use aenv_catalog::Candidate;
use aenv_types::{Egress, Project, Template};

use crate::search::Search;
use crate::{Error, ProjectTemplates, Result, family, name};

impl ProjectTemplates {
    /// Finds a template of this project's, or else a public one.
    pub async fn find_usable(&self, id_or_name: &str) -> Result<Template> {
        self.look_up_usable(id_or_name).await?.ok_or_else(|| Error::NotFound(id_or_name.into()))
    }

    /// A bare name finds only the operator's public templates, or any project could take a name that others rely on.
    /// Those of other projects are found by their ID, or as `PROJECT/NAME`.
    pub async fn look_up_usable(&self, id_or_name: &str) -> Result<Option<Template>> {
        let (own, operators) = (self.catalog.project(), Project::default());
        let tidy = name::normalize(id_or_name);
        let prefixed =
            tidy.split_once('/').and_then(|(owner, name)| Some((owner.to_owned().try_into().ok()?, name)));
        let mut searches = vec![Search::new(own, id_or_name), Search::new(&operators, id_or_name)];
        searches.extend(prefixed.as_ref().map(|(owner, name)| Search::new(owner, name)));

        let found = self.candidates(&searches).await?;
        let by_id = found.iter().find(|it| it.template.id.as_str() == tidy);
        let mut matches = searches.iter().map(|search| search.best_of(&found));
        let is_public =
            |it: &&Candidate| it.published.iter().any(|family| family == family::of(&it.template));
        Ok(match matches.next().flatten() {
            Some(own) => Some(own.template.clone()),
            None => by_id
                .into_iter()
                .chain(matches.flatten())
                .find(is_public)
                .map(|it| for_others(it.template.clone())),
        })
    }
}

/// Leaves out what only its own project may know. Its rules still guard what it holds.
fn for_others(mut template: Template) -> Template {
    if let Some(network) = &mut template.network {
        network.egress.rules.headers.clear();
        // The owner's proxy may be all that has confined the sandbox, and is not for others to use.
        if network.egress.rules.socks.is_some() {
            network.egress = Egress::offline();
        }
    }
    template.metadata.clear();
    template
}
