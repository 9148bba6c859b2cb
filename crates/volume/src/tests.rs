//! A volume in SQLite and a directory, against a model in memory.

use std::time::Duration;

use aenv_catalog::{Catalog, InodeKind, Location};
use aenv_store::{Chunks, Store};
use aenv_types::{Id, NodeId, Project};
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{TryStreamExt, stream};
use jiff::Timestamp;
use tempfile::TempDir;

use crate::attributes::User;
use crate::content::{self, CHUNK_SIZE};
use crate::filesystem::ROOT;
use crate::names::Editor;
use crate::{Error, NewAttributes, Paths, Result, Volumes};

struct Fixture {
    home: TempDir,
    volumes: Volumes,
    paths: Paths,
    root: User,
}

/// It keeps journals, as a single node does whose store is elsewhere.
async fn node(home: &TempDir, name: &str) -> Volumes {
    let place = |name| home.path().join(name);
    let catalog = Catalog::open(&Location::File(place(name)), NodeId::random()).await.unwrap();
    let store = Store::open(place("store").to_str().unwrap(), &place("staging")).unwrap();
    Volumes {
        journals: Some(Default::default()),
        ..Volumes::new(catalog, Chunks::new(store, (place("cache"), 0)))
    }
}

impl Fixture {
    async fn new(max_bytes: u64) -> Self {
        let home = tempfile::tempdir().unwrap();
        let volumes = node(&home, "first").await;
        let volume = volumes.create(&Project::default(), "data".into(), max_bytes).await.unwrap();
        Self {
            paths: Paths(volumes.open(&Project::default(), &volume.id)),
            home,
            volumes,
            root: User::default(),
        }
    }

    fn editor(&self, request: Option<&str>) -> Editor<'_> {
        Editor {
            filesystem: &self.paths.0,
            user: &self.root,
            request: request.map(|it| Id::derived(&[it.as_bytes()])),
        }
    }

    async fn put(&self, path: &str, content: &[u8]) -> Result<u64> {
        let body = stream::iter([Ok(Bytes::copy_from_slice(content))]);
        Ok(self.paths.write(path, &NewAttributes::default(), true, body).await?.number)
    }

    async fn get(&self, path: &str) -> Result<Vec<u8>> {
        Ok(self.paths.read(path).await?.1.try_collect::<Vec<_>>().await?.concat())
    }

    /// The bytes that count as used, and the objects in the store.
    async fn usage(&self) -> (u64, usize) {
        let objects = std::fs::read_dir(self.home.path().join("store/chunks")).unwrap().count();
        (self.paths.0.describe().await.unwrap().used_bytes, objects)
    }
}

#[tokio::test]
async fn writes_and_truncations_give_what_a_plain_file_would_have_and_leave_nothing() {
    let (volume, mut random) = (Fixture::new(1 << 30).await, fastrand::Rng::with_seed(1));
    let (number, mut model) = (volume.put("/a/file", b"").await.unwrap(), Vec::new());
    for round in 1..=40u8 {
        let mut offset =
            || usize::try_from(random.u64(..3) * CHUNK_SIZE).unwrap() + random.usize(..9).saturating_sub(2);
        let [start, other] = [offset(), offset()].map(|offset| offset.saturating_sub(3));
        if round % 3 == 0 {
            let new = NewAttributes { size: Some(start as u64), ..Default::default() };
            volume.editor(None).set_attributes(number, &new).await.unwrap();
            model.resize(start, 0);
        } else {
            let end = start + other + 1;
            content::write(&volume.paths.0, number, &[(start as u64, vec![round; end - start].into())])
                .await
                .unwrap();
            model.resize(model.len().max(end), 0);
            model[start..end].fill(round);
        }
        assert!(volume.get("a/file").await.unwrap() == model, "round {round}");
        assert_eq!(volume.usage().await.0, model.len() as u64 + 2 * 4096);
    }
    volume.paths.remove("/a").await.unwrap();
    assert_eq!(volume.usage().await, (0, 0));
}

#[tokio::test]
async fn writers_in_one_chunk_lose_nothing_of_each_other() {
    let volume = Fixture::new(1 << 20).await;
    let number = volume.put("file", b"").await.unwrap();
    let write =
        async |byte: u8| content::write(&volume.paths.0, number, &[(byte.into(), vec![byte].into())]).await;
    assert!(join_all((0..8).map(write)).await.iter().all(Result::is_ok));
    assert_eq!(volume.get("file").await.unwrap(), Vec::from_iter(0..8));
    assert_eq!(volume.usage().await.1, 1);
}

#[tokio::test]
async fn an_upload_that_fails_changes_nothing() {
    let volume = Fixture::new(10_000).await;
    volume.put("file", b"old").await.unwrap();
    assert!(matches!(volume.put("file", &[1; 9000]).await, Err(Error::OverQuota)));
    let broken = stream::iter([Ok(Bytes::from("new")), Err(std::io::ErrorKind::BrokenPipe.into())]);
    volume.paths.write("file", &NewAttributes::default(), true, broken).await.unwrap_err();
    assert_eq!((volume.get("file").await.unwrap(), volume.usage().await), (b"old".into(), (4099, 1)));
}

