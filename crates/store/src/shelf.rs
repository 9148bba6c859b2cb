//! The kinds of stored object. Each kind has a directory of its own, in staging and in the bucket.

use strum::{IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Shelf {
    Layers,
    /// VMM state files, in the VMM's own format.
    States,
    Manifests,
    Conversions,
    Roots,
    /// Which parts of each layer to prefetch.
    Traces,
    Holds,
    /// The records of unfinished multipart uploads to S3.
    Multiparts,
    RollCalls,
    Answers,
    Adoptions,
    /// The pieces of volumes' files. They are never staged.
    Chunks,
    /// The changes to the volumes of a single node, whose catalog is lost with its host.
    Journals,
}

impl Shelf {
    pub(crate) const ALL: &[Self] = Self::VARIANTS;

    pub(crate) fn name(self) -> &'static str {
        self.into()
    }

    pub(crate) fn key(self, name: impl std::fmt::Display) -> String {
        format!("{}/{name}", self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names are a stored format. A copy between stores relies on their order.
    #[test]
    fn shelves_keep_their_stored_names() {
        let names: Vec<_> = Shelf::ALL.iter().map(|shelf| shelf.name()).collect();
        assert_eq!(
            names.join(" "),
            "layers states manifests conversions roots traces holds multiparts rollcalls answers adoptions chunks journals"
        );
    }
}
