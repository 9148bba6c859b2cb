//! Makes a tree of a YAML document, with its aliases, merge keys and variables resolved.

use std::collections::{HashMap, HashSet};

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use crate::node::{Content, Node};
use crate::variables::Variables;
use crate::{Error, Result};

const MAX_DEPTH: usize = 32;
const MERGE_KEY: &str = "<<";

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    variables: &'a Variables<'a>,
    anchors: HashMap<usize, Node>,
}

pub(crate) fn parse<'a>(text: &'a str, variables: &'a Variables<'a>) -> Result<Node> {
    let mut reader = Reader { events: Parser::new_from_str(text), variables, anchors: HashMap::new() };
    let document = reader.node(0, false)?.unwrap_or(Node { line: 1, content: Content::Null });
    match reader.node(0, false)? {
        Some(second) if second.content != Content::Null => {
            Err(second.error("a second document starts: keep one"))
        }
        _ => Ok(document),
    }
}

impl Reader<'_> {
    /// Returns `None` at the end of a list, a mapping or the text.
    fn node(&mut self, depth: usize, is_key: bool) -> Result<Option<Node>> {
        let is_framing =
            |event: &_| matches!(event, Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd);
        let Some(next) = self.events.find(|next| !matches!(next, Ok((event, _)) if is_framing(event))) else {
            return Ok(None);
        };
        let (event, span) = next.map_err(|error| {
            Error::at(
                error.marker().line(),
                format!("this is not YAML ({}): check its indentation and quotes", error.info()),
            )
        })?;
        let line = span.start.line();
        check_depth(depth, line)?;
        let (content, anchor, tag) = match event {
            Event::Alias(anchor) => {
                let node = self
                    .anchors
                    .get(&anchor)
                    .ok_or_else(|| Error::at(line, "the alias is inside its own anchor: move it out"))?;
                return self.copy(node, depth, line).map(Some);
            }
            Event::Scalar(text, style, anchor, tag) => {
                let is_plain = style == ScalarStyle::Plain && tag.is_none() && !is_key;
                let content = match &*text {
                    "" | "~" | "null" | "Null" | "NULL" if is_plain => Content::Null,
                    "True" | "TRUE" | "False" | "FALSE" if is_plain => Content::Text(text.to_lowercase()),
                    _ if is_key => Content::Text(text.into()),
                    _ => Content::Text(
                        self.variables.expand(&text, &|_| None).map_err(|why| Error::at(line, why))?,
                    ),
                };
                (content, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => {
                let items = std::iter::from_fn(|| self.node(depth + 1, false).transpose());
                (Content::List(items.collect::<Result<_>>()?), anchor, tag)
            }
            Event::MappingStart(anchor, tag) => (Content::Map(self.entries(depth + 1)?), anchor, tag),
            _ => return Ok(None),
        };
        if let Some(tag) = tag.filter(|tag| !tag.is_yaml_core_schema()) {
            return Err(Error::at(
                line,
                format!("aenv does not support the tag !{}: leave it out", tag.suffix),
            ));
        }
        let node = Node { line, content };
        if anchor != 0 {
            self.anchors.insert(anchor, self.copy(&node, depth, line)?);
        }
        Ok(Some(node))
    }

    /// A mapping's own keys win over merged ones, and earlier merged ones over later ones.
    fn entries(&mut self, depth: usize) -> Result<Vec<(Node, Node)>> {
        let (mut entries, mut merged, mut keys) = (Vec::new(), Vec::new(), HashSet::new());
        while let Some(key) = self.node(depth, true)? {
            let value =
                self.node(depth, false)?.ok_or_else(|| key.error("the key has no value: give it one"))?;
            match (key.text()?, value) {
                (MERGE_KEY, Node { content: Content::List(mappings), .. }) => merged.extend(mappings),
                (MERGE_KEY, mapping) => merged.push(mapping),
                (name, value) if keys.insert(name.to_owned()) => entries.push((key, value)),
                (name, _) => return Err(key.error(format!("{name} is given twice: keep one"))),
            }
        }
        for mapping in merged {
            for (key, value) in mapping.entries()? {
                if keys.insert(key.string()?) {
                    entries.push((key.clone(), value.clone()));
                }
            }
        }
        Ok(entries)
    }

    /// Aliases of aliases could make a short file fill the memory, or the stack.
    fn copy(&self, node: &Node, depth: usize, line: usize) -> Result<Node> {
        let (size, height) = node.measure();
        check_depth(depth + height, line)?;
        self.variables.spend(size).map(|()| node.clone()).map_err(|why| Error::at(line, why))
    }
}

fn check_depth(depth: usize, line: usize) -> Result<()> {
    match depth > MAX_DEPTH {
        true => {
            Err(Error::at(line, format!("it is nested over the limit of {MAX_DEPTH} levels: flatten it")))
        }
        false => Ok(()),
    }
}
