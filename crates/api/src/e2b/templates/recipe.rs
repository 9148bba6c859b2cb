//! What E2B's clients ask to have built, as a plan.

use std::ops::Range;

use aenv_build::{Log, check_plan};
use aenv_build_plan::{Base, Launch, Plan, Stage, login_shell};
use aenv_guest_protocol::build::DEFAULT_USER;
use aenv_image::{AwsKeys, Credentials, Reference};
use aenv_template::{ProjectImporter, ProjectTemplates};
use aenv_types::{Defaults, Image, Source, Start};
use anyhow::Context as _;
use serde::Deserialize;
use utoipa::ToSchema;

use super::dockerfile::{Outline, is_plain};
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

#[derive(Clone, Deserialize, ToSchema)]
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
    #[serde(rename_all = "camelCase")]
    Aws {
        aws_access_key_id: String,
        aws_secret_access_key: String,
        aws_region: String,
    },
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
        if let Some(aenv_image::Login::Aws(keys)) = self.from_image_registry.clone().map(Into::into) {
            keys.check().map_err(Error::invalid)?;
        }
        let plan = self.lower(Base::Scratch, Image::default());
        check_plan(&plan.map_err(|error| Error::invalid(format!("{error:#}")))?)?;
        Ok(self)
    }

    fn steps(&self) -> &[Instruction] {
        self.steps.as_deref().unwrap_or_default()
    }

    fn dockerfile(&self) -> Option<Outline> {
        self.from_image.as_ref().and_then(|_| Outline::of(self.steps()))
    }

    fn follow(&self, context: &mut Context, steps: Range<usize>) -> anyhow::Result<()> {
        steps
            .into_iter()
            .try_for_each(|index| context.follow(&self.steps()[index], &place(index)).context(place(index)))
    }

    fn lower(&self, base: Base, Image { defaults, start, .. }: Image) -> anyhow::Result<Plan> {
        let mut context = Context::new(Defaults { on_build: Vec::new(), ..defaults });
        // What a container of the image would run, or of the Dockerfile.
        let mut container = context.defaults.start();
        let mut is_dockerfiles_command = false;
        let mut first_own_step = 0;
        if let Some(outline) = self.dockerfile() {
            context.enter_dockerfile();
            self.follow(&mut context, outline.body.clone())?;
            container = context.defaults.start();
            if let Some(command) = self.start_cmd.as_ref().filter(|_| self.has_dockerfiles_check()) {
                container.argv = behind_entrypoint(&mut context, command);
                is_dockerfiles_command = true;
            }
            context.leave_dockerfile();
            self.add_sdks_defaults(&mut context, &outline)?;
            first_own_step = outline.end();
        } else if self.from_image.is_some() {
            context.defaults.working_dir = None;
            context.become_user(DEFAULT_USER.into(), aenv_build::BASE, "add the user `user`")?;
        }
        self.follow(&mut context, first_own_step..self.steps().len())?;

        let Context { defaults, steps, .. } = context;
        let ready = self.ready_cmd.iter().map(|check| ready::parse(check)).collect();
        let has_entrypoint = self.from_image.is_some() && !defaults.entrypoint.is_empty();
        let may_fail = self.has_dockerfiles_check();
        let launch = match (&self.start_cmd, &self.ready_cmd) {
            _ if is_dockerfiles_command => Launch::Start(Start { ready, ..container }),
            (None, None) if has_entrypoint => Launch::InheritOr(container),
            (None, None) => Launch::Inherit,
            (None, Some(_)) => {
                let inherited = start.or(has_entrypoint.then_some(container)).unwrap_or_default();
                Launch::Start(Start { ready, may_fail, ..inherited })
            }
            (Some(command), _) => {
                let Defaults { user, working_dir, .. } = defaults.clone();
                Launch::Start(Start { argv: login_shell(command), user, working_dir, ready, may_fail })
            }
        };
        let force = self.force == Some(true);
        Ok(Plan { stages: vec![Stage { base, steps }], defaults, launch, force, ..Plan::default() })
    }

    fn has_dockerfiles_check(&self) -> bool {
        self.ready_cmd.as_deref() == Some(ready::AFTER_CMD)
    }

    /// Follows the two steps that an SDK may put after a Dockerfile's, but only if the template is to run as `user`.
    fn add_sdks_defaults(&self, context: &mut Context, outline: &Outline) -> anyhow::Result<()> {
        let changes_user =
            self.steps().get(outline.end()).is_some_and(|it| it.first_argument_if("USER").is_some());
        if outline.has_default_user && !changes_user {
            context.become_default_user(&place(outline.body.end))?;
        }
        if outline.has_default_directory && context.defaults.user.as_deref() == Some(DEFAULT_USER) {
            self.follow(context, outline.end() - 1..outline.end())?;
        }
        Ok(())
    }

    /// A Dockerfile's `FROM` may use the `ARG`s before it, which arrive as its first steps.
    fn base_name(&self) -> anyhow::Result<String> {
        let name = self.from_image.as_ref().or(self.from_template.as_ref()).map_or("", |name| name.trim());
        let Some(Outline { body, .. }) = self.dockerfile() else { return Ok(name.into()) };
        let count = self.steps()[body.clone()]
            .iter()
            .take_while(|step| step.first_argument_if("ENV").is_some())
            .count();
        let mut context = Context::default();
        context.enter_dockerfile();
        self.follow(&mut context, body.start..body.start + count)?;
        context.expand(name)
    }

    /// The recipe must have passed [`Self::check`].
    pub(super) async fn plan(
        self,
        templates: &ProjectTemplates,
        importer: &ProjectImporter,
        log: &Log,
    ) -> anyhow::Result<Plan> {
        let name = &*self.base_name()?;
        log.say(format!("FROM {name}"));
        let local = match (&self.from_image, USUAL_IMAGES.contains(&name)) {
            (None, _) => Some(templates.find_usable(name).await?),
            (Some(_), true) if let Some(base) = templates.look_up_usable("base").await? => Some(base),
            // A local template of that name wins, so that an image which was imported from a file can be built on.
            (Some(_), _) => templates.look_up(name).await?.filter(|local| local.source == Source::Image),
        };
        let (base, image) = match local {
            Some(local) => (Base::Template(local.id.to_string()), templates.manifest(&local).await?.image),
            None => {
                let reference = name.parse::<Reference>().map_err(anyhow::Error::msg)?;
                let image =
                    importer.pull(reference, self.from_image_registry.clone().map(Into::into)).await?;
                (Base::Image(Box::new(image.clone())), image)
            }
        };
        if !image.defaults.on_build.is_empty() {
            log.say(
                "the base's ONBUILD instructions are left out, because they need a context: use `aenv build`",
            );
        }
        self.lower(base, image)
    }
}

fn place(index: usize) -> String {
    format!("step {}", index + 1)
}

/// An SDK joins a Dockerfile's own `ENTRYPOINT` and `CMD` into one line, and knows nothing of the image's `ENTRYPOINT`.
fn behind_entrypoint(context: &mut Context, command: &str) -> Vec<String> {
    let entrypoint = context.defaults.entrypoint.clone();
    if !is_plain(command) {
        return [entrypoint, context.in_shell(command)].concat();
    }
    // The shell only splits the line into words.
    ["/bin/sh".into(), "-c".into(), format!(r#"exec "$@" {command}"#), "sh".into()]
        .into_iter()
        .chain(entrypoint)
        .collect()
}

impl From<Login> for aenv_image::Login {
    fn from(login: Login) -> Self {
        match login {
            Login::Registry { username, password } => Self::Password(Credentials { username, password }),
            Login::Gcp { key } => Self::Password(Credentials { username: "_json_key".into(), password: key }),
            Login::Aws { aws_access_key_id, aws_secret_access_key, aws_region } => {
                Self::Aws(AwsKeys { aws_access_key_id, aws_secret_access_key, aws_region })
            }
        }
    }
}
