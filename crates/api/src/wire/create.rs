//! A request for a new sandbox, and its reply.

use std::collections::BTreeMap;

use aenv_api_types::{Changes, Resources};
use aenv_control::volumes::NewMount;
use aenv_control::{Call, Content, Created};
use aenv_machine::MAX_ADDITIONS;
use aenv_types::{OnTimeout, VolumeMount};
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::changes::FileChange;
use super::network::NetworkOptions;
use super::options::{
    IDLE_KEY, V1_TIMEOUT, V2_TIMEOUT, Version, check_own_keys, idle_time, is_set, refuse_unsupported,
    retention, seconds,
};
use super::sandbox::SandboxView;
use crate::idempotency::key_of;
use crate::unknown_fields::{nearest, unknown};
use crate::{Caller, Error, Result};

/// E2B's SDKs cannot send our own fields, so keys of the metadata stand in for them. A field wins over its key.
const LAYERS_KEY: &str = "aenv.layers";
/// The names of the volumes to mount read-only, with commas between.
const READ_ONLY_KEY: &str = "aenv.readOnlyVolumes";

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NewSandbox {
    /// The ID or name of a template or a snapshot, or the reference of an image with its tag.
    #[serde(rename = "templateID")]
    template: String,
    /// In seconds.
    timeout: Option<u32>,
    /// `aenv.layers`, with commas between, and `aenv.idle`, such as `30s`, stand for the two fields that follow.
    metadata: Option<BTreeMap<String, String>>,
    /// Images to add, lowest first, each as `IMAGE` or `IMAGE:/path`.
    layers: Option<Vec<String>>,
    /// Sleep after this long with no call and no work. The next call wakes it.
    #[schema(minimum = 1)]
    idle_seconds: Option<u32>,
    /// Start with the template's files and these changes alone, and with no process.
    changes: Option<Changes>,
    volume_mounts: Option<Vec<MountOptions>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// Pause at the deadline, instead of ending.
    auto_pause: Option<bool>,
    /// If false, that pause keeps only the disk.
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    has_internet: Option<bool>,
    /// For what this and `allow_internet_access` leave out, the rules that a snapshot was taken under hold.
    network: Option<NetworkOptions>,
    #[serde(flatten)]
    resources: Resources,
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct MountOptions {
    /// The volume's.
    name: String,
    path: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    read_only: bool,
}

impl From<VolumeMount> for MountOptions {
    fn from(VolumeMount { name, path, is_read_only, .. }: VolumeMount) -> Self {
        Self { name, path, read_only: is_read_only }
    }
}

/// Whether traffic resumes the sandbox from a pause.
#[derive(Deserialize, ToSchema)]
struct AutoResume {
    enabled: bool,
}

impl NewSandbox {
    pub(crate) fn parse(self, version: Version, caller: &Caller) -> Result<aenv_control::NewSandbox> {
        self.refuse_what_is_lacking()?;
        let timeout = self.timeout.unwrap_or(if version == Version::V1 { V1_TIMEOUT } else { V2_TIMEOUT });
        let resumes = self.auto_resume.is_some_and(|option| option.enabled);
        let on_timeout = match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) if resumes => {
                return Err(Error::invalid(
                    "autoResume needs the memory that autoPauseMemory=false drops: choose one",
                ));
            }
            (Some(true), Some(false)) => OnTimeout::PauseDiskOnly,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Kill,
        };
        let metadata = self.metadata.unwrap_or_default();
        check_own_keys(&metadata, &[IDLE_KEY, LAYERS_KEY, READ_ONLY_KEY])?;
        Ok(aenv_control::NewSandbox {
            template: self.template,
            resources: self.resources,
            network: self
                .network
                .unwrap_or_default()
                .parse(self.has_internet, version, &|secret| caller.encrypt(secret))?,
            volumes: volumes(self.volume_mounts.unwrap_or_default(), &metadata)?,
            retention: retention(self.paused_retention_seconds)?,
            idle: idle_time(self.idle_seconds, &metadata)?,
            layers: layers(self.layers, &metadata)?,
            metadata,
            env: self.env_vars.unwrap_or_default(),
            timeout: seconds(timeout),
            on_timeout,
            content: self.changes.map_or(Content::Template, Content::Changes),
            auto_resume: resumes.then(|| seconds(timeout.max(V2_TIMEOUT))),
        })
    }

    fn refuse_what_is_lacking(&self) -> Result<()> {
        let given = |option| self.others.get(option).filter(|value| !value.is_null());
        // The field `mcp` needs nothing of the server: clients start the gateway that their template has.
        refuse_unsupported("iam", given("iam").is_some_and(is_set))?;
        for option in ["allowOut", "denyOut", "allowPublicTraffic", "rules", "egressProxy", "dnsServers"] {
            if given(option).is_some() {
                return Err(Error::invalid(format!("{option} has no effect there: put it in network")));
            }
        }
        // E2B's clients may send fields that are newer than this server, so only near misses of our own are refused.
        let own = ["layers", "changes", "idleSeconds"];
        if let Some(name) =
            self.others.keys().find(|name| nearest(name, &own).is_some_and(|(_, it)| it > 0.8))
        {
            return Err(unknown("field", name, &own));
        }
        Ok(())
    }
}

