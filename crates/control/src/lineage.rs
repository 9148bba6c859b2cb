//! The lineage of sandboxes, forks and snapshots.

use std::collections::{HashMap, HashSet};

use aenv_api_types::{Tree, TreeNode};
use aenv_catalog::Lineage;
use aenv_types::{Descent, Id, Reason, Sandbox, Source, Template, TemplateId};

use crate::{Error, ProjectControl, Result, parse_sandbox_id};

/// The limit for each of these: sandboxes, ended sandboxes, snapshots, and lookups of older ancestors.
const MAX_RECORDS: u32 = 10_000;

#[derive(Clone)]
struct Member {
    node: TreeNode,
    descent: Option<Descent>,
    /// The template that the first sandbox of its lineage, the founder, was created from.
    base: Option<TemplateId>,
}

/// Returns the whole lineage of the sandbox or snapshot `of`, or what descends from it if it is a template.
/// Without `of`, returns all that exist, with their ancestors.
pub async fn lineage(project: &ProjectControl, of: Option<&str>) -> Result<Tree> {
    let catalog = &project.records.catalog;
    let subject = match of {
        Some(name) => Some(find(project, name).await?),
        None => None,
    };
    let founder = subject.as_ref().and_then(|it| Some(&it.descent.as_ref()?.founder));
    let Lineage { sandboxes, ended, snapshots } = catalog.lineage(founder, MAX_RECORDS).await?;
    let mut truncated = [sandboxes.len(), snapshots.len(), founder.map_or(0, |_| ended.len())]
        .contains(&(MAX_RECORDS as usize));

    let mut ended: HashMap<_, _> = ended
        .iter()
        .map(|it| (Id::clone(&it.sandbox.id), of_sandbox(&it.sandbox, Some(it.termination.reason))))
        .collect();
    let mut pending: Vec<_> = subject.iter().cloned().chain(snapshots.into_iter().map(of_template)).collect();
    pending.extend(sandboxes.iter().map(|sandbox| of_sandbox(sandbox, None)));
    if founder.is_some() {
        pending.extend(ended.values().cloned());
    }
    let mut nodes: HashMap<_, _> = pending.iter().map(|it| (it.node.id.clone(), it.node.clone())).collect();
    let mut tops = Vec::new();
    let mut lookups = 0..MAX_RECORDS;
    while let Some(Member { node, descent, base }) = pending.pop() {
        let Some(Descent { founder, parent }) = descent else { continue };
        // A founder's template is a top of the tree, even if a rollback to it gives it a parent in this lineage.
        tops.extend((founder.as_str() == node.id).then(|| parent.to_string()));
        if !nodes.contains_key(parent.as_str()) {
            let ancestor = match ended.remove(&parent) {
                Some(sandbox) => sandbox,
                None if lookups.next().is_none() => {
                    truncated = true;
                    gone(&parent, &founder, None)
                }
                None => ancestor(project, &parent, &founder).await?,
            };
            nodes.insert(parent.to_string(), ancestor.node.clone());
            pending.push(ancestor);
        }
        // A founder that is gone came from the same template as its own forks and snapshots.
        if let (true, Some(base), Some(node)) = (parent == *founder, base, nodes.get_mut(parent.as_str()))
            && node.parent.is_none()
        {
            node.parent = Some(base.to_string());
            let descent = Some(Descent { founder, parent: base.into() });
            pending.push(Member { node: node.clone(), descent, base: None });
        }
    }

    for top in tops {
        nodes.entry(top).and_modify(|node| node.parent = None);
    }
    let mut nodes: Vec<_> = nodes.into_values().collect();
    nodes.sort_by(|one, other| (one.created_at, &one.id).cmp(&(other.created_at, &other.id)));
    if let Some(Member { node: template, descent: None, .. }) = &subject {
        nodes = beneath(&template.id, &nodes);
    }
    Ok(Tree { nodes, truncated })
}

