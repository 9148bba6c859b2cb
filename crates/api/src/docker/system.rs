//! What the engine says about itself.

use aenv_control::containers::{self, State};
use axum::Json;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::image_names;
use super::request::Parameters;
use crate::{Caller, Error, Result};

/// The release of Docker whose behaviour aenv has. Some clients refuse an engine that is older than 24.
const ENGINE_VERSION: &str = "26.1.5";
const API_VERSION: &str = "1.45";
const MIN_API_VERSION: &str = "1.24";

pub(super) async fn check_version(parameters: Parameters, request: Request, next: Next) -> Response {
    let minor = parameters.segment("minor");
    let refusal = match minor.parse::<u32>() {
        Ok(46..) => Some(format!("is too new. Maximum supported API version is {API_VERSION}")),
        Ok(24..) => None,
        _ if minor.is_empty() => None,
        _ => Some(format!(
            "is too old. Minimum supported API version is {MIN_API_VERSION}, please upgrade your client to a newer version"
        )),
    };
    let mut response = match refusal {
        Some(refusal) => Error::invalid(format!("client version 1.{minor} {refusal}")).into_response(),
        None => next.run(request).await,
    };
    for (name, value) in [("api-version", API_VERSION), ("ostype", "linux"), ("docker-experimental", "false")]
    {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub(super) async fn ping() -> impl IntoResponse {
    (
        [
            ("builder-version", "1"),
            ("swarm", "inactive"),
            ("cache-control", "no-cache, no-store, must-revalidate"),
        ],
        "OK",
    )
}

pub(super) async fn version(caller: Caller) -> Json<Value> {
    let details =
        json!({"ApiVersion": API_VERSION, "MinAPIVersion": MIN_API_VERSION, "Os": "linux", "Arch": "amd64"});
    let mut reply = details.clone();
    reply["Version"] = ENGINE_VERSION.into();
    reply["Platform"] = json!({"Name": "aenv"});
    reply["Components"] = json!([
        {"Name": "Engine", "Version": ENGINE_VERSION, "Details": details},
        {"Name": "aenv", "Version": caller.info().version, "Details": {"VMM": caller.info().vmm}},
    ]);
    Json(reply)
}

/// `NCPU` and `MemTotal` are what a container gets if it sets no limit, as they are under Docker.
pub(super) async fn info(caller: Caller) -> Result<Json<Value>> {
    let all = containers::list(&caller).await?;
    let count = |states: &[State]| all.iter().filter(|container| states.contains(&container.state())).count();
    let size = containers::default_size(&caller);
    Ok(Json(json!({
        "ID": "aenv", "Name": "aenv", "ServerVersion": ENGINE_VERSION, "SystemTime": Timestamp::now(),
        "OperatingSystem": format!("aenv {}", caller.info().version), "OSType": "linux", "Architecture": "x86_64",
        "Containers": all.len(),
        "ContainersRunning": count(&[State::Running, State::Restarting]),
        "ContainersPaused": count(&[State::Paused]),
        "ContainersStopped": count(&[State::Created, State::Exited]),
        "Images": image_names::all(&caller).await?.len(),
        "NCPU": size.vcpus, "MemTotal": size.memory_bytes(),
        "Driver": "aenv", "LoggingDriver": "json-file", "CgroupDriver": "cgroupfs", "CgroupVersion": "2",
        "MemoryLimit": true, "SwapLimit": true, "CpuCfsPeriod": true, "CpuCfsQuota": true, "CPUShares": true,
        "CPUSet": true, "PidsLimit": true, "IPv4Forwarding": true, "BridgeNfIptables": true, "BridgeNfIp6tables": true,
        "Plugins": {"Volume": ["local"], "Network": ["bridge", "null"], "Log": ["json-file", "local"]},
        "DefaultRuntime": caller.info().vmm, "Runtimes": {&caller.info().vmm: {}}, "SecurityOptions": [], "Labels": [],
        "IndexServerAddress": "https://index.docker.io/v1/", "Swarm": {"LocalNodeState": "inactive"},
    })))
}
