//! How many bytes each project stores.
//!
//! Templates, cached build steps, imports and uploads each have a hold on some objects. Snapshots share most of their
//! layers, so an object counts once, from its first hold until its last one ends.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_types::{Id, TemplateId};
use jiff::Timestamp;

use crate::database::{Statement, Transaction, sql};
use crate::{Excess, ProjectCatalog, Result, nanoseconds, parse};

/// How many expired holds one transaction releases.
const BATCH: i64 = 100;

pub struct Hold {
    /// The ID of the template, step, layer or upload. A hold replaces an earlier one with the same ID.
    pub id: Id,
    pub kind: HoldKind,
    /// The objects and their sizes in bytes. An object that is counted already keeps its recorded size.
    pub objects: BTreeMap<Id, u64>,
    pub lifetime: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::AsRefStr)]
#[strum(serialize_all = "lowercase")]
pub enum HoldKind {
    Template,
    /// A converted layer that no template or step has taken yet.
    Import,
    /// A cached step. These can be evicted.
    Step,
    /// Files for a build. These can be evicted too.
    Upload,
}

/// Why a hold was refused.
#[derive(Debug)]
pub struct Shortfall {
    pub excess: Excess,
    /// How many bytes must be freed for the hold to fit.
    pub bytes: u64,
}

#[derive(Debug, PartialEq)]
pub struct Evicted {
    pub id: Id,
    pub kind: HoldKind,
    pub freed_bytes: u64,
}

impl ProjectCatalog {
    pub async fn stored_bytes(&self) -> Result<u64> {
        while self.release_expired().await? {}
        let mut transaction = self.database.begin().await?;
        let bytes = self.sum(&mut transaction).await?;
        transaction.commit().await.map(|()| bytes)
    }

    /// Adds the hold, unless the project would then store more than its quota allows.
    pub async fn try_hold(&self, hold: &Hold) -> Result<Option<Shortfall>> {
        let quota = self.quota().await?;
        let Some(limit) = quota.storage_bytes() else { return self.hold(hold).await.map(|()| None) };
        while self.release_expired().await? {}

        let mut transaction = self.lock_storage().await?;
        let counted: Vec<Id> = self.find_objects(hold.objects.keys()).ids(&mut transaction).await?;
        let new = hold.objects.iter().filter(|(id, _)| !counted.contains(id));
        let new_bytes: u64 = new.map(|(_, bytes)| bytes).sum();
        let total = self.sum(&mut transaction).await? + new_bytes;
        let shortfall = (total > limit || limit == 0).then(|| Shortfall {
            excess: Excess::of_storage(&self.project, quota, new_bytes),
            bytes: total - limit,
        });
        if shortfall.is_none() {
            self.insert_hold(&mut transaction, hold).await?;
        }
        transaction.commit().await.map(|()| shortfall)
    }

    /// Adds the hold, whatever the quota.
    pub async fn hold(&self, hold: &Hold) -> Result<()> {
        let mut transaction = self.lock_storage().await?;
        self.release(&mut transaction, self.delete_expired()).await?;
        self.insert_hold(&mut transaction, hold).await?;
        transaction.commit().await
    }

    /// Makes a template's hold last for as long as the template exists. If there is no such template, the hold ends.
    pub async fn attach_hold(&self, template: &TemplateId) -> Result<()> {
        let attach = sql("UPDATE storage_holds SET expires_at = 0, \
             template = (SELECT id FROM templates WHERE id = $2) WHERE project = $1 AND id = $2");
        attach.bind(&self.project).bind(template).run(&self.database).await.map(drop)
    }

    /// Postpones a hold's expiry and eviction. Returns whether the hold exists.
    pub async fn renew_hold(&self, id: &Id, lifetime: Duration) -> Result<bool> {
        let renew =
            sql("UPDATE storage_holds SET used_at = $3, expires_at = $4 WHERE project = $1 AND id = $2");
        let now = Timestamp::now();
        let renew = renew.bind(&self.project).bind(id).bind(nanoseconds(now));
        renew.bind(nanoseconds(now + lifetime)).run(&self.database).await
    }

