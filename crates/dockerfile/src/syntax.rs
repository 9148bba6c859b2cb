//! From text to instructions: directives, comments, continuations, flags and here-documents.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use crate::container::FOR_CONTAINERS;
use crate::words;

const KEYWORDS: [&str; 13] = [
    "ADD",
    "ARG",
    "CMD",
    "COPY",
    "ENTRYPOINT",
    "ENV",
    "FROM",
    "ONBUILD",
    "RUN",
    "SHELL",
    "USER",
    "VOLUME",
    "WORKDIR",
];

pub(crate) struct Dockerfile {
    pub(crate) escape: char,
    pub(crate) instructions: Vec<Instruction>,
}

/// One instruction. Its text is as written, with quotes and variables.
#[derive(Clone)]
pub(crate) struct Instruction {
    /// The line on which the instruction starts.
    pub(crate) line: Line,
    /// The keyword, in upper case.
    pub(crate) keyword: &'static str,
    /// Each name, without its dashes, and its value, which may be empty.
    pub(crate) flags: Vec<(String, String)>,
    pub(crate) arguments: String,
    pub(crate) heredocs: Vec<Heredoc>,
}

#[derive(Clone)]
pub(crate) struct Heredoc {
    /// The word that opens it, such as `<<-"EOF"`.
    pub(crate) opener: String,
    pub(crate) name: String,
    /// The document's text. After `<<-`, leading tabs are removed from each line.
    pub(crate) body: String,
}

impl Heredoc {
    pub(crate) fn is_quoted(&self) -> bool {
        self.opener.contains(['"', '\'', '\\'])
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Line(usize);

impl fmt::Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "line {}", self.0)
    }
}

impl Instruction {
    /// As in Docker, what is not quite a JSON array is the shell form.
    pub(crate) fn exec_form(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.arguments).ok()
    }

    /// The arguments, followed by their here-documents.
    pub(crate) fn with_heredocs(&self) -> String {
        let documents = self.heredocs.iter().flat_map(|heredoc| ["\n", &heredoc.body, &heredoc.name]);
        [self.arguments.as_str()].into_iter().chain(documents).collect()
    }

    /// The instruction on one line, for the log.
    pub(crate) fn title(&self) -> String {
        let flags = self.flags.iter().map(|(name, value)| match value.as_str() {
            "" => format!("--{name}"),
            _ => format!("--{name}={value}"),
        });
        let words = flags.chain(self.arguments.split_whitespace().map(Into::into));
        words.fold(self.keyword.into(), |title, word| title + " " + &word)
    }
}

pub(crate) fn parse(text: &str) -> Result<Dockerfile> {
    let lines: Vec<_> = text.lines().collect();
    let mut reader = Reader { escape: escape_of(&lines)?, lines, next: 0 };
    let mut instructions = Vec::new();
    while let Some(first) = reader.significant_line() {
        let line = Line(reader.next);
        instructions.push(reader.instruction(line, first).context(line)?);
    }
    Ok(Dockerfile { escape: reader.escape, instructions })
}

/// Parses what an `ONBUILD` holds. Its errors and its steps will name `line`.
pub(crate) fn trigger(text: &str, line: Line) -> Result<Instruction> {
    let mut reader = Reader { escape: '\\', lines: text.lines().collect(), next: 0 };
    let first = reader.significant_line().context("ONBUILD has no instruction: add one")?;
    let instruction = reader.instruction(line, first).context("in ONBUILD")?;
    let keyword = instruction.keyword;
    ensure!(
        !["FROM", "MAINTAINER", "ONBUILD"].contains(&keyword),
        "ONBUILD cannot hold {keyword}: remove it"
    );
    Ok(instruction)
}

/// Directives are the comments of the form `# name=value` that come before all else.
fn escape_of(lines: &[&str]) -> Result<char> {
    let directives = lines.iter().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    for (number, (name, value)) in (1..).zip(directives) {
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("syntax" | "check", _) => {}
            ("escape", "`") => return Ok('`'),
            ("escape", other) if other != "\\" => {
                bail!("{}: {other:?} cannot be the escape character: use \\ or `", Line(number))
            }
            _ => break,
        }
    }
    Ok('\\')
}