fn volumes(mounts: Vec<MountOptions>, metadata: &BTreeMap<String, String>) -> Result<Vec<NewMount>> {
    let listed = metadata.get(READ_ONLY_KEY).into_iter().flat_map(|list| list.split(',')).map(str::trim);
    let listed = Vec::from_iter(listed.filter(|name| !name.is_empty()));
    if let Some(name) = listed.iter().find(|name| mounts.iter().all(|mount| mount.name != **name)) {
        return Err(Error::invalid(format!(
            "{READ_ONLY_KEY} has {name:?}, and volumeMounts does not: check its spelling"
        )));
    }
    let mount = |MountOptions { name, path, read_only }| NewMount {
        is_read_only: read_only || listed.contains(&name.as_str()),
        name,
        path,
    };
    Ok(mounts.into_iter().map(mount).collect())
}

fn layers(field: Option<Vec<String>>, metadata: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let listed = metadata.get(LAYERS_KEY).into_iter().flat_map(|list| list.split(','));
    let layers = field.unwrap_or_else(|| listed.filter(|it| !it.trim().is_empty()).map(Into::into).collect());
    if layers.len() > MAX_ADDITIONS {
        let message = format!("the layers are over the limit of {MAX_ADDITIONS}: join some in one image");
        return Err(Error::invalid(message));
    }
    Ok(layers)
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CreatedView {
    #[serde(flatten)]
    sandbox: SandboxView,
    /// If changes were asked for: those that were not made, each with its `reason`.
    #[serde(skip_serializing_if = "Option::is_none")]
    left_out: Option<Vec<FileChange>>,
    /// Whether there may be more of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    left_out_truncated: Option<bool>,
}

impl CreatedView {
    fn of(Created { sandbox, left_out, .. }: &Created, domain: &str) -> Self {
        let describe = |(change, reason): &(_, _)| FileChange::of(change, Some(*reason));
        Self {
            sandbox: SandboxView::detailed(sandbox.clone(), domain),
            left_out: left_out.as_ref().map(|left_out| left_out.changes.iter().map(describe).collect()),
            left_out_truncated: left_out.as_ref().map(|left_out| left_out.is_truncated),
        }
    }
}

pub(crate) async fn create_and_reply(
    caller: &Caller,
    new: aenv_control::NewSandbox,
    call: Call,
) -> Result<Response> {
    let key = key_of(&call)?;
    let domain = caller.domain().to_owned();
    let record = move |created: &Created| serde_json::to_string(&CreatedView::of(created, &domain)).ok();
    Ok(aenv_control::create(caller, new, call, key, record).await?.respond(|created| {
        let view = Json(CreatedView::of(&created, caller.domain()));
        caller.timed("create", &created.timer, (StatusCode::CREATED, view))
    }))
}
