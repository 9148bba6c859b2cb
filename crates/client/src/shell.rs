//! `aenv start` and `aenv cn`: a shell in a new sandbox, or in one that exists.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use aenv_api_types::{Resources, split_layer};
use aenv_image::{LocalImage, has_host};
use aenv_types::Id;
use anyhow::{Context, Result};
use serde_json::json;

use crate::cli::{Exec, Start, Timeout};
use crate::connection::{Connection, text};
use crate::output::print;
use crate::{exec, import, lookup, progress};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);

pub(super) async fn start(server: &Connection, request: Start) -> Result<ExitCode> {
    let Start { template, cold, detach, env, metadata, layer, idle, timeout, size } = request;
    let template = match cold {
        true => import::pull(server, &template, None, Resources::default()).await?,
        false => lookup::template(server, &template).await?,
    };
    let layers =
        futures_util::future::try_join_all(layer.iter().map(|layer| ensure_layer(server, layer))).await?;
    let request = json!({
        "layers": (!layers.is_empty()).then_some(layers), "idleSeconds": idle, "metadata": BTreeMap::from_iter(metadata),
        "templateID": template, "timeout": timeout.seconds(), "envVars": BTreeMap::from_iter(env),
        "cpuCount": size.cpu, "memoryMB": size.memory, "diskSizeMB": size.disk,
    });
    let created = progress::during("Starting", server.post(&["v2", "sandboxes"], &request)).await?;
    let id = text(&created, "sandboxID")?;
    if detach {
        return print(id).map(|()| ExitCode::SUCCESS);
    }
    eprintln!("Sandbox {id} ends with this shell.");
    // A broken connection, or a pause, is no reason to lose the work in it.
    let kept = || format!("lost the shell; if the sandbox is still there, `aenv cn {id}` opens another");
    let status = shell(server, id, None, timeout).await.with_context(kept)?;
    server.delete(&["sandboxes", id]).await?;
    Ok(status)
}

/// Pulls a `--layer` image that is local or names a registry, whose login is here. The server resolves other names.
async fn ensure_layer(server: &Connection, layer: &str) -> Result<String> {
    let (image, path) = split_layer(layer);
    let (name, may_pull) = match LocalImage::open(image).await? {
        // Name the template by its content, because two files, or a file and a template, may share a name.
        Some(local) => {
            let digests: Vec<_> = local.recipe.layers.iter().map(|digest| digest.hex().as_bytes()).collect();
            (format!("layer-{}", Id::derived(&digests)), true)
        }
        None => (lookup::template(server, image).await?, has_host(image)),
    };
    if may_pull && server.find_template(&name).await?.is_none() {
        import::pull(server, image, Some(name.clone()), Resources::default()).await?;
    }
    Ok(format!("{name}:{path}"))
}

pub(super) async fn connect(
    server: &Connection,
    sandbox: &str,
    user: Option<String>,
    timeout: Timeout,
) -> Result<ExitCode> {
    let id = lookup::sandbox(server, sandbox).await?;
    server.post(&["v2", "sandboxes", &id, "connect"], &json!({"timeout": timeout.seconds()})).await?;
    shell(server, &id, user, timeout).await
}

async fn shell(server: &Connection, id: &str, user: Option<String>, timeout: Timeout) -> Result<ExitCode> {
    let tty = std::io::stdin().is_terminal();
    let command = vec!["/bin/bash".into(), "-l".into()];
    let shell = Exec { user, interactive: true, tty, sandbox: id.into(), command, ..Exec::default() };
    let renew = async {
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            // If the sandbox is gone, the shell says so.
            let _ =
                server.post(&["sandboxes", id, "refreshes"], &json!({"duration": timeout.seconds()})).await;
        }
    };
    tokio::select! {
        outcome = exec::exec(server, shell) => outcome,
        never = renew, if timeout.given.is_none() => never,
    }
}