    /// Ends the hold of the step or upload that was used longest ago, unless a running build may need it.
    pub async fn evict_hold(&self) -> Result<Option<Evicted>> {
        let mut transaction = self.lock_storage().await?;
        let oldest = sql("SELECT id, kind FROM storage_holds \
             WHERE project = $1 AND template IS NULL AND kind IN ('step', 'upload') AND used_at < COALESCE( \
             (SELECT MIN(created_at) FROM builds WHERE project = $1 AND NOT has_ended AND node IS NOT NULL), $2) \
             ORDER BY expires_at LIMIT 1");
        let oldest = oldest.bind(&self.project).bind(i64::MAX).rows::<(String, String)>(&mut transaction);
        let Some((id, kind)) = oldest.await?.pop() else { return transaction.commit().await.map(|()| None) };
        let delete = sql("DELETE FROM storage_holds WHERE project = $1 AND id = $2 RETURNING objects");
        let delete = delete.bind(&self.project).bind(&id);
        let id = parse(id)?;
        let kind = if kind == HoldKind::Step.as_ref() { HoldKind::Step } else { HoldKind::Upload };
        let freed_bytes = self.release(&mut transaction, delete).await?.unwrap_or(0);
        transaction.commit().await.map(|()| Some(Evicted { id, kind, freed_bytes }))
    }

    /// Returns those of `objects` that are counted already.
    pub async fn counted_objects(&self, objects: &[Id]) -> Result<Vec<Id>> {
        self.find_objects(objects).ids(&self.database).await
    }

    /// Lists the templates that have no hold, because release 0.1.0 made them or a reindex restored them.
    pub async fn uncounted_templates(&self) -> Result<Vec<TemplateId>> {
        let query = sql("SELECT id FROM templates \
             WHERE project = $1 AND NOT EXISTS (SELECT 1 FROM storage_holds WHERE template = templates.id)");
        query.bind(&self.project).ids(&self.database).await
    }

    async fn lock_storage(&self) -> Result<Transaction> {
        let mut transaction = self.database.begin().await?;
        self.lock_storage_in(&mut transaction).await.map(|()| transaction)
    }

    pub(crate) async fn lock_storage_in(&self, transaction: &mut Transaction) -> Result<()> {
        let lock = sql("INSERT INTO storage_locks (project) VALUES ($1) \
             ON CONFLICT (project) DO UPDATE SET project = $1");
        lock.bind(&self.project).run(transaction).await.map(drop)
    }

    pub(crate) async fn sum(&self, transaction: &mut Transaction) -> Result<u64> {
        let sum = sql(
            "SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM (SELECT bytes FROM stored_objects WHERE project = $1 \
             UNION ALL SELECT used_bytes FROM volumes WHERE project = $1) AS stored",
        );
        sum.bind(&self.project).value(transaction).await.map(i64::unsigned_abs)
    }

    async fn insert_hold(&self, transaction: &mut Transaction, hold: &Hold) -> Result<()> {
        if hold.objects.is_empty() && hold.kind != HoldKind::Template {
            return Ok(());
        }
        let mut count =
            sql("INSERT INTO stored_objects (project, id, bytes, holds) VALUES ").bind(&self.project);
        for (index, (id, bytes)) in hold.objects.iter().enumerate() {
            count.push(if index == 0 { "($1, " } else { ", ($1, " }).push_value(id).push(", ");
            count.push_value(i64::try_from(*bytes).unwrap_or(i64::MAX)).push(", 1)");
        }
        count.push(" ON CONFLICT (project, id) DO UPDATE SET holds = stored_objects.holds + 1");
        if !hold.objects.is_empty() {
            count.run(&mut *transaction).await?;
        }

        // An import's hold has its layer's ID, and ends when something takes that layer.
        let delete = sql("DELETE FROM storage_holds WHERE project = $1").bind(&self.project);
        let mut replaced = among(delete, hold.objects.keys().chain([&hold.id]));
        replaced.push(" RETURNING objects");
        self.release(transaction, replaced).await?;

        let now = Timestamp::now();
        sql("INSERT INTO storage_holds (project, id, kind, objects, used_at, expires_at) \
             VALUES ($1, $2, $3, $4, $5, $6)")
        .bind(&self.project)
        .bind(&hold.id)
        .bind(hold.kind.as_ref())
        .bind(serde_json::to_string(&hold.objects.keys().collect::<Vec<_>>())?)
        .bind(nanoseconds(now))
        .bind(nanoseconds(now + hold.lifetime))
        .run(transaction)
        .await
        .map(drop)
    }

    /// Releases one batch of expired holds, and returns whether there were any.
    async fn release_expired(&self) -> Result<bool> {
        let mut transaction = self.lock_storage().await?;
        let freed = self.release(&mut transaction, self.delete_expired()).await?;
        transaction.commit().await.map(|()| freed.is_some())
    }

