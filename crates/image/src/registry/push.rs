//! Making a single-layer image from a tar, and writing it to a registry or an OCI layout.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::endpoint::Endpoint;
use super::login::Source;
use super::transport::Transport;
use crate::digest::Hashing;
use crate::{Credentials, Digest, Error, Login, Reference, Registries, Result, Settings, oci};

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const TAG_KEY: &str = "org.opencontainers.image.ref.name";

pub struct Export {
    layer: Blob,
    config: Blob,
    manifest: Blob,
}

struct Blob {
    file: NamedTempFile,
    digest: Digest,
    size: u64,
}

impl Blob {
    fn new(write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<Self> {
        let mut file = NamedTempFile::new()?;
        write(file.as_file_mut())?;
        Ok(Self { digest: Digest::of_stream(file.reopen()?)?, size: file.as_file().metadata()?.len(), file })
    }

    fn of(document: &Value) -> Result<Self> {
        Self::new(|file| file.write_all(document.to_string().as_bytes()))
    }

    fn descriptor(&self, media_type: &str) -> Value {
        json!({"mediaType": media_type, "digest": self.digest, "size": self.size})
    }
}

impl Export {
    /// This blocks while it compresses the tar.
    pub fn of(tar: impl Read, settings: &Settings) -> Result<Self> {
        let mut tar = Hashing::new(tar);
        let layer = Blob::new(|file| {
            let mut output = GzEncoder::new(file, Compression::fast());
            io::copy(&mut tar, &mut output).and_then(|_| output.finish()).map(drop)
        })?;
        let rootfs = json!({"type": "layers", "diff_ids": [tar.finish()?]});
        let config =
            Blob::of(&json!({"os": "linux", "architecture": "amd64", "config": settings, "rootfs": rootfs}))?;
        let manifest = Blob::of(&json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.descriptor("application/vnd.oci.image.config.v1+json"),
            "layers": [layer.descriptor("application/vnd.oci.image.layer.v1.tar+gzip")],
        }))?;
        Ok(Self { layer, config, manifest })
    }

    pub fn digest(&self) -> &Digest {
        &self.manifest.digest
    }

    /// Adds the image to the layout in `directory`, and keeps the layout's other tags.
    pub fn write_layout(&self, directory: &Path, tag: &str) -> Result<()> {
        let blobs = directory.join("blobs/sha256");
        let index_file = directory.join("index.json");
        let mut index = json!({"schemaVersion": 2});
        if index_file.exists() {
            index = oci::parse::<serde_json::Map<_, _>>(&fs::read(&index_file)?, "index.json")?.into();
        }
        fs::create_dir_all(&blobs)?;
        for blob in [&self.layer, &self.config, &self.manifest] {
            io::copy(&mut blob.file.reopen()?, &mut File::create(blobs.join(blob.digest.hex()))?)?;
        }
        let mut own = self.manifest.descriptor(MANIFEST_TYPE);
        own["annotations"] = json!({TAG_KEY: tag});
        let manifests = index["manifests"].as_array().into_iter().flatten();
        let others = manifests.filter(|other| other["annotations"][TAG_KEY] != tag);
        index["manifests"] = others.cloned().chain([own]).collect();
        fs::write(directory.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
        Ok(fs::write(index_file, index.to_string())?)
    }

    pub async fn push(
        &self,
        registries: &Registries,
        reference: &Reference,
        credentials: Option<Credentials>,
    ) -> Result<()> {
        let logins = registries.sources(credentials.map(Login::Password).map(Source::Given));
        let endpoint = Endpoint::origin(registries, reference, logins)?.for_push();
        let put = |Transport { client, .. }: &Transport, url: &str, blob: &Blob, media_type| {
            let file = tokio::fs::File::from_std(blob.file.reopen()?);
            let content = tokio_util::io::ReaderStream::with_capacity(file, 256 << 10);
            let request = client.put(url).header(CONTENT_TYPE, media_type).header(CONTENT_LENGTH, blob.size);
            Ok(request.body(reqwest::Body::wrap_stream(content)))
        };
        for blob in [&self.layer, &self.config] {
            let open = |it: &Transport| {
                Ok(it.client.post(format!("{}blobs/uploads/", it.base)).header(CONTENT_LENGTH, 0))
            };
            let opened = endpoint.call(open).await?;
            let place = opened
                .headers()
                .get(LOCATION)
                .and_then(|location| opened.url().join(location.to_str().ok()?).ok());
            let mut place =
                place.ok_or_else(|| Error::Registry("the registry named no place for the upload".into()))?;
            place.query_pairs_mut().append_pair("digest", &blob.digest.to_string());
            endpoint.call(|it| put(it, place.as_str(), blob, "application/octet-stream")).await?;
        }
        let place = |it: &Transport| format!("{}manifests/{}", it.base, reference.tag);
        endpoint.call(|it| put(it, &place(it), &self.manifest, MANIFEST_TYPE)).await.map(drop)
    }
}
