//! `aenv start --compose`: gets the images of a Compose file's services, and says what to start.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aenv_api_types::{NewService, Resources, Stack};
use aenv_compose::{Bind, Build, Host, MAX_FILE, Project, Pull, Service};
use aenv_dockerfile::Options;
use aenv_types::Id;
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

use crate::build::{self, Source};
use crate::connection::Connection;
use crate::docker::check_bind_source;
use crate::import;
use crate::layers::{self, Owner};

/// The directory of the Compose file, where its relative paths start.
struct Directory(PathBuf);

impl Directory {
    fn resolve(&self, path: &str) -> PathBuf {
        let in_home = || Some(std::env::home_dir()?.join(Path::new(path).strip_prefix("~").ok()?));
        in_home().unwrap_or_else(|| self.0.join(path))
    }
}

impl Host for Directory {
    fn variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }

    fn read(&self, path: &str) -> io::Result<String> {
        read(&self.resolve(path))
    }
}

/// Reads enough to tell that a file is over the limit.
fn read(path: &Path) -> io::Result<String> {
    io::read_to_string(File::open(path)?.take(2 * MAX_FILE as u64))
}

/// `main` replaces the file's choice of the main service.
pub(super) async fn stack(server: &Connection, file: &Path, main: Option<String>) -> Result<Stack> {
    let shown = file.display();
    let text = read(file).with_context(|| format!("cannot read the Compose file {shown}"))?;
    let directory = Directory(std::path::absolute(file)?.with_file_name(""));
    let Project { services, main: usual, internal_networks, unset_variables } =
        aenv_compose::parse(&text, &directory).map_err(|error| anyhow!("{shown}: {error}"))?;
    for name in unset_variables {
        eprintln!("Warning: the variable {name} is not set, so it counts as empty.");
    }
    let new = |service: &Service| NewService {
        container: service.container.clone(),
        depends_on: service.depends_on.clone(),
    };
    let mut stack = Stack {
        services: services.iter().map(|(name, service)| (name.clone(), new(service))).collect(),
        main: main.unwrap_or(usual),
        internal_networks,
    };
    stack.check().map_err(|why| anyhow!("{shown}: {why}"))?;
    add_binds(server, &directory, &services, &mut stack).await?;

    // A service may name an image that another one builds.
    let mut built = BTreeMap::new();
    let (builders, others): (Vec<_>, Vec<_>) =
        services.iter().partition(|(_, service)| service.build.is_some());
    for (name, service) in builders.into_iter().chain(others) {
        let image = image(server, &directory, name, service, &mut built).await;
        let image = image.with_context(|| format!("cannot get the image of the service {name}"))?;
        stack.services.entry(name.clone()).and_modify(|new| new.container["Image"] = image.into());
    }
    Ok(stack)
}

/// `built` has the templates that were built for the images' names.
async fn image(
    server: &Connection,
    directory: &Directory,
    name: &str,
    Service { image, build, pull, .. }: &Service,
    built: &mut BTreeMap<String, String>,
) -> Result<String> {
    let Some(build) = build else {
        let image = image.as_deref().unwrap_or_default();
        return match built.get(image) {
            Some(template) => Ok(template.clone()),
            None if *pull != Pull::Always && server.find_template(image).await?.is_some() => Ok(image.into()),
            None if *pull == Pull::Never => {
                Err(anyhow!("{image} may not be pulled, and is no template: build it first"))
            }
            None => import::pull(server, image, Some(image.into()), Resources::default()).await,
        };
    };
    let Build { context, dockerfile, inline, args, labels, target, is_uncached, must_pull } = build;
    let context = directory.resolve(context);
    let scratch = tempfile::NamedTempFile::new()?;
    let file = match inline {
        Some(text) => fs::write(&scratch, text).map(|()| scratch.path().to_owned())?,
        None => context.join(dockerfile.as_deref().unwrap_or("Dockerfile")),
    };
    let options = Options { args: args.clone(), target: target.clone(), ..Options::default() };
    let source = Source { file: &file, context: &context, options: &options, must_pull: *must_pull };
    let place = Id::derived(&[directory.0.as_os_str().as_encoded_bytes(), name.as_bytes()]);
    let name = image.clone().unwrap_or_else(|| format!("compose-{place}"));
    let request = build::for_container(
        server,
        name.clone(),
        source,
        labels.clone(),
        *is_uncached,
        &build::to_standard_error,
    )
    .await?;
    // The name may move before the sandbox starts, as when two tasks call their images the same.
    let template = build::until_interrupted(server, &request).await?.id;
    built.insert(name, template.clone());
    Ok(template)
}

/// Makes one image of all that the services mount from this machine. So a path that two of them mount is shared.
async fn add_binds(
    server: &Connection,
    directory: &Directory,
    services: &BTreeMap<String, Service>,
    stack: &mut Stack,
) -> Result<()> {
    let empty = tempfile::tempdir()?;
    fs::set_permissions(&empty, fs::Permissions::from_mode(0o755))?;
    let mut binds = Vec::new();
    for (name, service) in services {
        for bind in &service.binds {
            let path = directory.resolve(&bind.source);
            let found = if path.try_exists()? {
                check_bind_source(&path)?
            } else {
                PathBuf::from_iter(path.components())
            };
            ensure!(
                bind.may_be_missing || found.exists(),
                "the service {name} mounts {}, which does not exist: check the path",
                path.display()
            );
            binds.push((name, bind, found));
        }
    }
    // A path within another one is packed as part of that.
    let paths = BTreeSet::from_iter(binds.iter().map(|(_, _, path)| path));
    let (mut places, mut files, mut top) = (BTreeMap::new(), Vec::new(), None::<(&PathBuf, PathBuf)>);
    for path in paths {
        let within = top.as_ref().and_then(|(top, place)| Some(place.join(path.strip_prefix(top).ok()?)));
        let place = within.clone().unwrap_or_else(|| places.len().to_string().into());
        if within.is_none() {
            top = Some((path, place.clone()));
        }
        if !path.exists() {
            files.push((empty.path().into(), place.clone()));
        } else if within.is_none() {
            files.push((path.clone(), place.clone()));
        }
        places.insert(path, place);
    }
    if files.is_empty() {
        return Ok(());
    }
    let image = layers::image_of(server, files, Owner::Unchanged).await?;
    for (name, Bind { target, is_read_only, .. }, path) in &binds {
        let options = json!({"Subpath": places[path].to_string_lossy()});
        let mount = json!({"Type": "image", "Source": image, "Target": target, "ReadOnly": is_read_only, "ImageOptions": options});
        let mounts = stack
            .services
            .get_mut(*name)
            .and_then(|new| new.container["HostConfig"]["Mounts"].as_array_mut());
        mounts.context("a service has no list of mounts")?.push(mount);
    }
    Ok(())
}
