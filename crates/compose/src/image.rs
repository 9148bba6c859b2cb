//! Where a service's image comes from.

use std::collections::BTreeMap;

use crate::Result;
use crate::node::Node;
use crate::variables::Variables;

pub(crate) const PLATFORMS: &[&str] = &["linux", "linux/amd64", "linux/x86_64", "amd64"];

#[derive(Debug, Default, PartialEq)]
pub enum Pull {
    #[default]
    IfMissing,
    Always,
    Never,
}

#[derive(Debug, Default, PartialEq)]
pub struct Build {
    pub context: String,
    /// A relative path starts at the context.
    pub dockerfile: Option<String>,
    /// The Dockerfile's text, if the Compose file itself has it.
    pub inline: Option<String>,
    pub args: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub target: Option<String>,
    pub is_uncached: bool,
    pub must_pull: bool,
}

pub(crate) fn pull(policy: &Node) -> Result<Pull> {
    match &*policy.text()?.to_ascii_lowercase() {
        "missing" | "if_not_present" | "build" => Ok(Pull::IfMissing),
        "always" => Ok(Pull::Always),
        "never" => Ok(Pull::Never),
        other => Err(policy.unsupported(&format!("`pull_policy: {other}`"))),
    }
}

pub(crate) fn build(node: &Node, variables: &Variables<'_>) -> Result<Build> {
    if !node.is_map() {
        return Ok(Build { context: context(node)?, ..Build::default() });
    }
    let mut fields = node.fields()?;
    fields.ignore(&["cache_from", "cache_to"]);
    fields.only("network", &["default", "host"])?;
    let args = fields.read("args", |args| variables.fill_in(args.pairs()?, args.line))?.unwrap_or_default();
    let build = Build {
        context: fields.read("context", context)?.unwrap_or_else(|| ".".into()),
        dockerfile: fields.read("dockerfile", Node::string)?,
        inline: fields.read("dockerfile_inline", Node::string)?,
        args: args.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
        labels: fields.read("labels", Node::dictionary)?.unwrap_or_default(),
        target: fields.read("target", Node::string)?,
        is_uncached: fields.read("no_cache", Node::flag)?.unwrap_or_default(),
        must_pull: fields.read("pull", Node::flag)?.unwrap_or_default(),
    };
    fields.finish().map(|()| build)
}

fn context(node: &Node) -> Result<String> {
    match node.text()? {
        url if url.contains("://") || url.starts_with("git@") => {
            Err(node.error("aenv cannot build from a URL: check the repository out, and name its directory"))
        }
        path => Ok(path.into()),
    }
}
