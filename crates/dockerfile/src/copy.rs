//! `COPY` and `ADD`.

use aenv_build_plan::{Action, Base, Filter, Mode, Source, Target};
use anyhow::{Context, Result, bail, ensure};

use crate::context::{Item, Upload, exclude, is_archive};
use crate::remote::{Fetch, is_url};
use crate::session::Session;
use crate::stage::Stage;
use crate::syntax::Instruction;
use crate::words::{self, Scope};

#[derive(Default)]
struct Flags {
    from: Option<String>,
    owner: Option<String>,
    mode: Option<Mode>,
    filter: Filter,
    /// By default `ADD` unpacks the context's archives, and not those that it downloads.
    unpacks: Option<bool>,
    fetch: Fetch,
}

impl Flags {
    fn of(Instruction { keyword, flags, .. }: &Instruction, scope: &Scope) -> Result<Self> {
        let mut all = Self::default();
        for (flag, written) in flags {
            let value = Some(scope.expand(written)?).filter(|value| !value.is_empty());
            let takes_value = ["from", "chown", "chmod", "checksum", "exclude"].contains(&flag.as_str());
            ensure!(!takes_value || !written.is_empty(), "--{flag} has no value: write --{flag}=VALUE");
            let is_on = !value.as_ref().is_some_and(|value| value.eq_ignore_ascii_case("false"));
            match (*keyword, flag.as_str()) {
                ("COPY", "from") => {
                    all.from = Some(value.context("--from is empty: name a stage or an image")?)
                }
                ("COPY", "parents") => all.filter.parents = is_on,
                ("ADD", "unpack") => all.unpacks = Some(is_on),
                ("ADD", "checksum") => all.fetch.checksum = value,
                ("ADD", "keep-git-dir") => all.fetch.keeps_git_directory = is_on,
                (_, "chown") => all.owner = value,
                (_, "chmod") => all.mode = value.as_deref().map(str::parse).transpose()?,
                (_, "exclude") => all.filter.exclude.extend(value),
                // `--link` only affects how Docker caches.
                (_, "link") => {}
                _ => bail!("{keyword} --{flag} is not supported: remove the flag"),
            }
        }
        Ok(all)
    }
}

/// The stage or the image that an instruction copies from, if it does.
pub(crate) fn source_name(stage: &Stage, instruction: &Instruction) -> Result<Option<String>> {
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
    let Flags { from, owner, mode, filter, unpacks, fetch } = Flags::of(instruction, &scope)?;
    let split = || words::split(&instruction.arguments, scope.escape).into_iter().map(Into::into).collect();
    let words = instruction.exec_form().unwrap_or_else(split);
    let Some((destination, sources @ [_, ..])) = words.split_last() else {
        bail!("{keyword} lacks a source or a destination: write {keyword} SOURCE DESTINATION");
    };
    let destination = scope.expand(destination)?;
    let target = Target { path: stage.state.absolute(&destination), owner, mode };
    let names_directory = matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
    let target =
        if names_directory || sources.len() > 1 || filter.parents { into_directory(target) } else { target };

    if let Some(from) = from {
        ensure!(instruction.heredocs.is_empty(), "a here-document is in no stage: remove --from");
        let patterns = sources.iter().map(|source| scope.expand(source)).collect::<Result<_>>()?;
        let source = Source::Files { base: find_base(&from)?, patterns, filter };
        return stage.add_step(instruction, Action::Copy { source, target });
    }
    // Each item comes with whether it is unpacked if it is an archive.
    let mut items = Vec::new();
    for written in sources {
        if let Some(heredoc) = instruction.heredocs.iter().find(|heredoc| heredoc.opener == *written) {
            let text = if heredoc.is_quoted() {
                heredoc.body.clone()
            } else {
                scope.expand_document(&heredoc.body)?
            };
            items.push((Item::Text { name: heredoc.name.clone().into(), text }, false));
            continue;
        }
        let source = scope.expand(written)?;
        let is_url = is_url(&source);
        ensure!(!is_url || keyword == "ADD", "COPY takes no URL: use ADD");
        ensure!(is_url || fetch.checksum.is_none(), "--checksum is only for a URL: remove it");
        let selected = match (is_url, filter.parents) {
            (true, _) => fetch.select(session.remote, &source)?,
            (false, true) => session.context.select_with_parents(&source)?,
            (false, false) => session.context.select(&source)?,
        };
        let unpacks = unpacks.unwrap_or(keyword == "ADD" && !is_url);
        items.extend(exclude(selected, &filter.exclude)?.into_iter().map(|item| (item, unpacks)));
    }
    let target = if items.len() > 1 { into_directory(target) } else { target };
    let mut send = |upload: Option<Upload>, target| {
        let Some(source) = upload.map(|upload| session.add_upload(upload)) else { return Ok(()) };
        stage.add_step(instruction, Action::Copy { source, target })
    };
    // Later sources overwrite earlier ones, so an archive's step goes between those of its neighbours.
    let mut plain = Vec::new();
    for (item, unpacks) in items {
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

fn into_directory(target: Target) -> Target {
    Target { path: format!("{}/", target.path.trim_end_matches('/')), ..target }
}
