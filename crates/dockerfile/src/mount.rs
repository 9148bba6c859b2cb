//! `RUN --mount`.

use std::collections::HashMap;

use aenv_build_plan::{Base, Filter, Mount, MountKind, Run, Source};
use anyhow::{Context, Result, bail, ensure};

use crate::context::Upload;
use crate::session::Session;
use crate::stage::State;
use crate::words::Scope;

/// Each option's other spellings, and the one that is used here.
const SYNONYMS: [(&str, &str); 5] = [
    ("dst", "target"),
    ("destination", "target"),
    ("src", "source"),
    ("readonly", "ro"),
    ("readwrite", "rw"),
];
const OPTIONS: [&str; 14] = [
    "env", "from", "gid", "id", "mode", "required", "ro", "rw", "sharing", "size", "source", "target",
    "type", "uid",
];

/// The options of one `--mount`.
pub(crate) struct Options(HashMap<String, String>);

impl Options {
    pub(crate) fn parse(written: &str, scope: &Scope) -> Result<Self> {
        let option = |option: &str| {
            let (name, value) = option.split_once('=').unwrap_or((option, "true"));
            let name = name.to_ascii_lowercase();
            let name =
                SYNONYMS.iter().find(|(other, _)| *other == name).map_or(name, |(_, usual)| (*usual).into());
            ensure!(OPTIONS.contains(&name.as_str()), "a mount has no option {name:?}: check its spelling");
            Ok((name, value.to_owned()))
        };
        scope.expand(written)?.split(',').map(option).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Adds the mount to `run`. `base` is what its `from` names.
    pub(crate) fn add_to(
        &self,
        run: &mut Run,
        base: Option<Base>,
        state: &State,
        session: &mut Session,
    ) -> Result<()> {
        let target = || self.get("target").context("the mount has no target: add target=PATH");
        let kind = match self.get("type").unwrap_or("bind").to_ascii_lowercase().as_str() {
            "bind" => MountKind::Bind(self.source(base, session)?),
            "cache" => MountKind::Cache {
                id: self
                    .get("id")
                    .map_or_else(|| target().map(|path| state.absolute(path)), |id| Ok(id.into()))?,
                seed: base.map(|base| self.source(Some(base), session)).transpose()?,
                owner: self.owner()?,
                mode: self.number("mode", 8)?.unwrap_or(0o755),
            },
            "tmpfs" => MountKind::Tmpfs { bytes: self.get("size").map(size).transpose()? },
            "secret" => return self.add_secret(run, state, session),
            // Docker, too, leaves it out if the build was given no agent.
            "ssh" if self.flag("required") != Some(true) => return Ok(()),
            "ssh" => bail!("a build has no SSH agent: pass a key with --secret, and mount that"),
            other => bail!("there is no mount of type {other}: use bind, cache, tmpfs or secret"),
        };
        let asked = self.flag("ro").or(self.flag("rw").map(|is_writable| !is_writable));
        let is_read_only = asked.unwrap_or(matches!(kind, MountKind::Bind(_)));
        run.mounts.push(Mount { path: state.absolute(target()?), kind, is_read_only });
        Ok(())
    }

    fn add_secret(&self, run: &mut Run, state: &State, session: &mut Session) -> Result<()> {
        let (target, variable) = (self.get("target"), self.get("env"));
        let id = self.get("id").or(self.get("source")).or(target.and_then(|path| path.rsplit('/').next()));
        let id = id.context("the secret has no ID: add id=NAME")?;
        if !session.use_secret(id) {
            let remedy = format!("pass --secret id={id},src=FILE");
            ensure!(self.flag("required") != Some(true), "the secret {id} is required: {remedy}");
            return Ok(());
        }
        run.secret_env.extend(variable.map(|name| (name.into(), id.into())));
        if target.is_some() || variable.is_none() {
            let path = target.map_or(format!("/run/secrets/{id}"), |path| state.absolute(path));
            let mode = self.number("mode", 8)?.unwrap_or(0o400);
            let kind = MountKind::Secret { id: id.into(), owner: self.owner()?, mode };
            run.mounts.push(Mount { path, kind, is_read_only: true });
        }
        Ok(())
    }

    fn source(&self, base: Option<Base>, session: &mut Session) -> Result<Source> {
        let path = self.get("source").unwrap_or("/");
        if let Some(base) = base {
            return Ok(Source::Files { base, patterns: vec![path.into()], filter: Filter::default() });
        }
        let items = session.context.select(path)?;
        let upload =
            Some(items).filter(|items| items.len() == 1).map(Upload::of_items).transpose()?.flatten();
        Ok(session
            .add_upload(upload.with_context(|| format!("{path} is not one file or directory: name one"))?))
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.get(name).map(|value| !["false", "f", "0"].contains(&value.to_ascii_lowercase().as_str()))
    }

    fn owner(&self) -> Result<(u32, u32)> {
        Ok((self.number("uid", 10)?.unwrap_or(0), self.number("gid", 10)?.unwrap_or(0)))
    }

    fn number(&self, name: &str, radix: u32) -> Result<Option<u32>> {
        let parse =
            |text| u32::from_str_radix(text, radix).with_context(|| format!("{name}={text} is not a number"));
        self.get(name).map(parse).transpose()
    }
}

/// Docker's units are powers of 1024, however they are spelt.
fn size(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let number = lower.trim_end_matches(char::is_alphabetic);
    let power = match lower[number.len()..].chars().next() {
        None => Some(0),
        Some(unit) => "bkmgt".find(unit),
    };
    let bytes = power.and_then(|power| number.trim().parse::<u64>().ok()?.checked_mul(1 << (10 * power)));
    bytes.with_context(|| format!("size={text} is not a size: write one such as 64m"))
}