/// What the changes in `snapshot` are counted from, when they are to be made to `template`.
///
/// That is `template` if the snapshot descends from it, or from a sandbox that had been captured as it. Otherwise it is
/// the template that the snapshot's lineage began with.
pub(crate) async fn origin(
    project: &ProjectControl,
    snapshot: &Template,
    template: &Template,
) -> Result<Template> {
    let mut member = of_template(snapshot.clone());
    let mut base = member.base.clone();
    let mut branched_at = snapshot.created_at;
    for _ in 0..MAX_RECORDS {
        let Some(Descent { founder, parent }) = member.descent else { break };
        let is_its_source = matches!(&template.source, Source::Sandbox(id) if **id == parent);
        if parent == *template.id || (is_its_source && template.created_at <= branched_at) {
            return Ok(template.clone());
        }
        // The founder's parent is its template, which the loop must not follow into another lineage.
        if member.node.id == founder.as_str() {
            break;
        }
        member = ancestor(project, &parent, &founder).await?;
        branched_at = member.node.created_at.unwrap_or(branched_at);
        base = member.base.clone().or(base);
    }
    let Some(base) = base.filter(|base| *base != template.id) else { return Ok(template.clone()) };
    project.templates.look_up(base.as_str()).await?.ok_or_else(|| {
        Error::Invalid(format!(
            "{} comes from the template {base}, which is deleted, so its changes are not known: start from a snapshot \
             that it descends from",
            snapshot.id
        ))
    })
}

async fn ancestor(project: &ProjectControl, id: &Id, founder: &Id) -> Result<Member> {
    let catalog = &project.records.catalog;
    let sandbox = id.clone().into();
    Ok(if let Some(template) = catalog.template(id.as_str()).await?.filter(|it| *it.id == *id) {
        of_template(template)
    } else if let Some(sandbox) = catalog.sandbox(&sandbox).await? {
        of_sandbox(&sandbox, None)
    } else if let Some(ended) = catalog.ended(&sandbox).await? {
        of_sandbox(&ended.sandbox, Some(ended.termination.reason))
    } else {
        gone(id, founder, catalog.parent_of_deleted(id).await?)
    })
}

async fn find(project: &ProjectControl, name: &str) -> Result<Member> {
    if let Ok(id) = parse_sandbox_id(name) {
        if let Some(sandbox) = project.records.catalog.sandbox(&id).await? {
            return Ok(of_sandbox(&sandbox, None));
        }
        if let Some(ended) = project.records.catalog.ended(&id).await? {
            return Ok(of_sandbox(&ended.sandbox, Some(ended.termination.reason)));
        }
    }
    let message = || format!("no sandbox, snapshot or template {name:?} was found: see `aenv tree`");
    let template = project.templates.look_up(name).await?;
    template.map(of_template).ok_or_else(|| Error::NotFound(message()))
}

fn of_sandbox(sandbox: &Sandbox, reason: Option<Reason>) -> Member {
    let descent = sandbox.descent();
    let node = TreeNode {
        id: sandbox.id.to_string(),
        kind: if descent.parent == *sandbox.settings.template { "sandbox" } else { "fork" }.into(),
        parent: Some(descent.parent.to_string()),
        names: Vec::new(),
        state: Some(sandbox.state_name(reason.is_some()).into()),
        reason: reason.map(|reason| reason.name().into()),
        rolled_back_to: sandbox.rolled_back.as_ref().map(|(_, target)| target.to_string()),
        created_at: Some(sandbox.started_at),
    };
    Member { node, descent: Some(descent), base: Some(sandbox.settings.template.clone()) }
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
    Member { node, descent, base: template.base }
}

/// Stands in for a deleted ancestor. If its `parent` is not known, it goes beneath the founder.
fn gone(id: &Id, founder: &Id, parent: Option<Id>) -> Member {
    let parent = parent.or_else(|| (founder != id).then(|| founder.clone()));
    let node = TreeNode {
        id: id.to_string(),
        kind: "gone".into(),
        parent: parent.as_ref().map(Id::to_string),
        ..TreeNode::default()
    };
    Member {
        node,
        descent: parent.map(|parent| Descent { parent, founder: founder.clone().into() }),
        base: None,
    }
}

fn beneath(top: &str, nodes: &[TreeNode]) -> Vec<TreeNode> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    nodes.iter().for_each(|node| children.entry(node.parent.as_deref()).or_default().push(node.id.as_str()));
    let mut pending = vec![top];
    let mut found = HashSet::new();
    while let Some(id) = pending.pop() {
        found.insert(id);
        pending.extend(children.remove(&Some(id)).unwrap_or_default());
    }
    nodes.iter().filter(|node| found.contains(node.id.as_str())).cloned().collect()
}
