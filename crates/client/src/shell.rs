//! `aenv start` and `aenv cn`: a shell in a new sandbox, or in one that exists.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use aenv_api_types::{Changes, Resources};
use anyhow::{Context, Result, bail};
use futures_util::future::{OptionFuture, try_join_all};
use serde_json::{Value, json};

use crate::cli::{Exec, Start, Timeout};
use crate::connection::{Connection, text};
use crate::layers::ensure_layer;
use crate::output::{as_text, print};
use crate::{compose, exec, import, lookup, progress};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);

pub(super) async fn start(server: &Connection, request: Start) -> Result<ExitCode> {
    let Start {
        template,
        cold,
        compose,
        service,
        detach,
        env,
        metadata,
        layer,
        volume,
        changes,
        include,
        exclude,
        idle,
        timeout,
        size,
    } = request;
    let stack = OptionFuture::from(compose.as_ref().map(|file| compose::stack(server, file, service)))
        .await
        .transpose()?;
    let template = match &stack {
        Some(stack) => text(&stack.services[&stack.main].container, "Image")?.into(),
        None if cold => import::pull(server, &template, None, Resources::default()).await?,
        None => lookup::template(server, &template).await?,
    };
    let layers = try_join_all(layer.iter().map(|layer| ensure_layer(server, layer))).await?;
    let changes =
        OptionFuture::from(changes.as_ref().map(|name| lookup::template(server, name))).await.transpose()?;
    let include = Some(include).filter(|patterns| !patterns.is_empty());
    let changes = changes.map(|snapshot| Changes { snapshot, include, exclude: Some(exclude) });
    let request = json!({
        "changes": changes, "volumeMounts": (!volume.is_empty()).then_some(volume),
        "layers": (!layers.is_empty()).then_some(layers), "idleSeconds": idle, "metadata": BTreeMap::from_iter(metadata),
        "templateID": template, "timeout": timeout.seconds(), "envVars": BTreeMap::from_iter(env),
        "cpuCount": size.cpu, "memoryMB": size.memory, "diskSizeMB": size.disk,
    });
    let (path, request): (&[&str], _) = match stack {
        Some(stack) => (&["aenv", "v1", "stacks"], json!({"sandbox": request, "stack": stack})),
        None => (&["v2", "sandboxes"], request),
    };
    let created = progress::during("Starting", server.post(path, &request)).await?;
    let id = text(&created, "sandboxID")?;
    if changes.is_some() && created["leftOut"].is_null() {
        server.delete(&["sandboxes", id]).await?;
        bail!("the server is too old for --changes: upgrade it");
    }
    tell_left_out(&created)?;
    if detach {
        return print(id).map(|()| ExitCode::SUCCESS);
    }
    eprintln!("Sandbox {id} ends with this shell.");
    // A broken connection, or a pause, is no reason to lose the work in it.
    let kept = || format!("lost the shell; if the sandbox is still there, `aenv cn {id}` opens another");
    let status = shell(server, id, Exec::default(), timeout).await.with_context(kept)?;
    server.delete(&["sandboxes", id]).await?;
    Ok(status)
}

/// This goes to standard error, because scripts read the sandbox's ID.
fn tell_left_out(created: &Value) -> Result<()> {
    for change in created["leftOut"].as_array().into_iter().flatten() {
        eprintln!(
            "Left out {} ({}): {}",
            as_text(text(change, "path")?),
            text(change, "change")?,
            text(change, "reason")?
        );
    }
    if created["leftOutTruncated"] == true {
        eprintln!("More changes were left out than can be listed.");
    }
    Ok(())
}

/// `place` says where the shell is to run, and as whom.
pub(super) async fn connect(server: &Connection, place: Exec, timeout: Timeout) -> Result<ExitCode> {
    let id = lookup::sandbox(server, &place.sandbox).await?;
    // With no timeout, a paused sandbox keeps the time that it had left, which a refresh never shortens.
    server.post(&["v2", "sandboxes", &id, "connect"], &json!({"timeout": timeout.given})).await?;
    server.post(&["sandboxes", &id, "refreshes"], &json!({"duration": timeout.seconds()})).await?;
    shell(server, &id, place, timeout).await
}

async fn shell(server: &Connection, id: &str, place: Exec, timeout: Timeout) -> Result<ExitCode> {
    let tty = std::io::stdin().is_terminal();
    let command = vec!["/bin/bash".into(), "-l".into()];
    let shell = Exec { interactive: true, tty, sandbox: id.into(), command, ..place };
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
