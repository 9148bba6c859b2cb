//! `COPY` and `ADD`.

use aenv_build_plan::{Action, Base, Source, Target};
use anyhow::{Context, Result, bail, ensure};

use crate::context::{Item, Upload, is_archive};
use crate::session::Session;
use crate::stage::Stage;
use crate::syntax::Instruction;
use crate::words::{self, Scope};

#[derive(Default)]
struct Flags {
    from: Option<String>,
    owner: Option<String>,
    mode: Option<u32>,
    unpacks: bool,
}

impl Flags {
    fn of(Instruction { keyword, flags, .. }: &Instruction, scope: &Scope) -> Result<Self> {
        let mut all = Self { unpacks: *keyword == "ADD", ..Self::default() };
        for (flag, written) in flags {
            let value = Some(scope.expand(written)?).filter(|value| !value.is_empty());
            let takes_value = ["from", "chown", "chmod"].contains(&flag.as_str());
            ensure!(!takes_value || !written.is_empty(), "--{flag} has no value: write --{flag}=VALUE");
            match (*keyword, flag.as_str()) {
                ("COPY", "from") => {
                    all.from = Some(value.context("--from is empty: name a stage or an image")?)
                }
                ("ADD", "unpack") => all.unpacks = value.as_deref() != Some("false"),
                (_, "chown") => all.owner = value,
                (_, "chmod") => all.mode = value.as_deref().map(mode).transpose()?,
                // `--link` only affects how Docker caches.
                (_, "link") => {}
                (_, "exclude") => bail!("{keyword} --exclude is not supported: use .dockerignore"),
                (_, "parents") => {
                    bail!("{keyword} --parents is not supported: copy each directory by itself")
                }
                _ => bail!("{keyword} --{flag} is not supported: remove the flag"),
            }
        }
        Ok(all)
    }
}

fn mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.with_context(|| format!("--chmod={text} is not an octal mode: write one such as 755"))
}

/// The stage or the image that an instruction copies from, if it does.
pub(crate) fn source_name(stage: &Stage, instruction: &Instruction) -> Result<Option<String>> {
    if instruction.keyword != "COPY" {
        return Ok(None);
    }
    Ok(Flags::of(instruction, &stage.scope())?.from)
}

/// `find_base` finds the stage or the image that `--from` names.
pub(crate) fn apply(
    stage: &mut Stage,
    session: &mut Session,
    instruction: &Instruction,
    find_base: impl FnOnce(&str) -> Result<Base>,
) -> Result<()> {
    let scope = stage.scope();
    let keyword = instruction.keyword;
    let Flags { from, owner, mode, unpacks } = Flags::of(instruction, &scope)?;
    let split = || words::split(&instruction.arguments, scope.escape).into_iter().map(Into::into).collect();
    let words = instruction.exec_form().unwrap_or_else(split);
    let Some((destination, sources @ [_, ..])) = words.split_last() else {
        bail!("{keyword} lacks a source or a destination: write {keyword} SOURCE DESTINATION");
    };
    let destination = scope.expand(destination)?;
    let target = Target { path: stage.state.absolute(&destination), owner, mode };
    let names_directory = matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
    let target = if names_directory || sources.len() > 1 { into_directory(target) } else { target };

    if let Some(from) = from {
        ensure!(instruction.heredocs.is_empty(), "a here-document is in no stage: remove --from");
        let patterns = sources.iter().map(|source| scope.expand(source)).collect::<Result<_>>()?;
        let source = Source::Files { base: find_base(&from)?, patterns };
        return stage.add_step(instruction, Action::Copy { source, target });
    }
    let mut items = Vec::new();
    for source in sources {
        items.extend(select(session, instruction, source, &scope)?);
    }
    let target = if items.len() > 1 { into_directory(target) } else { target };
    let mut send = |upload: Option<Upload>, target| {
        let Some(upload) = upload else { return Ok(()) };
        let source = Source::Upload { key: upload.key().clone(), select: None };
        session.add_upload(upload);
        stage.add_step(instruction, Action::Copy { source, target })
    };
    // Later sources overwrite earlier ones, so an archive's step goes between those of its neighbours.
    let mut plain = Vec::new();
    for item in items {
        match item {
            Item::File { path, .. } if unpacks && is_archive(&path) => {
                send(Upload::of_items(std::mem::take(&mut plain))?, target.clone())?;
                let target = into_directory(Target { mode: None, ..target.clone() });
                send(Some(Upload::of_archive(path)?), target)?;
            }
            _ => plain.push(item),
        }
    }
    send(Upload::of_items(plain)?, target)
}

fn select(session: &Session, instruction: &Instruction, source: &str, scope: &Scope) -> Result<Vec<Item>> {
    if let Some(heredoc) = instruction.heredocs.iter().find(|heredoc| heredoc.opener == source) {
        let text =
            if heredoc.is_quoted() { heredoc.body.clone() } else { scope.expand_document(&heredoc.body)? };
        return Ok(vec![Item::Text { name: heredoc.name.clone().into(), text }]);
    }
    let source = scope.expand(source)?;
    ensure!(
        !source.contains("://") && !source.starts_with("git@"),
        "{} of a URL is not supported: fetch it with RUN, or put it in the context",
        instruction.keyword
    );
    session.context.select(&source)
}

fn into_directory(target: Target) -> Target {
    Target { path: format!("{}/", target.path.trim_end_matches('/')), ..target }
}
