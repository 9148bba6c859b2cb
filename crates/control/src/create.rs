//! Creating a sandbox from a template, a snapshot or an image.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_api_types::{Changes, Resources};
use aenv_build::READY_TIMEOUT;
use aenv_cluster::{Found, Need};
use aenv_guest_protocol::container::Spec;
use aenv_machine::{Addition, LeftOut, PhaseTimer, Source};
use aenv_types::{
    Egress, Ingress, NetworkRules, OnTimeout, Policy, Retention, Sandbox, SandboxId, Settings, Snapshot,
    Start, Template,
};
use futures_util::future::try_join_all;
use jiff::Timestamp;

use crate::routing::router::need_for;
use crate::size::resized;
use crate::volumes::NewMount;
use crate::{
    Call, Error, IdempotencyKey, ProjectControl, Reply, Result, changes, detached, mount, services, volumes,
};

#[derive(Clone)]
pub struct NewSandbox {
    /// The ID or name of a template or a snapshot, or the reference of an image.
    pub template: String,
    /// Images to add, lowest first, each as `IMAGE` or `IMAGE:/path`.
    pub layers: Vec<String>,
    pub volumes: Vec<NewMount>,
    pub resources: Resources,
    pub network: NetworkRequest,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub timeout: Duration,
    pub on_timeout: OnTimeout,
    /// If set, traffic resumes the sandbox from a pause, for this long.
    pub auto_resume: Option<Duration>,
    /// How long the sandbox may stay paused before it is deleted.
    pub retention: Option<Duration>,
    /// How long the sandbox must be idle before it sleeps.
    pub idle: Option<Duration>,
    pub content: Content,
}

#[derive(Clone)]
pub enum Content {
    /// The template's files and processes.
    Template,
    /// The template's files, with some of a snapshot's changes.
    Changes(Changes),
    /// The template's files, for one container of Docker's API.
    Container,
    /// An empty root, for the containers of Docker's API that are to join it. The template is only shown.
    Containers,
    /// The same for these services, which run and are healthy when the create returns. They name images by template.
    Services(Vec<Spec>),
}

pub struct Created {
    pub sandbox: Sandbox,
    /// Set if changes were asked for.
    pub left_out: Option<LeftOut>,
    pub timer: PhaseTimer,
}

/// Creates a sandbox on the node that suits it best. For a request with a `key`, `record` gives the reply to repeat.
pub async fn create(
    project: &ProjectControl,
    new: NewSandbox,
    call: Call,
    key: Option<IdempotencyKey>,
    record: impl Fn(&Created) -> Option<String> + Clone + Send + Sync + 'static,
) -> Result<Reply<Created>> {
    let route = project.route(&call);
    let attempt = || async {
        let template = match route.take_found() {
            Some(Found::Template(template, names)) => Some(Template { names, ..*template }),
            _ => project.templates.look_up_usable(&new.template).await?,
        };
        let need = match &new.content {
            _ if !route.has_peers() => Need::default(),
            // A rollout's snapshot may still be on its node alone.
            Content::Changes(changes) => need_of(project, &changes.snapshot).await?,
            _ => need_of_found(project, &new.template, template.as_ref()).await,
        };
        if let Some(node) = route.place(need) {
            let stored = template.filter(|template| template.staged_on.is_none());
            route.pass_on(stored.map(|it| Found::Template(it.clone().into(), it.names)));
            return route.forward(&node, &call).await;
        }

        let starting = Box::pin(start_here(project.clone(), SandboxId::random(), new.clone(), template));
        // Only the node that starts the sandbox claims the key, so that the reply is recorded even if it gets lost.
        project.once(key.clone(), starting, record.clone()).await
    };
    route.retry(&call, attempt).await
}

