//! The web console's files. They hold no data: the page asks for a key, and sends it in a header as any client does.
//!
//! There is no cookie, so no other page can make the browser act for the console. A sandbox's pages have other origins,
//! and what its agent serves from this one is [confined](crate::proxy).

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../console/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "console.css",
    "api.js",
    "dom.js",
    "lineage.js",
    "list.js",
    "main.js",
    "overview.js",
    "plot.js",
    "sandbox.js",
    "sandboxes.js",
    "templates.js",
    "terminal.js",
    "xterm/addon-fit.mjs",
    "xterm/xterm.css",
    "xterm/xterm.mjs"
];

/// Inline styles are allowed because the terminal writes its own.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(crate) fn routes() -> Router {
    // The redirect is relative, so that it works behind a proxy that adds a prefix.
    let enter = || get(async || Redirect::temporary("console/"));
    let mut router = Router::new().route("/", enter()).route("/console", enter());
    for (name, content) in FILES {
        let kind = match name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "text/javascript; charset=utf-8",
        };
        let headers = [
            ("content-type", kind),
            ("content-security-policy", POLICY),
            ("cross-origin-opener-policy", "same-origin"),
            ("x-content-type-options", "nosniff"),
            ("referrer-policy", "no-referrer"),
            ("cache-control", "no-cache"),
        ];
        let path = format!("/console/{}", name.trim_end_matches("index.html"));
        router = router.route(&path, get((headers, *content)));
    }
    router
}