    /// Runs `delete`, which must delete holds and return their objects. Returns the bytes freed, or `None` if no
    /// hold was deleted.
    async fn release(&self, transaction: &mut Transaction, delete: Statement) -> Result<Option<u64>> {
        let mut freed = None;
        for objects in delete.records::<Vec<Id>>(&mut *transaction).await? {
            let update = sql("UPDATE stored_objects SET holds = holds - 1 WHERE project = $1");
            among(update.bind(&self.project), &objects).run(&mut *transaction).await?;
            let forget = sql("DELETE FROM stored_objects WHERE project = $1 AND holds <= 0");
            let mut forget = among(forget.bind(&self.project), &objects);
            forget.push(" RETURNING bytes");
            let sizes = forget.column::<i64>(&mut *transaction).await?;
            *freed.get_or_insert(0) += sizes.iter().sum::<i64>().unsigned_abs();
        }
        Ok(freed)
    }

    fn delete_expired(&self) -> Statement {
        let delete =
            sql("DELETE FROM storage_holds WHERE project = $1 AND id IN (SELECT id FROM storage_holds \
             WHERE project = $1 AND template IS NULL AND expires_at <= $2 LIMIT $3) RETURNING objects");
        delete.bind(&self.project).bind(nanoseconds(Timestamp::now())).bind(BATCH)
    }

    fn find_objects<'a>(&self, ids: impl IntoIterator<Item = &'a Id>) -> Statement {
        among(sql("SELECT id FROM stored_objects WHERE project = $1").bind(&self.project), ids)
    }
}

fn among<'a>(mut statement: Statement, ids: impl IntoIterator<Item = &'a Id>) -> Statement {
    statement.push(" AND id").push_in(ids);
    statement
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::builds::tests::requested;
    use crate::tests::{open, template};
    use crate::{Catalog, Quota};
    use aenv_types::Project;

    const MIB: u64 = 1 << 20;

    /// Each object has 1 MiB.
    fn hold(id: &Id, kind: HoldKind, objects: &[&Id]) -> Hold {
        let objects = objects.iter().map(|id| ((*id).clone(), MIB)).collect();
        Hold { id: id.clone(), kind, objects, lifetime: Duration::from_secs(3600) }
    }

    async fn limited_to(catalog: &Catalog, mib: u32) -> ProjectCatalog {
        let quota = Quota { storage_mib: Some(mib), ..Quota::default() };
        catalog.set_quota(&Project::default(), quota).await.unwrap();
        catalog.of(&Project::default())
    }

    #[tokio::test]
    async fn a_layer_counts_once_until_its_last_template_is_deleted() {
        let (_place, catalog) = open().await;
        let own = limited_to(&catalog, 2).await;
        let ([base, top], [parent, child]) =
            ([(); 2].map(|()| Id::random()), ["parent", "child"].map(template));
        own.hold(&hold(&base, HoldKind::Import, &[&base])).await.unwrap();
        for (template, layers) in [(&parent, &[&base][..]), (&child, &[&base, &top])] {
            assert!(own.try_hold(&hold(&template.id, HoldKind::Template, layers)).await.unwrap().is_none());
            own.add_template(template).await.unwrap();
            assert_eq!(own.uncounted_templates().await.unwrap(), std::slice::from_ref(&template.id));
            own.attach_hold(&template.id).await.unwrap();
        }
        for (template, left) in [(&parent, 2 * MIB), (&child, 0)] {
            own.delete_template(&template.id).await.unwrap();
            assert_eq!(own.stored_bytes().await.unwrap(), left);
        }
    }

    #[tokio::test]
    async fn holds_at_once_do_not_overshoot() {
        let (_place, catalog) = open().await;
        let own = limited_to(&catalog, 3).await;
        let holds = [(); 16].map(|()| hold(&Id::random(), HoldKind::Upload, &[&Id::random()]));
        let outcomes = join_all(holds.iter().map(|hold| own.try_hold(hold))).await;
        assert_eq!(outcomes.into_iter().filter_map(Result::unwrap).count(), 13);
        assert_eq!(own.stored_bytes().await.unwrap(), 3 * MIB);
    }

    #[tokio::test]
    async fn only_caches_are_evicted_and_not_what_a_running_build_has_used() {
        let (_place, catalog) = open().await;
        let (own, [import, used, unused]) = (limited_to(&catalog, 3).await, [(); 3].map(|()| Id::random()));
        for (id, kind) in [(&import, HoldKind::Import), (&used, HoldKind::Upload), (&unused, HoldKind::Step)]
        {
            own.hold(&hold(id, kind, &[&Id::random()])).await.unwrap();
        }
        own.add_job(&requested(&catalog).await.id, "plan").await.unwrap();
        assert!(own.renew_hold(&used, Duration::from_secs(60)).await.unwrap());
        let evicted = Evicted { id: unused, kind: HoldKind::Step, freed_bytes: MIB };
        assert_eq!([own.evict_hold().await.unwrap(), own.evict_hold().await.unwrap()], [Some(evicted), None]);
    }
}
