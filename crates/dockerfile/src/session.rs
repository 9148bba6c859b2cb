//! What all the stages of one Dockerfile share while they are planned.

use std::collections::{BTreeSet, HashSet};

use aenv_build_plan::{Budget, Source, platform_args};
use aenv_guest_protocol::environment;
use aenv_types::Id;
use anyhow::{Result, ensure};

use crate::context::{Context, Upload};
use crate::planner::Options;
use crate::remote::Remote;
use crate::syntax::{Dockerfile, Instruction};
use crate::words::{self, Scope, Variables};

/// `RUN` gets these, in either case, with no `ARG`.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub(crate) struct Session<'a> {
    pub(crate) context: &'a Context,
    pub(crate) remote: &'a dyn Remote,
    pub(crate) escape: char,
    budget: &'a Budget,
    pub(crate) warnings: Vec<String>,
    pub(crate) uploads: Vec<Upload>,
    upload_keys: HashSet<Id>,
    given_secrets: &'a BTreeSet<String>,
    pub(crate) used_secrets: BTreeSet<String>,
    /// The values of `--build-arg`.
    given: &'a Variables,
    /// The arguments declared before the first `FROM`, which are the only ones that a `FROM` sees.
    globals: Variables,
}

impl<'a> Session<'a> {
    pub(crate) fn new(
        file: &Dockerfile,
        context: &'a Context,
        remote: &'a dyn Remote,
        Options { args: given, secrets, .. }: &'a Options,
        budget: &'a Budget,
    ) -> Self {
        Self {
            context,
            remote,
            given_secrets: secrets,
            used_secrets: BTreeSet::new(),
            escape: file.escape,
            budget,
            warnings: unused_args(file, given),
            uploads: Vec::new(),
            upload_keys: HashSet::new(),
            given,
            globals: platform_args(),
        }
    }

    pub(crate) fn declare_globals(&mut self, instruction: &Instruction) -> Result<()> {
        ensure!(instruction.keyword == "ARG", "only ARG may come before the first FROM: move this below it");
        for word in words::split(&instruction.arguments, self.escape) {
            let argument = self.argument(word, &self.global_scope())?;
            self.globals.extend(argument);
        }
        Ok(())
    }

    pub(crate) fn global_scope(&self) -> Scope<'_> {
        const NONE: &Variables = &Variables::new();
        Scope { args: &self.globals, env: NONE, escape: self.escape, budget: self.budget }
    }

    /// The name and the value, if it has one, that `ARG NAME[=DEFAULT]` declares.
    pub(crate) fn argument(&self, word: &str, scope: &Scope) -> Result<Option<(String, String)>> {
        let (name, default) =
            word.split_once('=').map_or((word, None), |(name, default)| (name, Some(default)));
        ensure!(!name.is_empty(), "{word} has no name: write ARG NAME or ARG NAME=VALUE, with no spaces");
        let value = match (self.given.get(name), default) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(default)) => Some(scope.expand(default)?),
            (None, None) => self.globals.get(name).cloned(),
        };
        let Some(value) = value else { return Ok(None) };
        environment::check_variable(name, &value)?;
        self.budget.charge(value.len())?;
        Ok(Some((name.into(), value)))
    }

    pub(crate) fn add_upload(&mut self, upload: Upload) -> Source {
        let key = upload.key().clone();
        if self.upload_keys.insert(key.clone()) {
            self.uploads.push(upload);
        }
        Source::Upload { key, select: None }
    }

    /// Says whether the build has this secret.
    pub(crate) fn use_secret(&mut self, id: &str) -> bool {
        self.used_secrets.extend(self.given_secrets.get(id).cloned());
        self.given_secrets.contains(id)
    }

    pub(crate) fn proxy_args(&self) -> Variables {
        self.given.clone().into_iter().filter(|(name, _)| is_proxy_arg(name)).collect()
    }
}

fn is_proxy_arg(name: &str) -> bool {
    PROXY_ARGS.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}

fn unused_args(file: &Dockerfile, given: &Variables) -> Vec<String> {
    let declarations = file.instructions.iter().filter(|instruction| instruction.keyword == "ARG");
    let words = declarations.flat_map(|instruction| words::split(&instruction.arguments, file.escape));
    let declared: BTreeSet<_> = words.filter_map(|word| word.split('=').next()).collect();
    let unused = given.keys().filter(|name| !declared.contains(name.as_str()) && !is_proxy_arg(name));
    unused.map(|name| format!("--build-arg {name} has no effect, because no ARG declares it")).collect()
}
