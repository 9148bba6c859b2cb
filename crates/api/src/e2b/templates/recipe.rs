//! What E2B's clients ask to have built, as a plan.

use aenv_build::{Log, check_plan};
use aenv_build_plan::{Base, Launch, Plan, Stage, login_shell};
use aenv_guest_protocol::build::DEFAULT_USER;
use aenv_image::{Credentials, Reference};
use aenv_template::{ProjectImporter, ProjectTemplates};
use aenv_types::{Image, Source, Start};
use anyhow::Context as _;
use serde::Deserialize;
use utoipa::ToSchema;

use super::instruction::{Context, Instruction};
use super::ready;
use crate::{Error, Result};

/// What clients build on unless they are told otherwise. Our `base` stands in for it.
const USUAL_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    /// Take nothing from the cache.
    force: Option<bool>,
    steps: Option<Vec<Instruction>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Login {
    Registry {
        username: String,
        password: String,
    },
    Gcp {
        #[serde(rename = "serviceAccountJson")]
        key: String,
    },
    Aws,
}

impl Recipe {
    /// A recipe that passes makes a plan, whatever its base turns out to hold.
    pub(super) fn check(mut self) -> Result<Self> {
        for text in [&mut self.from_image, &mut self.from_template, &mut self.start_cmd, &mut self.ready_cmd]
        {
            *text = text.take().filter(|text| !text.trim().is_empty());
        }
        if self.from_image.is_some() == self.from_template.is_some() {
            return Err(Error::invalid("a build needs one base: give either fromImage or fromTemplate"));
        }
        if matches!(self.from_image_registry, Some(Login::Aws)) {
            return Err(Error::invalid(
                "aenv does not log in to ECR with AWS keys: give the user name AWS, and the password that \
                 `aws ecr get-login-password` prints",
            ));
        }
        let plan = self.lower(Base::Scratch, Image::default());
        check_plan(&plan.map_err(|error| Error::invalid(format!("{error:#}")))?)?;
        Ok(self)
    }

    fn lower(&self, base: Base, Image { defaults, start, .. }: Image) -> anyhow::Result<Plan> {
        let mut context = Context::new(defaults);
        if self.from_image.is_some() {
            context.defaults.working_dir = None;
            context.become_user(DEFAULT_USER.into(), aenv_build::BASE, "add the user `user`")?;
        }
        for (number, instruction) in (1..).zip(self.steps.iter().flatten()) {
            let place = format!("step {number}");
            context.follow(instruction, &place).context(place)?;
        }
        let Context { defaults, steps, .. } = context;
        let launch = match (&self.start_cmd, &self.ready_cmd) {
            (None, None) => Launch::Inherit,
            (command, check) => {
                let own = command.as_ref().map(|command| Start {
                    argv: login_shell(command, &defaults.env),
                    user: defaults.user.clone(),
                    working_dir: defaults.working_dir.clone(),
                    ..Start::default()
                });
                Launch::Start(Start {
                    ready: check.iter().map(|check| ready::parse(check)).collect(),
                    may_fail: check.as_deref() == Some(ready::AFTER_CMD),
                    ..own.or(start).unwrap_or_default()
                })
            }
        };
        Ok(Plan { stages: vec![Stage { base, steps }], defaults, launch, force: self.force == Some(true) })
    }
    /// The recipe must have passed [`Self::check`].
    pub(super) async fn plan(
        self,
        templates: &ProjectTemplates,
        importer: &ProjectImporter,
        log: &Log,
    ) -> anyhow::Result<Plan> {
        let name = self.from_image.as_ref().or(self.from_template.as_ref()).map_or("", |name| name.trim());
        log.say(format!("FROM {name}"));
        let local = match (&self.from_image, USUAL_IMAGES.contains(&name)) {
            (None, _) => Some(templates.find(name).await?),
            (Some(_), true) if let Some(base) = templates.look_up("base").await? => Some(base),
            // A local template of that name wins, so that an image which was imported from a file can be built on.
            (Some(_), _) => templates.look_up(name).await?.filter(|local| local.source == Source::Image),
        };
        let (base, image) = match local {
            Some(local) => (Base::Template(local.id.to_string()), templates.manifest(&local).await?.image),
            None => {
                let reference = name.parse::<Reference>().map_err(anyhow::Error::msg)?;
                let credentials = self.from_image_registry.as_ref().and_then(Login::credentials);
                let image = importer.pull(reference, credentials).await?;
                (Base::Image(Box::new(image.clone())), image)
            }
        };
        self.lower(base, image)
    }
}

impl Login {
    fn credentials(&self) -> Option<Credentials> {
        let (username, password) = match self {
            Self::Registry { username, password } => (username.as_str(), password),
            Self::Gcp { key } => ("_json_key", key),
            Self::Aws => return None,
        };
        Some(Credentials { username: username.into(), password: password.clone() })
    }
}
