//! The web console's files. They hold no data: the page asks for a key, and sends it in a header as any client does.
//!
//! There is no cookie, so no other page can make the browser act for the console. A sandbox's pages have other origins,
//! and what its agent serves from this one is [confined](crate::proxy).

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../console/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "actions.js",
    "api.js",
    "changes.js",
    "console.css",
    "feedback.js",
    "format.js",
    "history.js",
    "html.js",
    "index.html",
    "lineage.js",
    "list.js",
    "main.js",
    "pages/builds.js",
    "pages/jobs.js",
    "pages/overview.js",
    "pages/resources.js",
    "pages/sandbox.js",
    "pages/sandboxes.js",
    "pages/templates.js",
    "plot.js",
    "poll.js",
    "route.js",
    "shell.js",
    "terminal.js",
    "timeline.js",
    "vendor/addon-fit.mjs",
    "vendor/hooks.mjs",
    "vendor/htm.mjs",
    "vendor/preact.mjs",
    "vendor/uPlot.esm.js",
    "vendor/uPlot.min.css",
    "vendor/xterm.css",
    "vendor/xterm.mjs",
    "widgets.js"
];

/// The one inline script is the import map, which is allowed by its hash. The terminal and the plots write inline styles.
fn content_security_policy() -> String {
    let page = include_str!("../console/index.html");
    let map =
        page.split_once(r#"<script type="importmap">"#).and_then(|(_, rest)| rest.split_once("</script>"));
    let hash = BASE64_STANDARD.encode(Sha256::digest(map.unwrap_or_default().0));
    format!(
        "default-src 'none'; script-src 'self' 'sha256-{hash}'; style-src 'self' 'unsafe-inline'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
}

pub(crate) fn routes() -> Router {
    // The redirect is relative, so that it works behind a proxy that adds a prefix.
    let enter = || get(async || Redirect::temporary("console/"));
    let mut router = Router::new().route("/", enter()).route("/console", enter());
    let policy = [("content-security-policy", content_security_policy())];
    for (name, content) in FILES {
        let kind = match name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "text/javascript; charset=utf-8",
        };
        let headers = [
            ("content-type", kind),
            ("cross-origin-opener-policy", "same-origin"),
            ("x-content-type-options", "nosniff"),
            ("referrer-policy", "no-referrer"),
            ("cache-control", "no-cache"),
        ];
        let path = format!("/console/{}", name.trim_end_matches("index.html"));
        router = router.route(&path, get((policy.clone(), headers, *content)));
    }
    router
}
