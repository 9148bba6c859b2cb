//! A step that runs a command, with what is mounted for it.

use std::collections::BTreeMap;

use aenv_build_plan::{MountKind, Run};
use aenv_guest_protocol::build::{Content, Mount, Operation};
use aenv_guest_protocol::control::Identity;
use aenv_guest_protocol::process::Blob;
use aenv_machine::BuildVm;
use anyhow::{Context, Result, ensure};

use crate::output::Transcript;
use crate::shell;

/// The values of a build's secrets, by their IDs.
pub(crate) type Secrets = BTreeMap<String, Vec<u8>>;

/// Docker mounts these for each step, so what a step does to them is not kept.
const NAME_FILES: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

pub(crate) fn identity(Run { env, user, working_dir, has_services, .. }: &Run) -> Identity {
    Identity {
        env: env.clone(),
        user: user.clone(),
        working_dir: working_dir.clone(),
        has_services: *has_services,
        removed_services: Vec::new(),
    }
}

/// The files of each mount that has any must be in the guest's staging directory, named by the mount's index.
pub(crate) async fn run(
    guest: &BuildVm,
    run: &Run,
    secrets: &Secrets,
    transcript: &mut Transcript<'_>,
) -> Result<()> {
    let secret = |id: &String| {
        guest.note_secret();
        secrets.get(id).cloned().with_context(|| format!("the build has no secret {id}"))
    };
    let scratch_copy =
        |path: &str| Mount { path: path.into(), content: Content::ScratchCopy, is_read_only: false };
    let mut mounts: Vec<_> = NAME_FILES.into_iter().filter(|_| run.is_container).map(scratch_copy).collect();
    for (index, mount) in run.mounts.iter().enumerate() {
        let content = match mount.kind.clone() {
            MountKind::Bind(_) => Content::Staged(index.to_string()),
            MountKind::Cache { id, seed, owner, mode } => {
                Content::Cache { id, seed: seed.map(|_| index.to_string()), owner, mode }
            }
            MountKind::Tmpfs { bytes } => Content::Tmpfs { bytes },
            MountKind::Secret { id, owner, mode } => {
                Content::Secret { bytes: Blob(secret(&id)?.into()), owner, mode }
            }
        };
        mounts.push(Mount { path: mount.path.clone(), content, is_read_only: mount.is_read_only });
    }
    // A mount must come after any that it lies in.
    mounts.sort_by_key(|mount| mount.path.len());
    let has_mounts = !mounts.is_empty();
    if has_mounts {
        guest.operation(&Operation::Mount(mounts)).await?;
    }

    let mut request = shell::request(&run.argv)?;
    request.ends_all = true;
    for (name, id) in &run.secret_env {
        let value = String::from_utf8(secret(id)?).ok();
        request
            .process
            .envs
            .insert(name.clone(), value.with_context(|| format!("the secret {id} is not text"))?);
    }
    let exit = guest.agent().start(&request, None).await?.wait(|output| transcript.add(output)).await?;
    ensure!(exit.exit_code == 0, "it ended with {}", exit.status);
    if has_mounts {
        guest.operation(&Operation::Unmount).await?;
    }
    Ok(())
}
