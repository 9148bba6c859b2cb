//! Docker's Engine API, in which each container is a sandbox or a service of one.
//!
//! Docker's clients send no key, so they reach these routes through the relay in the `aenv` client. The relay also
//! answers what needs the client's machine: builds, loads, bind mounts and published ports.

mod archives;
mod config;
mod create;
mod events;
mod execs;
mod filters;
mod image_names;
mod images;
mod inspect;
mod lifecycle;
mod limits;
mod list;
mod mounts;
mod network_config;
mod networks;
mod relay;
mod request;
mod spec;
mod stacks;
mod stats;
mod streams;
mod system;
mod volumes;

use aenv_api_types::docker::PREFIX;
use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{MethodRouter, delete, get, post, put};
use utoipa_axum::router::OpenApiRouter;

use self::request::{Owner, to_owner, upload_to_owner};

/// This route is aenv's own. It is here because it describes each service as Docker's API does a container.
pub(crate) fn stack_routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(utoipa_axum::routes!(stacks::create))
}

pub(crate) fn routes() -> Router {
    let mut router = Router::new();
    for (path, methods) in table() {
        // Nesting would take the prefix off a request that may have to be forwarded.
        router = router
            .route(&format!("{PREFIX}{path}"), methods.clone())
            .route(&format!("{PREFIX}/v1.{{minor}}{path}"), methods);
    }
    router.route_layer(from_fn(system::check_version))
}

fn table() -> Vec<(&'static str, MethodRouter)> {
    let in_guest = |methods: MethodRouter| methods.layer(from_fn_with_state(Owner::ToWake, to_owner));
    let at_owner = |methods: MethodRouter| methods.layer(from_fn_with_state(Owner::AsItIs, to_owner));
    let upload = |methods: MethodRouter| methods.layer(from_fn(upload_to_owner));
    vec![
        ("/_ping", get(system::ping)),
        ("/version", get(system::version)),
        ("/info", get(system::info)),
        ("/events", get(events::follow)),
        ("/containers/create", post(create::create)),
        ("/containers/json", get(list::list)),
        ("/containers/prune", post(list::prune)),
        ("/containers/{name}", at_owner(delete(lifecycle::remove))),
        ("/containers/{name}/json", get(inspect::inspect)),
        ("/containers/{name}/wait", post(lifecycle::wait)),
        ("/containers/{name}/rename", at_owner(post(lifecycle::rename))),
        ("/containers/{name}/start", in_guest(post(lifecycle::start))),
        ("/containers/{name}/stop", in_guest(post(lifecycle::stop))),
        ("/containers/{name}/restart", in_guest(post(lifecycle::restart))),
        ("/containers/{name}/kill", in_guest(post(lifecycle::kill))),
        ("/containers/{name}/pause", in_guest(post(lifecycle::pause))),
        ("/containers/{name}/unpause", in_guest(post(lifecycle::unpause))),
        ("/containers/{name}/attach", in_guest(post(streams::attach))),
        ("/containers/{name}/logs", in_guest(get(streams::logs))),
        ("/containers/{name}/resize", in_guest(post(streams::resize))),
        ("/containers/{name}/top", in_guest(get(stats::top))),
        ("/containers/{name}/stats", in_guest(get(stats::stats))),
        ("/containers/{name}/changes", in_guest(get(archives::changes))),
        ("/containers/{name}/archive", upload(get(archives::get).head(archives::head).put(archives::put))),
        ("/containers/{name}/exec", in_guest(post(execs::create))),
        ("/containers/{name}/aenv/ports/{port}", in_guest(post(relay::tunnel))),
        ("/containers/{name}/aenv/binds/{volume}/list", in_guest(post(relay::list))),
        ("/containers/{name}/aenv/binds/{volume}/pack", in_guest(post(relay::pack))),
        ("/containers/{name}/aenv/binds/{volume}/remove", in_guest(post(relay::remove))),
        ("/containers/{name}/aenv/binds/{volume}/unpack", upload(put(relay::unpack))),
        ("/exec/{exec}/start", in_guest(post(execs::start))),
        ("/exec/{exec}/resize", in_guest(post(execs::resize))),
        ("/exec/{exec}/json", in_guest(get(execs::inspect))),
        ("/commit", in_guest(post(images::commit))),
        ("/images/json", get(images::list)),
        ("/images/create", post(images::pull)),
        ("/images/prune", post(images::prune)),
        ("/images/{*name}", get(images::inspect).post(images::tag).delete(images::remove)),
        ("/networks", get(networks::list)),
        ("/networks/create", post(networks::create)),
        ("/networks/prune", post(networks::prune)),
        ("/networks/{name}", get(networks::inspect).delete(networks::remove)),
        ("/volumes", get(volumes::list)),
        ("/volumes/create", post(volumes::create)),
        ("/volumes/prune", post(volumes::prune)),
        ("/volumes/{name}", get(volumes::inspect).delete(volumes::remove)),
    ]
}
