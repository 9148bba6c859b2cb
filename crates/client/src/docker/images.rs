//! `docker build` and `docker load`. The relay reads their archives, and the server gets only what it lacks.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Component, Path};

use aenv_api_types::Resources;
use aenv_api_types::docker::{UNTAGGED_PREFIX, values};
use aenv_dockerfile::Options;
use aenv_image::{LocalImage, Reference};
use aenv_sync::blocking;
use aenv_types::Id;
use anyhow::Result;
use flate2::bufread::MultiGzDecoder;
use futures_util::{TryStreamExt, stream};
use http_body_util::BodyDataStream;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use indicatif::ProgressBar;
use reqwest::{Body, Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::engine::{Engine, Response, invalid, json_reply};
use crate::connection::text;
use crate::{build, import};

/// The parameters that a build carries out, or that only concern the containers in which Docker would run its steps.
const ACCEPTED: [&str; 14] = [
    "t",
    "q",
    "dockerfile",
    "target",
    "buildargs",
    "labels",
    "nocache",
    "pull",
    "cachefrom",
    "rm",
    "forcerm",
    "memswap",
    "cpushares",
    "buildid",
];
/// The values of other parameters that ask for nothing.
const USUAL_VALUES: [&str; 10] =
    ["", "0", "null", "[]", "default", "bridge", "linux", "linux/amd64", "linux/x86_64", "False"];

struct Request {
    tags: Vec<String>,
    dockerfile: String,
    options: Options,
    labels: BTreeMap<String, String>,
    is_quiet: bool,
    is_uncached: bool,
    must_pull: bool,
}

impl Request {
    fn parse(query: &str) -> Result<Self> {
        let pairs = Vec::from_iter(form_urlencoded::parse(query.as_bytes()).into_owned());
        for (name, value) in &pairs {
            match (name.as_str(), value.as_str()) {
                ("version", "1") => {}
                ("version", "2") => return Err(invalid("aenv has no BuildKit: set DOCKER_BUILDKIT=0")),
                (name, value) if ACCEPTED.contains(&name) || USUAL_VALUES.contains(&value) => {}
                _ => {
                    return Err(invalid(format!(
                        "aenv does not support {name}={value} in a build: leave it out"
                    )));
                }
            }
        }
        let all = |name| {
            pairs
                .iter()
                .filter(move |(key, value)| key == name && !value.is_empty())
                .map(|(_, value)| value.as_str())
        };
        let flag = |name| all(name).any(values::flag);
        let dockerfile = all("dockerfile").next().unwrap_or("Dockerfile");
        if Path::new(dockerfile)
            .components()
            .any(|part| !matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(invalid(format!(
                "the Dockerfile {dockerfile} is outside the build context: move it in"
            )));
        }
        let args: BTreeMap<String, Option<String>> = parse_json("buildargs", all("buildargs").next())?;
        let args = args.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Ok(Self {
            tags: all("t").map(image_name).collect::<Result<_>>()?,
            dockerfile: dockerfile.into(),
            options: Options { args, target: all("target").next().map(Into::into), ..Options::default() },
            labels: parse_json("labels", all("labels").next())?,
            is_quiet: flag("q"),
            is_uncached: flag("nocache"),
            must_pull: flag("pull"),
        })
    }
}

fn parse_json<T: DeserializeOwned + Default>(name: &str, text: Option<&str>) -> Result<T> {
    let parsed: Option<T> = serde_json::from_str(text.unwrap_or("null"))
        .map_err(|error| invalid(format!("{name} is wrong: {error}")))?;
    Ok(parsed.unwrap_or_default())
}

fn image_name(text: &str) -> Result<String> {
    let reference: Reference =
        text.parse().map_err(|error| invalid(format!("invalid reference format: {error}")))?;
    Ok(reference.familiar())
}

fn untagged_name() -> String {
    format!("{UNTAGGED_PREFIX}{}", Id::random())
}

fn reader(body: Incoming) -> impl Read + Send + 'static {
    SyncIoBridge::new(StreamReader::new(BodyDataStream::new(body).map_err(io::Error::other)))
}

