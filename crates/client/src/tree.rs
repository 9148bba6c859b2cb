//! `aenv tree`.

use std::collections::HashMap;

use aenv_api_types::{Tree, TreeNode};
use anyhow::Result;
use reqwest::Method;

use crate::connection::Connection;
use crate::lookup;
use crate::output::{as_text, print};

pub(super) async fn show(server: &Connection, of: Option<String>, as_table: bool) -> Result<()> {
    let of = match of {
        Some(text) if server.find_template(&text).await?.is_some() => Some(text),
        Some(text) => Some(lookup::template(server, &lookup::sandbox(server, &text).await?).await?),
        None => None,
    };
    let request = server.request(Method::GET, &["aenv", "v1", "tree"]).query(&[("of", of)]);
    let tree: Tree = server.send(request).await?.json().await?;
    if tree.truncated {
        eprintln!("Only the newest are shown: name a sandbox or a snapshot to see its lineage alone.");
    }
    if as_table {
        draw(&tree.nodes).iter().try_for_each(|line| print(line))
    } else {
        print(&serde_json::to_string_pretty(&tree)?)
    }
}

fn draw(nodes: &[TreeNode]) -> Vec<String> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    nodes.iter().rev().for_each(|node| children.entry(node.parent.as_deref()).or_default().push(node));
    // Each pending node has the prefix of its own line, and the prefix of its children's lines.
    let tops = children.remove(&None).into_iter().flatten();
    let mut pending: Vec<_> = tops.map(|node| (node, String::new(), String::new())).collect();
    let mut lines = Vec::new();
    while let Some((node, before, indent)) = pending.pop() {
        lines.push(format!("{before}{}", describe(node)));
        for (index, child) in children.remove(&Some(&node.id[..])).into_iter().flatten().enumerate() {
            let (branch, trunk) = if index == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            pending.push((child, format!("{indent}{branch}"), format!("{indent}{trunk}")));
        }
    }
    lines
}

fn describe(node: &TreeNode) -> String {
    let rollback = node.rolled_back_to.as_ref().map(|target| format!("rolled back to {target}"));
    let details: Vec<_> =
        node.names.iter().chain(&node.state).chain(&rollback).map(|text| as_text(text)).collect();
    format!("{} {}  {}", node.kind, node.id, details.join(", ")).trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_hang_beneath_their_parents_oldest_first() {
        let node = |(id, parent): (&str, Option<&str>)| TreeNode {
            id: id.into(),
            kind: "fork".into(),
            parent: parent.map(Into::into),
            ..TreeNode::default()
        };
        let nodes =
            [("a", None), ("b", Some("a")), ("c", Some("a")), ("d", Some("b")), ("e", None)].map(node);
        assert_eq!(draw(&nodes), ["fork a", "├─ fork b", "│  └─ fork d", "└─ fork c", "fork e"]);
    }
}