/// `found` is the template, if the caller has found it.
pub(crate) async fn start_here(
    project: ProjectControl,
    id: SandboxId,
    new: NewSandbox,
    found: Option<Template>,
) -> Result<Created> {
    let mut timer = PhaseTimer::start();
    let template = match found {
        Some(template) => project.importer.take_for_sandbox(template).await?,
        None => project.importer.take_or_pull(&new.template).await?,
    };
    let additions = try_join_all(new.layers.iter().map(|layer| mount::addition(&project, layer))).await?;
    let volumes = volumes::mounts(&project, new.volumes).await?;
    project.check_egress(&new.network.egress.rules).await?;
    timer.end("catalog");

    let has_own_vm = matches!(new.content, Content::Template | Content::Changes(_));
    let (shape, size) = resized(new.resources, (template.shape, template.size.filter(|_| has_own_vm)))?;
    let is_build = template.family().is_some();
    let network = new.network.over(template.network.as_deref().cloned().unwrap_or_default());
    let settings = Settings {
        descent: template.as_parent().filter(|_| template.project == *project.records.project()),
        template_family: template.family().map(Into::into),
        template: template.id.clone(),
        template_name: template.names.first().cloned(),
        shape,
        size,
        volumes,
        metadata: new.metadata,
        env: new.env,
        on_timeout: new.on_timeout,
        auto_resume: new.auto_resume,
        retention: new.retention.map(|time| Retention { time, set_at: Timestamp::now() }),
        ingress: network.ingress,
        egress: network.egress,
        idle: new.idle,
        has_containers: matches!(new.content, Content::Container | Content::Containers),
        removed_services: template.removed_services.clone(),
        service_env: match &new.content {
            Content::Services(specs) => {
                specs.iter().map(|it| (it.key.clone(), it.program.env.clone())).collect()
            }
            _ => template.service_env.clone(),
        },
        service_names: match &new.content {
            Content::Services(specs) => specs
                .iter()
                .filter_map(|it| Some((it.key.clone(), it.service.as_ref()?.name.clone())))
                .collect(),
            _ => template.service_names.clone(),
        },
    };
    let machines = &project.control.machines;
    let mut rest = Rest::default();
    let mut left_out = None;
    let source = match new.content {
        Content::Template => {
            let snapshot = machines.manifest(&template.snapshot).await?;
            let fits = !additions.iter().any(Addition::is_over_root)
                && snapshot.shape == settings.shape
                && snapshot.memory.iter().all(|memory| machines.check_platform(memory).is_ok());
            match snapshot.before_start().filter(|_| is_build && !fits) {
                Some(disk) => {
                    rest.start = disk.image.start.clone();
                    Source { is_derived: true, ..Source::template(&template.snapshot, disk, additions)? }
                }
                None if snapshot.memory.is_some() || snapshot.image.has_services => {
                    rest.additions = additions;
                    Source::template(&template.snapshot, snapshot, Vec::new())?
                }
                None => Source::template(&template.snapshot, snapshot, additions)?,
            }
        }
        Content::Changes(wanted) => {
            let applying = Box::pin(changes::apply(&project, &template, &wanted, settings.shape, &additions));
            let (files, skipped) = applying.await?;
            timer.end("changes");
            left_out = Some(skipped);
            rest.start = files.image.start.clone().filter(|_| is_build);
            Source {
                is_derived: true,
                cache_key: None,
                ..Source::template(&template.snapshot, files, additions)?
            }
        }
        Content::Container => {
            let snapshot = machines.manifest(&template.snapshot).await?;
            let is_derived = snapshot.memory.is_some();
            let files = files_for_container(snapshot, &new.template)?;
            Source { is_derived, ..Source::template(&template.snapshot, files, additions)? }
        }
        Content::Containers => Source::for_services(settings.shape),
        Content::Services(specs) => {
            (rest.additions, rest.services) = (additions, specs);
            for spec in &mut rest.services {
                rest.additions.extend(services::images_of(&project, spec).await?);
            }
            Source::for_services(settings.shape)
        }
    };
    if rest.additions.iter().any(Addition::is_over_root) {
        return Err(Error::Invalid(
            "a layer cannot lie over the root of services, or of a snapshot that holds running processes: give it a \
             path, or take a snapshot with memory=false (`--no-memory`)"
                .into(),
        ));
    }
    if source.snapshot.image.has_services && !settings.volumes.is_empty() {
        return Err(Error::Invalid(
            "a sandbox with services cannot mount volumes: leave volumeMounts out".into(),
        ));
    }
    let has_rest = !rest.additions.is_empty() || rest.start.is_some();
    let timeout = if has_rest { new.timeout.saturating_add(READY_TIMEOUT) } else { new.timeout };
    // A client that hangs up must not leave a sandbox that is not ready.
    detached(async move {
        let sandboxes = &project.sandboxes;
        let mut sandbox =
            sandboxes.create(id, &template.snapshot, source, settings, timeout, &mut timer).await?;
        if has_rest {
            if let Err(error) = rest.finish(&project, &sandbox.id).await {
                let _ = sandboxes.kill(&sandbox.id).await;
                return Err(error);
            }
            sandboxes.set_timeout(&sandbox.id, new.timeout).await?;
            sandbox = sandboxes.get(&sandbox.id).await?;
            timer.end("guest");
        }
        Ok(Created { sandbox, left_out, timer })
    })
    .await
}

