//! Finding a template by any of the ways to write it, in one statement.

use aenv_catalog::Candidate;
use aenv_types::{Id, Project};

use crate::{ProjectTemplates, Result, family, name, parse_uuid, split_name};

/// An ID or a name within one project.
pub(crate) struct Search<'a> {
    project: &'a Project,
    spellings: [String; 2],
    /// In place of its tag, a name may have the UUID of any build of its family.
    build: Option<Id>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(project: &'a Project, id_or_name: &str) -> Self {
        let spellings = name::spellings(id_or_name);
        Self { project, build: parse_uuid(split_name(&spellings[0]).1), spellings }
    }

    pub(crate) fn best_of<'b>(&self, found: &'b [Candidate]) -> Option<&'b Candidate> {
        let own = || found.iter().filter(|it| it.template.project == *self.project);
        let with_id = |id: &str| own().find(|it| it.template.id.as_str() == id);
        let spelled =
            |text: &String| with_id(text).or_else(|| own().find(|it| it.template.names.contains(text)));
        let is_of_family = |it: &&Candidate| family::of(&it.template) == split_name(&self.spellings[0]).0;
        self.spellings
            .iter()
            .find_map(spelled)
            .or_else(|| with_id(self.build.as_ref()?.as_str()).filter(is_of_family))
    }
}

impl ProjectTemplates {
    pub(crate) async fn candidates(&self, searches: &[Search<'_>]) -> Result<Vec<Candidate>> {
        let (mut ids, mut names) = (Vec::new(), Vec::new());
        for Search { project, spellings, build } in searches {
            ids.extend(spellings.iter().map(String::as_str).chain(build.as_ref().map(Id::as_str)));
            names.extend(spellings.iter().map(|name| (*project, name.as_str())));
        }
        Ok(self.catalog.candidates(&ids, &names).await?)
    }
}
