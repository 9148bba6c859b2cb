//! The lineage of sandboxes, forks and snapshots.

use std::collections::{HashMap, HashSet};

use aenv_catalog::{Descent, Lineage, Sandbox, Template};
use aenv_messages::{Tree, TreeNode};
use aenv_store::Id;
use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::extract::{Query, SandboxId};
use crate::{Caller, Error, Result};

/// Of sandboxes, of ended ones and of snapshots, each.
const MOST: u32 = 10_000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Subject {
    /// A sandbox or a snapshot, for its whole lineage, or a template. By default all that exist, with their ancestors.
    of: Option<String>,
}

type Member = (TreeNode, Option<Descent>);

/// Show what sandboxes and snapshots come from
#[utoipa::path(get, path = "/aenv/v1/tree", params(Subject),
    responses((status = 200, description = "The lineage", body = Tree)))]
pub(super) async fn tree(caller: Caller, Query(Subject { of }): Query<Subject>) -> Result<Json<Tree>> {
    let subject = match of {
        Some(name) => Some(find(&caller, &name).await?),
        None => None,
    };
    let founder = subject.as_ref().and_then(|(_, descent)| Some(&descent.as_ref()?.founder));
    let Lineage { sandboxes, ended, snapshots } = caller.catalog.lineage(founder, MOST).await?;
    let truncated =
        [sandboxes.len(), snapshots.len(), founder.map_or(0, |_| ended.len())].contains(&(MOST as usize));

    let mut ended: HashMap<_, _> =
        ended.iter().map(|it| (it.sandbox.id.clone(), of_sandbox(&it.sandbox, true))).collect();
    let mut pending: Vec<_> = subject.iter().cloned().chain(snapshots.into_iter().map(of_template)).collect();
    pending.extend(sandboxes.iter().map(|sandbox| of_sandbox(sandbox, false)));
    if founder.is_some() {
        pending.extend(ended.values().cloned());
    }
    let mut nodes: HashMap<_, _> = pending.iter().map(|(node, _)| (node.id.clone(), node.clone())).collect();
    // A rollback may lead to a founder's template, which must not then hang beneath a founder.
    let mut tops = Vec::new();
    while let Some((child, descent)) = pending.pop() {
        tops.extend(
            descent.iter().filter(|it| it.founder.as_str() == child.id).map(|it| it.parent.to_string()),
        );
        let Some(Descent { founder, parent }) = descent.filter(|it| !nodes.contains_key(it.parent.as_str()))
        else {
            continue;
        };
        let ancestor = match ended.remove(&parent) {
            Some(sandbox) => sandbox,
            None => match caller.catalog.template(parent.as_str()).await?.filter(|it| it.id == parent) {
                Some(template) => of_template(template),
                None => gone(&parent, Some(founder).filter(|it| *it != parent)),
            },
        };
        nodes.insert(parent.to_string(), ancestor.0.clone());
        pending.push(ancestor);
    }

    for top in tops {
        nodes.entry(top).and_modify(|node| node.parent = None);
    }
    let mut nodes: Vec<_> = nodes.into_values().collect();
    nodes.sort_by(|one, other| (one.created_at, &one.id).cmp(&(other.created_at, &other.id)));
    if let Some((template, None)) = &subject {
        nodes = beneath(&template.id, &nodes);
    }
    Ok(Json(Tree { nodes, truncated }))
}

async fn find(caller: &Caller, name: &str) -> Result<Member> {
    if let Ok(id) = SandboxId::parse(name) {
        if let Some(sandbox) = caller.catalog.sandbox(&id).await? {
            return Ok(of_sandbox(&sandbox, false));
        }
        if let Some(ended) = caller.catalog.ended(&id).await? {
            return Ok(of_sandbox(&ended.sandbox, true));
        }
    }
    let message = || format!("no sandbox, snapshot or template {name:?} was found: see `aenv tree`");
    let template = caller.templates.look_up(name).await?;
    template.map(of_template).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, message()))
}

fn of_sandbox(sandbox: &Sandbox, has_ended: bool) -> Member {
    let descent = sandbox.descent();
    let living = if sandbox.state.is_paused() { "paused" } else { "running" };
    let node = TreeNode {
        id: sandbox.id.to_string(),
        kind: if descent.parent == sandbox.settings.template { "sandbox" } else { "fork" }.into(),
        parent: Some(descent.parent.to_string()),
        names: Vec::new(),
        state: Some(if has_ended { "ended" } else { living }.into()),
        rolled_back_to: sandbox.rolled_back.as_ref().map(|(_, target)| target.to_string()),
        created_at: Some(sandbox.started_at),
    };
    (node, Some(descent))
}

fn of_template(template: Template) -> Member {
    let descent = template.descent();
    let node = TreeNode {
        id: template.id.to_string(),
        kind: if descent.is_some() { "snapshot" } else { "template" }.into(),
        parent: descent.as_ref().map(|descent| descent.parent.to_string()),
        names: template.names,
        created_at: Some(template.created_at),
        ..TreeNode::default()
    };
    (node, descent)
}

/// Its own parent went with it, so it is put beneath its founder.
fn gone(id: &Id, founder: Option<Id>) -> Member {
    let parent = founder.as_ref().map(Id::to_string);
    let node = TreeNode { id: id.to_string(), kind: "gone".into(), parent, ..TreeNode::default() };
    (node, founder.map(|founder| Descent { parent: founder.clone(), founder }))
}

fn beneath(top: &str, nodes: &[TreeNode]) -> Vec<TreeNode> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    nodes.iter().for_each(|node| children.entry(node.parent.as_deref()).or_default().push(node.id.as_str()));
    let (mut pending, mut found) = (vec![top], HashSet::new());
    while let Some(id) = pending.pop() {
        found.insert(id);
        pending.extend(children.remove(&Some(id)).unwrap_or_default());
    }
    nodes.iter().filter(|node| found.contains(node.id.as_str())).cloned().collect()
}