pub(super) async fn build(engine: Engine, head: &Parts, body: Incoming) -> Result<Response> {
    let request = Request::parse(head.uri.query().unwrap_or_default());
    let input = reader(body);
    // A client that is still sending would not see a refusal.
    let context = blocking(move || unpack_context(input)).await;
    let request = request?;
    let context = context
        .map_err(|error| invalid(format!("the build context is no tar, plain or with gzip: {error}")))?;
    if !context.path().join(&request.dockerfile).is_file() {
        return Err(invalid(format!("Cannot locate specified Dockerfile: {}", request.dockerfile)));
    }
    let (messages, mut receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        if let Err(error) = run_build(&engine, request, context.path(), &messages).await {
            // The user knows the context's files by their own names.
            let message = format!("{error:#}").replace(&format!("{}/", context.path().display()), "");
            let _ = messages.send(json!({"errorDetail": {"message": message}, "error": message}));
        }
    });
    let line = |message: Value| Ok::<_, Infallible>(format!("{message}\r\n"));
    let lines = stream::poll_fn(move |waker| receiver.poll_recv(waker).map(|message| message.map(line)));
    Ok(json_reply(StatusCode::OK, Body::wrap_stream(lines)))
}

fn unpack_context(input: impl Read) -> io::Result<tempfile::TempDir> {
    let directory = tempfile::tempdir()?;
    let mut input = BufReader::with_capacity(256 << 10, input);
    let unpack = |input: &mut dyn Read| {
        // Docker's CLI leaves off the last file's padding and the archive's end, when it has added a Dockerfile.
        let mut archive = tar::Archive::new(input.chain(&[0; 1024][..]));
        archive.set_preserve_permissions(true);
        archive.unpack(directory.path())
    };
    match input.fill_buf()? {
        [0x1F, 0x8B, ..] => unpack(&mut MultiGzDecoder::new(&mut input)),
        _ => unpack(&mut input),
    }?;
    io::copy(&mut input, &mut io::sink()).map(|_| directory)
}

/// A client that hangs up cancels the build.
async fn run_build(
    engine: &Engine,
    request: Request,
    context: &Path,
    messages: &mpsc::UnboundedSender<Value>,
) -> Result<()> {
    let Request { tags, dockerfile, options, labels, is_quiet, is_uncached, must_pull } = request;
    let server = &engine.0;
    let say = |line: &str| {
        if !is_quiet {
            let _ = messages.send(json!({"stream": format!("{line}\n")}));
        }
    };
    let source = build::Source { file: &context.join(dockerfile), context, options: &options, must_pull };
    let name = tags.first().cloned().unwrap_or_else(untagged_name);
    let build = build::for_container(server, name, source, labels, is_uncached, &say).await?;
    let template = build::until_cancelled(server, &build, &say, messages.closed()).await?;

    for tag in tags.iter().skip(1) {
        server
            .send(
                server.request(Method::POST, &["docker", "images", &template, "tag"]).query(&[("repo", tag)]),
            )
            .await?;
    }
    let id = image_id(engine, &template).await?;
    if is_quiet {
        messages.send(json!({"stream": format!("{id}\n")}))?;
    } else {
        messages.send(json!({"aux": {"ID": id}}))?;
    }
    say(&format!("Successfully built {}", &template[..12]));
    tags.iter().for_each(|tag| say(&format!("Successfully tagged {tag}")));
    Ok(())
}

async fn image_id(engine: &Engine, name: &str) -> Result<String> {
    text(&engine.0.get(&["docker", "images", name, "json"]).await?, "Id").map(Into::into)
}

pub(super) async fn load(engine: &Engine, body: Incoming) -> Result<Response> {
    let (mut input, mut file) = (reader(body), tempfile::NamedTempFile::new()?);
    let file = blocking(move || io::copy(&mut input, &mut file).map(|_| file)).await?;
    let mut lines = String::new();
    for image in tokio::task::block_in_place(|| LocalImage::open_saved(file.path())).map_err(invalid)? {
        let name = if image.name.is_empty() { untagged_name() } else { image_name(&image.name)? };
        import::upload(&engine.0, &image, name.clone(), Resources::default(), &ProgressBar::hidden()).await?;
        let line = match image.name.is_empty() {
            true => format!("Loaded image ID: {}\n", image_id(engine, &name).await?),
            false => format!("Loaded image: {name}\n"),
        };
        lines += &format!("{}\r\n", json!({"stream": line}));
    }
    Ok(json_reply(StatusCode::OK, lines))
}
