//! Volumes, bind mounts, secrets and configs.

use std::collections::BTreeMap;

use aenv_api_types::docker::clean_target;
use serde_json::{Value, json};

use crate::node::{Fields, Node};
use crate::{Result, Scope, Service};

/// A file or a directory of the user's.
#[derive(Debug, PartialEq)]
pub struct Bind {
    pub source: String,
    pub target: String,
    pub is_read_only: bool,
    /// A missing source stands for an empty directory.
    pub may_be_missing: bool,
}

/// Returns the volume's name.
pub(crate) fn volume_declaration(key: &Node, fields: &mut Fields<'_>) -> Result<String> {
    fields.ignore(&["labels"]);
    fields.only("driver", &["local"])?;
    fields.only("external", &["false"])?;
    fields.take("name").unwrap_or(key).string()
}

/// Returns the path of a secret's or a config's file.
pub(crate) fn file_declaration(key: &Node, fields: &mut Fields<'_>) -> Result<String> {
    fields.ignore(&["name", "labels"]);
    fields.take("file").ok_or_else(|| key.error("aenv reads this only from a file: give it `file`"))?.string()
}

pub(crate) fn read(fields: &mut Fields<'_>, scope: &Scope<'_>, service: &mut Service) -> Result<()> {
    let mut mounts = Vec::new();
    for item in fields.read("volumes", Node::items)?.unwrap_or_default() {
        let mount = if item.is_map() { Mount::long(item) } else { Mount::short(item) }?;
        mounts.extend(mount.resolve(item, scope, &mut service.binds)?);
    }
    service.container["HostConfig"]["Mounts"] = mounts.into();
    for item in fields.read("tmpfs", Node::items)?.unwrap_or_default() {
        let (target, options) = item.text()?.split_once(':').unwrap_or((item.text()?, ""));
        service.container["HostConfig"]["Tmpfs"][target] = options.into();
    }
    for (section, declared, directory) in
        [("secrets", &scope.secrets, "/run/secrets"), ("configs", &scope.configs, "")]
    {
        for item in fields.read(section, Node::items)?.unwrap_or_default() {
            service.binds.push(file(item, section, declared, directory)?);
        }
    }
    Ok(())
}

fn file(item: &Node, section: &str, declared: &BTreeMap<&str, String>, directory: &str) -> Result<Bind> {
    let (name, target) = if item.is_map() {
        let mut fields = item.fields()?;
        // Compose mounts the file as it is too.
        fields.ignore(&["uid", "gid", "mode"]);
        let both = (
            fields.take("source").ok_or_else(|| item.error("it has no `source`: add one"))?,
            fields.take("target"),
        );
        fields.finish().map(|()| both)?
    } else {
        (item, None)
    };
    let (target, name) = (target.unwrap_or(name).text()?, name.text()?);
    let source = declared
        .get(name)
        .ok_or_else(|| item.error(format!("{name} is not declared: add it under `{section}`")))?;
    let target = if target.starts_with('/') { target.into() } else { format!("{directory}/{target}") };
    Ok(Bind { source: source.clone(), target, is_read_only: true, may_be_missing: false })
}

struct Mount<'a> {
    kind: Kind,
    source: Option<&'a str>,
    target: &'a str,
    is_read_only: bool,
}

enum Kind {
    Bind { may_be_missing: bool },
    Volume { is_unseeded: bool },
    Tmpfs { size: Option<u64>, mode: Option<u32> },
}

impl<'a> Mount<'a> {
    fn short(item: &'a Node) -> Result<Self> {
        let (source, target, modes) = match item.text()?.split(':').collect::<Vec<_>>()[..] {
            [target] => (None, target, ""),
            [source, target] => (Some(source), target, ""),
            [source, target, modes] => (Some(source), target, modes),
            _ => return Err(item.error("this is no mount: write SOURCE:TARGET[:ro]")),
        };
        let modes = Vec::from_iter(modes.split(','));
        let known =
            ["", "ro", "rw", "nocopy", "z", "Z", "private", "rprivate", "cached", "delegated", "consistent"];
        if let Some(mode) = modes.iter().find(|mode| !known.contains(mode)) {
            return Err(item.unsupported(&format!("the mode {mode}")));
        }
        let kind = match source.is_some_and(|source| source.starts_with(['.', '/', '~'])) {
            true => Kind::Bind { may_be_missing: true },
            false => Kind::Volume { is_unseeded: modes.contains(&"nocopy") },
        };
        Ok(Self { kind, source, target, is_read_only: modes.contains(&"ro") })
    }

    fn long(item: &'a Node) -> Result<Self> {
        let mut fields = item.fields()?;
        fields.ignore(&["consistency"]);
        let mut required =
            |key| fields.take(key).ok_or_else(|| item.error(format!("the mount has no `{key}`: add one")));
        let (kind, target) = (required("type")?, required("target")?.text()?);
        let mut options = fields.read(kind.text()?, Node::fields)?.unwrap_or_default();
        let kind = match kind.text()? {
            "bind" => {
                options.ignore(&["selinux"]);
                options.only("propagation", &["private", "rprivate"])?;
                Kind::Bind {
                    may_be_missing: options.read("create_host_path", Node::flag)?.unwrap_or_default(),
                }
            }
            "volume" => Kind::Volume { is_unseeded: options.read("nocopy", Node::flag)?.unwrap_or_default() },
            "tmpfs" => {
                Kind::Tmpfs { size: options.read("size", Node::bytes)?, mode: options.read("mode", mode)? }
            }
            other => return Err(kind.unsupported(&format!("a mount of the type {other}"))),
        };
        let (source, is_read_only) =
            (fields.read("source", Node::text)?, fields.read("read_only", Node::flag)?);
        options.finish().and(fields.finish())?;
        Ok(Self { kind, source, target, is_read_only: is_read_only.unwrap_or_default() })
    }

    /// Returns the mount as Docker's API has it, or adds it to `binds`.
    fn resolve(self, item: &Node, scope: &Scope<'_>, binds: &mut Vec<Bind>) -> Result<Option<Value>> {
        let Self { kind, source, target, is_read_only } = self;
        let target = clean_target(target).map_err(|why| item.error(why))?;
        let mut mount = match kind {
            Kind::Bind { may_be_missing } => {
                let source = source.ok_or_else(|| item.error("the mount has no `source`: add one"))?.into();
                binds.push(Bind { source, target, is_read_only, may_be_missing });
                return Ok(None);
            }
            Kind::Volume { is_unseeded } => {
                let undeclared = |key| {
                    item.error(format!("the volume {key} is not declared: add it under `volumes`, or write ./{key} for a directory"))
                };
                let name =
                    source.map(|key| scope.volumes.get(key).ok_or_else(|| undeclared(key))).transpose()?;
                json!({"Type": "volume", "Source": name, "VolumeOptions": {"NoCopy": is_unseeded}})
            }
            Kind::Tmpfs { size, mode } => {
                json!({"Type": "tmpfs", "TmpfsOptions": {"SizeBytes": size, "Mode": mode}})
            }
        };
        mount["Target"] = target.into();
        mount["ReadOnly"] = is_read_only.into();
        Ok(Some(mount))
    }
}

/// As in YAML, only a number that starts with a zero is octal.
fn mode(node: &Node) -> Result<u32> {
    let Some(octal) = node.text()?.strip_prefix('0').filter(|rest| !rest.is_empty()) else {
        return node.number();
    };
    u32::from_str_radix(octal.trim_start_matches('o'), 8)
        .map_err(|_| node.error("this is no mode: write one like 01777"))
}
