//! Every test of this crate runs on SQLite, or on the PostgreSQL server whose URL is in `AENV_TEST_POSTGRES`.

use aenv_types::{Id, NodeId, Project, Template, TemplateId};
use futures_util::future::join_all;
use tempfile::TempDir;

use super::*;
use crate::database::sql;

pub(crate) const SANDBOX_V1: &str = r#"{"id":"a","snapshot":"b","state":{"parked":{"since":"2026-01-01T00:00:00Z","time_left":{"secs":5,"nanos":0}}},"access_token":"t","started_at":"2026-01-01T00:00:00Z","settings":{"template":"c","template_name":"base","shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"metadata":{"k":"v"},"env":{},"on_timeout":"kill"}}"#;
const TEMPLATE_V1: &str = r#"{"id":"a","snapshot":"b","shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"source":{"sandbox":"c"},"created_at":"2026-01-01T00:00:00Z"}"#;

/// For a catalog, and for a test's own files.
pub(crate) struct Place {
    pub(crate) directory: TempDir,
    pub(crate) location: Location,
}

async fn place() -> Place {
    let directory = tempfile::tempdir().unwrap();
    let Ok(server) = std::env::var("AENV_TEST_POSTGRES") else {
        return Place { location: Location::File(directory.path().join("db")), directory };
    };
    let name = format!("test{}", Id::random());
    let first = Location::Postgres(format!("{server}/postgres").parse().unwrap());
    // A locale in which text does not sort by its bytes.
    let create = format!("CREATE DATABASE {name} TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'");
    sql(create.leak()).run(&Database::open(&first, &[]).await.unwrap()).await.unwrap();
    Place { directory, location: Location::Postgres(format!("{server}/{name}").parse().unwrap()) }
}

pub(crate) async fn open() -> (Place, Catalog) {
    let place = place().await;
    let catalog = Catalog::open(&place.location, NodeId::random()).await.unwrap();
    catalog.join(&()).await.unwrap();
    (place, catalog)
}

pub(crate) async fn another_node(catalog: &Catalog) -> Catalog {
    let other = catalog.as_node(NodeId::random());
    other.join(&()).await.map(|()| other).unwrap()
}

fn id<T: From<Id>>(text: &str) -> T {
    Id::try_from(text.to_owned()).unwrap().into()
}

pub(crate) fn template(name: &str) -> Template {
    Template {
        id: TemplateId::random(),
        names: vec![name.into()],
        ..serde_json::from_str(TEMPLATE_V1).unwrap()
    }
}

