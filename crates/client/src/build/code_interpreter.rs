//! `aenv template code-interpreter`: builds a Dockerfile that is embedded in this program.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use aenv_types::Ready;
use anyhow::Result;

use crate::cli::{Build, Recipe, Startup};
use crate::connection::Connection;

/// E2B's code interpreter SDKs expect this template name and this port.
const NAME: &str = "code-interpreter-v1";
const PORT: u16 = 49999;

macro_rules! embed {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../../templates/code-interpreter/", $name)))),*]
    };
}
const FILES: &[(&str, &str)] =
    embed!("Dockerfile", "context.py", "kernel.py", "languages.py", "requirements.txt", "server.py");

pub(crate) async fn code_interpreter(server: &Connection, recipe: Recipe) -> Result<String> {
    let context = tempfile::tempdir()?;
    for (name, text) in FILES {
        let path = context.path().join(name);
        fs::write(&path, text)?;
        // `COPY` keeps modes, so this host's umask would reach the template.
        fs::set_permissions(&path, Permissions::from_mode(0o644))?;
    }
    let probe = vec![Ready::Http { port: PORT, path: "/contexts".into(), status: 200 }];
    let startup = Startup { probe, ..Startup::default() };
    let dockerfile = context.path().into();
    let request = Build { dockerfile, name: NAME.into(), startup, recipe, ..Build::default() };
    super::dockerfile::dockerfile(server, request).await
}