struct Reader<'a> {
    lines: Vec<&'a str>,
    next: usize,
    escape: char,
}

impl<'a> Reader<'a> {
    /// Returns the next line that is neither empty nor a comment.
    fn significant_line(&mut self) -> Option<&'a str> {
        let is_significant = |line: &&str| line.trim_start().chars().next().is_some_and(|first| first != '#');
        self.next += self.lines[self.next..].iter().position(is_significant)? + 1;
        Some(self.lines[self.next - 1])
    }

    fn join_continuations(&mut self, first: &'a str) -> String {
        let mut whole = String::new();
        let mut line = first;
        while let Some(start) = line.trim_end().strip_suffix(self.escape)
            && !start.ends_with(self.escape)
        {
            whole += start;
            line = self.significant_line().unwrap_or_default();
        }
        whole + line
    }

    fn instruction(&mut self, line: Line, first: &'a str) -> Result<Instruction> {
        let text = self.join_continuations(first);
        let (word, mut rest) = words::first(&text, self.escape);
        let keyword =
            KEYWORDS.into_iter().chain(FOR_CONTAINERS).find(|keyword| keyword.eq_ignore_ascii_case(word));
        let escape = self.escape;
        let keyword = keyword.with_context(|| {
            format!(
                "{word:?} is not an instruction: check its spelling, or end the line before with {escape}"
            )
        })?;
        let mut flags = Vec::new();
        while rest.starts_with("--") {
            let (flag, after) = words::first(rest, self.escape);
            let (name, value) = flag[2..].split_once('=').unwrap_or((&flag[2..], ""));
            rest = after;
            if name.is_empty() {
                break;
            }
            flags.push((name.to_ascii_lowercase(), value.into()));
        }
        let mut instruction =
            Instruction { line, keyword, flags, arguments: rest.into(), heredocs: Vec::new() };
        ensure!(!rest.is_empty(), "{keyword} has no arguments: add them, or remove it");
        let own = if keyword == "ONBUILD" { words::first(rest, escape).0 } else { keyword };
        if ["RUN", "COPY", "ADD"].iter().any(|it| it.eq_ignore_ascii_case(own))
            && instruction.exec_form().is_none()
        {
            instruction.heredocs = self.heredocs(rest)?;
        }
        let bodies = instruction.heredocs.iter().map(|heredoc| &heredoc.body);
        ensure!(
            !bodies.chain([&text]).any(|text| text.contains(char::REPLACEMENT_CHARACTER)),
            "this is not UTF-8 text: save the file as that"
        );
        Ok(instruction)
    }

    /// Takes the body of each here-document that `arguments` open.
    fn heredocs(&mut self, arguments: &str) -> Result<Vec<Heredoc>> {
        let words = words::split(arguments, '\\');
        let mut heredocs = Vec::new();
        for (index, word) in words.iter().enumerate() {
            let Some(rest) = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<") else {
                continue;
            };
            let (strips_tabs, joined) = rest.strip_prefix('-').map_or((false, rest), |rest| (true, rest));
            let apart = words.get(index + 1).filter(|_| joined.is_empty()).unwrap_or(&"");
            let name = [joined, apart].concat().replace(['"', '\'', '\\'], "");
            if name.is_empty() || name.contains('<') {
                continue;
            }
            match self.body(&name, strips_tabs) {
                Some(body) => heredocs.push(Heredoc { opener: [word, *apart].concat(), name, body }),
                // This `<<` opens no document. It may be a shift, as in `$((1 << 2))`.
                None if joined.is_empty() => {}
                None => bail!(
                    "the here-document never ends: close it with {name} alone on a line, with no spaces"
                ),
            }
        }
        Ok(heredocs)
    }

    fn body(&mut self, end: &str, strips_tabs: bool) -> Option<String> {
        let strip = |line: &&'a str| if strips_tabs { line.trim_start_matches('\t') } else { *line };
        let lines = self.lines[self.next..].iter().map(strip);
        let length = lines.clone().position(|line| line == end)?;
        let body = lines.take(length).flat_map(|line| [line, "\n"]).collect();
        self.next += length + 1;
        Some(body)
    }
}