#[tokio::test]
async fn a_version_9_catalog_opens_whole_beside_its_own_server() {
    const BUILD: &str = r#"{"id":"d","project":"default","family":"app","names":[],"shape":{"vcpus":1,"memory_mib":256,"disk_mib":64},"progress":"waiting","created_at":"2026-01-01T00:00:00Z","updated_at":"2026-01-01T00:00:00Z"}"#;
    const QUOTA: &str = r#"{"running":3,"vcpus":null,"memory_mib":null,"sandboxes":null,"templates":7}"#;
    let place = place().await;
    let old = Database::open(&place.location, &MIGRATIONS[..9]).await.unwrap();
    for (insert, record) in [
        ("INSERT INTO nodes VALUES ('n', '', 0, $1)", "null"),
        (
            "INSERT INTO sandboxes VALUES ('a', $1, NULL, 1, TRUE, 'default', 1, 256, 'n', 't', 'a')",
            SANDBOX_V1,
        ),
        ("INSERT INTO templates VALUES ('a', $1, 1, 'c', 1, NULL, 'default', NULL, 'c')", TEMPLATE_V1),
        ("INSERT INTO names VALUES ('default', $1, 'a')", "app"),
        ("INSERT INTO builds VALUES ('d', $1, 'app', 1, FALSE, 'default', 'n')", BUILD),
        ("INSERT INTO build_logs VALUES ('d', 0, $1)", r#"{"at":"2026-01-01T00:00:00Z","text":"FROM base"}"#),
        ("INSERT INTO quotas VALUES ('default', $1)", QUOTA),
    ] {
        sql(insert).bind(record).run(&old).await.unwrap();
    }

    let catalog = Catalog::open(&place.location, id("n")).await.unwrap();
    let own = catalog.of(&Project::default());
    assert_eq!(Catalog::inspect(&place.location).await.unwrap(), 15);
    assert_eq!(catalog.own_sandboxes().await.unwrap().len(), 1);
    assert_eq!(catalog.access_tokens("").await.unwrap(), [("a".into(), "t".into())]);
    assert_eq!(own.template("app").await.unwrap().unwrap().id, id("a"));
    assert_eq!(own.log(&id("d"), 0, 9).await.unwrap()[0].text, "FROM base");
    assert_eq!(
        own.quota().await.unwrap(),
        Quota { running: Some(3), templates: Some(7), ..Quota::default() }
    );
    assert_eq!(own.uncounted_templates().await.unwrap(), [id("a")]);
    let job = catalog.due_jobs(None).await.unwrap().pop().unwrap();
    assert_eq!(catalog.take_job(&job).await.unwrap().unwrap().1, JobState::InputLost);

    // The older server's rows have all that a release tests.
    let running = SANDBOX_V1.replace(r#""parked":{"since""#, r#""running":{"deadline""#);
    let insert =
        sql("INSERT INTO sandboxes VALUES ('b', $1, NULL, 1, FALSE, 'default', 1, 256, 'n', 't', 'b')");
    insert.bind(running).run(&old).await.unwrap();
    for (sandbox, owner) in [("a", None), ("b", Some(id("n")))] {
        catalog.release_sandbox(&id(sandbox), None).await.unwrap();
        assert_eq!(catalog.sandbox(&id(sandbox)).await.unwrap().unwrap().node, owner);
    }

    // The older server's statements still work, also on rows that the new tables refer to.
    let objects = [(id("layer"), 5)].into();
    let lifetime = std::time::Duration::from_secs(60);
    own.hold(&Hold { id: id("a"), kind: HoldKind::Template, objects, lifetime }).await.unwrap();
    own.attach_hold(&id("a")).await.unwrap();
    own.cancel_job(&id("d")).await.unwrap();
    std::mem::forget(own.reserve(&id("d"), Demand::BuildVm(Default::default())).await.unwrap());
    for statement in [
        "INSERT INTO builds VALUES ('e', '', 'app', 1, FALSE, 'default', NULL)",
        "DELETE FROM builds",
        "DELETE FROM templates",
        "DELETE FROM sandboxes",
        "DELETE FROM nodes",
    ] {
        assert!(sql(statement).run(&old).await.unwrap(), "{statement}");
    }
    assert_eq!(own.usage().await.unwrap(), Usage::default());
}

#[tokio::test]
async fn a_name_moves_and_never_hides_an_id() {
    let (_directory, catalog) = open().await;
    let catalog = catalog.of(&Project::default());
    let (old, new) = (template("it's"), template("it's"));
    for template in [&old, &new, &template(old.id.as_str())] {
        catalog.add_template(template).await.unwrap();
    }
    assert_eq!(catalog.template("it's").await.unwrap().as_ref(), Some(&new));
    assert_eq!(catalog.template(old.id.as_str()).await.unwrap(), Some(Template { names: vec![], ..old }));
    catalog.delete_template(&new.id).await.unwrap();
    assert_eq!(catalog.template("it's").await.unwrap(), None);
}

#[tokio::test]
async fn a_name_that_many_claim_at_once_passes_through_them_all() {
    let (_place, catalog) = open().await;
    let (catalog, templates) = (catalog.of(&Project::default()), [(); 8].map(|()| template("app")));
    let losers = join_all(templates.iter().map(|template| catalog.add_template(template))).await;
    let mut holders: Vec<_> = losers.into_iter().flat_map(Result::unwrap).collect();
    holders.push(catalog.template("app").await.unwrap().unwrap().id.to_string());
    let mut ids = templates.map(|template| template.id.to_string());
    holders.sort();
    ids.sort();
    assert_eq!(holders, ids);
}

#[tokio::test]
async fn text_is_compared_by_its_bytes_whatever_it_holds() {
    let (_place, catalog) = open().await;
    let (catalog, names) = (catalog.of(&Project::default()), ["app", "app-x", "app:v1", "app:_", "apple"]);
    let named = Template { names: names.map(Into::into).into(), ..template("") };
    catalog.add_template(&named).await.unwrap();
    assert_eq!(catalog.names_in("app").await.unwrap(), ["app", "app:_", "app:v1"]);
    let starting_with = async |prefix: &str| {
        let query =
            TemplateQuery { prefix: Some(prefix.into()), window: Window::newest(9), ..Default::default() };
        catalog.templates(query).await.unwrap().len()
    };
    assert_eq!([starting_with(&named.id.as_str()[..3]).await, starting_with("\0").await], [1, 0]);
    assert_eq!(catalog.template("app\0").await.unwrap(), None);
}

#[tokio::test]
async fn nodes_that_start_at_once_migrate_once() {
    let place = place().await;
    let count = if matches!(place.location, Location::File(_)) { 1 } else { 4 };
    for opened in join_all((0..count).map(|_| Catalog::open(&place.location, NodeId::random()))).await {
        let versions =
            sql("SELECT COUNT(*) FROM _sqlx_migrations").value::<i64>(&opened.unwrap().database).await;
        assert_eq!(usize::try_from(versions.unwrap()), Ok(MIGRATIONS.len()));
    }
}

#[tokio::test]
async fn a_newer_catalog_asks_for_an_upgrade() {
    let (place, catalog) = open().await;
    sql("UPDATE _sqlx_migrations SET version = 99 WHERE version = 1").run(&catalog.database).await.unwrap();
    assert!(matches!(Catalog::open(&place.location, NodeId::random()).await, Err(Error::TooNew(99))));
    assert!(matches!(Catalog::inspect(&place.location).await, Err(Error::TooNew(99))));
}

#[tokio::test]
async fn an_inspection_migrates_nothing() {
    let new = place().await;
    let old = place().await;
    let _open = Database::open(&old.location, &MIGRATIONS[..9]).await.unwrap();
    for (place, version) in [(&new, 0), (&old, 9), (&new, 0), (&old, 9)] {
        assert_eq!(Catalog::inspect(&place.location).await.unwrap(), version);
    }
}