/// What a create has left to do once its VM runs.
#[derive(Default)]
struct Rest {
    additions: Vec<Addition>,
    services: Vec<Spec>,
    /// The start command of a template whose memory the sandbox could not use.
    start: Option<Start>,
}

impl Rest {
    async fn finish(self, project: &ProjectControl, id: &SandboxId) -> Result<()> {
        for addition in self.additions {
            project.sandboxes.join(id, addition).await?;
        }
        if !self.services.is_empty() {
            services::up(project, id, &self.services).await?;
        }
        let Some(start) = self.start else { return Ok(()) };
        aenv_build::start_anew(&project.sandboxes.agent(id).await?, &start).await.map_err(|error| {
            Error::from(aenv_sandbox::Error::Unusable(format!(
                "the template's memory does not fit these layers, changes or sizes, so its start command ran anew, and {error:#}"
            )))
        })
    }
}

/// A container runs its own entry point, and nothing that a template's memory holds.
fn files_for_container(snapshot: Snapshot, name: &str) -> Result<Snapshot> {
    if snapshot.image.has_services {
        return Err(Error::Invalid(format!(
            "{name} has services, and is no image: start it with `aenv start`"
        )));
    }
    let whole = snapshot.is_whole_on_disk().then(|| Snapshot { memory: None, ..snapshot.clone() });
    snapshot.before_start().or(whole).ok_or_else(|| {
        Error::Invalid(format!(
            "{name} has files in its memory alone: take a snapshot with --no-memory, and run that"
        ))
    })
}

/// What a node needs in order to start a sandbox from `template`.
pub(crate) async fn need_of(project: &ProjectControl, template: &str) -> Result<Need> {
    let found = project.templates.look_up_usable(template).await?;
    Ok(need_of_found(project, template, found.as_ref()).await)
}

async fn need_of_found(project: &ProjectControl, name: &str, found: Option<&Template>) -> Need {
    match found {
        // Any other node would have to wait until the template is uploaded.
        Some(found) if found.staged_on.is_some() => Need::preferring(found.staged_on.clone()),
        Some(found) => need_for(&project.control.machines, &found.snapshot).await,
        // The name may be an image's. All creates from it go to the same node, which pulls it once.
        None => Need::preferring(project.home_of(name)),
    }
}

/// The network rules that a create names.
#[derive(Clone, Default)]
pub struct NetworkRequest {
    pub is_private: Option<bool>,
    pub hides_loopback: Option<bool>,
    /// An empty mask removes the snapshot's.
    pub host_mask: Option<String>,
    pub https_ports: Option<Vec<u16>>,
    pub egress: Egress,
    /// Whether the request lists what headers are set.
    pub replaces_headers: bool,
    /// Whether the request lists what is allowed.
    pub replaces_allowed: bool,
    /// Whether the request says what is denied, and so replaces all egress rules.
    pub replaces_egress: bool,
}

impl NetworkRequest {
    /// Takes the rules that were not named from those that a snapshot was taken under.
    pub fn over(self, NetworkRules { ingress, egress }: NetworkRules) -> NetworkRules {
        let ingress = Ingress {
            is_private: self.is_private.unwrap_or(ingress.is_private),
            hides_loopback: self.hides_loopback.unwrap_or(ingress.hides_loopback),
            host_mask: self.host_mask.or(ingress.host_mask).filter(|mask| !mask.is_empty()),
            https_ports: self.https_ports.unwrap_or(ingress.https_ports),
        };
        let egress = if self.replaces_egress || egress == Egress::default() {
            // Programs in the snapshot's memory still know the addresses that were resolved for them.
            Egress { resolved: egress.resolved, ..self.egress }
        } else {
            let (new, old) = (self.egress.rules, egress.rules);
            let rules = Policy {
                allow: if self.replaces_allowed { new.allow } else { old.allow },
                // Allowing only makes exceptions to the denials. Dropping those would open everything.
                deny: old.deny,
                dns_servers: new.dns_servers.or(old.dns_servers),
                headers: if self.replaces_headers { new.headers } else { old.headers },
                socks: new.socks.or(old.socks),
            };
            Egress { rules, ..egress }
        };
        NetworkRules { ingress, egress }
    }
}
