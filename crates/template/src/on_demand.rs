//! An image's reference in place of a template's name. The first use pulls it, and makes a template of that name.

use std::io;

use aenv_image::{Reference, has_host};
use aenv_types::{Shape, Template};

use crate::{
    DEFAULT_TAG, Error, ProjectImporter, ProjectTemplates, Result, parse_name, parse_uuid, split_name,
};

impl ProjectTemplates {
    /// Like [`Self::take_into_use`], but pulls the image `name` if no template has that name.
    pub async fn take_or_pull(&self, name: &str, importer: &ProjectImporter) -> Result<Template> {
        let missing = match self.take_into_use(name).await {
            Err(missing @ Error::NotFound(_)) => missing,
            outcome => return outcome,
        };
        let (Ok(reference), Ok(name)) = (name.parse(), parse_name(name)) else { return Err(missing) };
        // A missing tag of a built template must not pull an image of the same name.
        if !is_reference(&name) || !self.latest_builds(split_name(&name).0, 1).await?.is_empty() {
            return Err(missing);
        }
        // Anyone can publish under such a name, and E2B's own templates are named alike.
        if name.contains('/') && !has_host(&name) {
            let remedy = format!("if it is one on Docker Hub, write docker.io/{name}");
            return Err(Error::NotPulled(name, aenv_image::Error::Invalid(remedy)));
        }
        // In a task of its own, so that a client that gives up and asks again finds the work done.
        let pulling = tokio::spawn(self.clone().pull(name.clone(), reference, importer.clone()));
        match pulling.await.map_err(io::Error::other)? {
            // The name may have been meant as a template, so the error mentions both.
            Err(Error::Image(
                cause @ (aenv_image::Error::NotFound(_)
                | aenv_image::Error::Denied(_)
                | aenv_image::Error::Registry(_)),
            )) if !has_host(&name) => Err(Error::NotPulled(name, cause)),
            outcome => outcome,
        }
    }

    async fn pull(self, name: String, reference: Reference, importer: ProjectImporter) -> Result<Template> {
        let _only_one = importer.lock(format!("image {name}")).await;
        if self.look_up(&name).await?.is_some() {
            return self.take_into_use(&name).await;
        }
        self.check_quota().await?;
        self.add_image(name, importer.pull(reference, None).await?, Shape::default()).await
    }
}

/// A bare word does not count as a reference, because it is far more often a mistyped template.
fn is_reference(name: &str) -> bool {
    let (_, tag) = split_name(name);
    parse_uuid(tag).is_none() && (tag != DEFAULT_TAG || has_host(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tag_a_digest_or_a_host_makes_a_name_a_reference() {
        for name in ["python:3.12", "team/app:v1", "example.com/app", "localhost:5000/app", "app@sha256:00"] {
            assert!(is_reference(name), "{name}");
        }
        for name in
            ["bsae", "team/app", "my.app", &format!("app:{}", crate::as_uuid(&aenv_types::Id::random()))]
        {
            assert!(!is_reference(name), "{name}");
        }
    }
}