#[tokio::test]
async fn no_path_or_link_leads_out() {
    let volume = Fixture::new(1 << 20).await;
    volume.put("../../etc/inside", b"own").await.unwrap();
    for (name, target) in
        [("up", "../../.."), ("absolute", "/etc/inside"), ("host", "/etc/passwd"), ("loop", "loop")]
    {
        let kind = InodeKind::Symlink { target: target.into() };
        volume.editor(None).make((ROOT, name.as_bytes()), kind, &NewAttributes::default()).await.unwrap();
    }
    assert_eq!(
        [volume.get("up/etc/inside").await.unwrap(), volume.get("absolute").await.unwrap()],
        [b"own"; 2]
    );
    assert!(matches!(volume.get("host").await, Err(Error::NotFound)));
    assert!(matches!(volume.get("loop").await, Err(Error::Invalid(_))));
    volume.paths.remove("up").await.unwrap();
    let listed = volume.paths.list("/", 2).await.unwrap();
    assert_eq!(
        Vec::from_iter(listed.iter().map(|it| &it.0)),
        ["/absolute", "/etc", "/etc/inside", "/host", "/loop"]
    );
}

#[tokio::test]
async fn only_the_same_request_can_be_repeated_and_no_directory_moves_into_itself() {
    let (volume, new) = (Fixture::new(1 << 20).await, NewAttributes::default());
    let make = async |request| {
        volume.editor(request).make((ROOT, b"a"), InodeKind::Directory { parent: ROOT }, &new).await
    };
    let directory = make(Some("one")).await.unwrap();
    assert_eq!(make(Some("one")).await.unwrap(), directory);
    assert!(matches!(make(Some("other")).await, Err(Error::Exists)));

    let rename = async |request, to| volume.editor(request).rename((ROOT, b"a"), (to, b"b")).await;
    assert!(matches!(rename(None, directory.number).await, Err(Error::Invalid(_))));
    for _ in 0..2 {
        rename(Some("two"), ROOT).await.unwrap();
    }
    assert!(matches!(rename(Some("other"), ROOT).await, Err(Error::NotFound)));
}

#[tokio::test]
async fn a_collection_deletes_only_its_own_catalogs_unused_objects() {
    let volume = Fixture::new(1 << 20).await;
    volume.put("file", b"kept").await.unwrap();
    let [own, foreign] =
        [&*volume.paths.0.id, &Id::random()].map(|it| format!("{it}{}", Id::random()).try_into().unwrap());
    [&own, &foreign].into_iter().for_each(|object| volume.paths.0.chunks.put(object, b"left").unwrap());
    volume.volumes.collect().await.unwrap();
    assert_eq!(volume.usage().await.1, 3);
    crate::collect::collect(&volume.volumes, Timestamp::now() + Duration::from_secs(1)).await.unwrap();
    assert_eq!([&own, &foreign].map(|object| volume.paths.0.chunks.get(object).is_ok()), [false, true]);
    assert_eq!(volume.get("file").await.unwrap(), b"kept");
}

#[tokio::test]
async fn another_node_restores_a_copy_from_the_journal_before_and_after_a_checkpoint() {
    let volume = Fixture::new(1 << 20).await;
    let count =
        |shelf: &str| std::fs::read_dir(volume.home.path().join("store").join(shelf)).unwrap().count();
    for (name, rounds) in [("second", 3), ("third", 40)] {
        for round in 0..rounds {
            volume.put(&format!("{name}/{}", round % 7), &[round]).await.unwrap();
        }
        volume.paths.remove(&format!("{name}/1")).await.unwrap();
        volume.volumes.collect().await.unwrap();
        volume.put("last", name.as_bytes()).await.unwrap();
        assert!(count("journals") < 30);

        let other = node(&volume.home, name).await;
        let lost = other.of_others().await.unwrap().into_iter().filter(|lost| lost.id == volume.paths.0.id);
        assert_eq!(other.restore(lost.collect()).await.unwrap(), 1);
        let id = other.copy_of(&volume.paths.0.id).await.unwrap().unwrap();
        let copy = Paths(other.open(&Project::default(), &id));
        assert_eq!(copy.list("/", 2).await.unwrap(), volume.paths.list("/", 2).await.unwrap());
        assert_eq!(copy.0.describe().await.unwrap().used_bytes, volume.usage().await.0);
        volume.paths.remove("last").await.unwrap();
        assert_eq!(copy.read("last").await.unwrap().1.try_collect::<Vec<_>>().await.unwrap(), [name]);
        if name == "second" {
            other.delete(&Project::default(), id).await.unwrap();
            other.collect().await.unwrap();
            assert!(other.of_others().await.unwrap().is_empty(), "a copy that was deleted stays deleted");
        } else {
            other.forget(&volume.paths.0.id).await.unwrap();
            assert_eq!(count("chunks"), 9);
        }
    }
}
