//! Dockerfiles and contexts, and the plans that they give. tests/e2e compares the results with buildah's.
#![cfg(test)]

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::time::SystemTime;

use aenv_build_plan::{Action, Base, Launch, Run, Source};
use aenv_dockerfile::{Options, Remote, Template, Translation, translate};
use aenv_types::Defaults;
use anyhow::{Result, ensure};
use tempfile::TempDir;

struct Project(TempDir);

impl Project {
    /// Each file holds its own name.
    fn with(files: &str) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        files.split_whitespace().for_each(|name| project.write(name, name));
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("context").join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn translate(&self, text: impl AsRef<[u8]>, options: &Options) -> Result<Translation> {
        self.write("../Dockerfile", text);
        translate(&self.path("../Dockerfile"), &self.path(""), options, self)
    }

    /// `body` is that of the only stage.
    fn stage(&self, body: &str) -> Translation {
        self.translate(format!("FROM image\n{body}"), &Options::default()).unwrap()
    }

    fn refusal(&self, text: impl AsRef<[u8]>) -> String {
        format!("{:#}", self.translate(text, &Options::default()).err().expect("it is refused"))
    }
}

/// Every download is the context's `file`, and a revision is the context's directory of that name.
impl Remote for Project {
    fn image(&self, name: &str) -> Result<Template> {
        ensure!(name != "missing", "no such image");
        let env = [("PATH".into(), "/bin".into())].into();
        let defaults = Defaults { env, cmd: vec!["sh".into()], ..Defaults::default() };
        Ok(Template { id: name.into(), defaults })
    }

    fn download(&self, _: &str) -> Result<PathBuf> {
        Ok(self.path("file"))
    }

    fn check_out(&self, _: &str, revision: &str, _: bool) -> Result<(PathBuf, String)> {
        Ok((self.path(revision), "abc123".into()))
    }
}

fn options(args: &[(&str, &str)], target: Option<&str>) -> Options {
    let args = args.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Options { args, target: target.map(Into::into), secrets: ["given".into(), "unused".into()].into() }
}

fn last_run(translation: &Translation) -> Run {
    match &translation.plan.stages.last().unwrap().steps.last().unwrap().action {
        Action::Run(run) => run.clone(),
        other => panic!("{other:?}"),
    }
}

/// Each copy as `NAME NAME -> TARGET`, with the names in its tar.
fn copies(translation: &Translation) -> Vec<String> {
    let describe = |action: &Action| {
        let Action::Copy { source: Source::Upload { key, .. }, target } = action else { return None };
        let mut tar = Vec::new();
        translation.uploads.iter().find(|upload| upload.key() == key).unwrap().write(&mut tar).unwrap();
        let mut archive = tar::Archive::new(&tar[..]);
        let names =
            archive.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
        Some(format!("{} -> {}", names.collect::<Vec<_>>().join(" "), target.path))
    };
    translation.plan.stages[0].steps.iter().filter_map(|step| describe(&step.action)).collect()
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    let clean =
        "FROM image AS a\nENV A=1 \\\n B=2\nRUN a \\\n b\nRUN <<E\nc\nE\nCOPY <<E /f\nd\nE\nCMD [\"x\"]\n";
    let meaning = |text: &[u8]| {
        let mut plan = Project::with("file").translate(text, &Options::default()).unwrap().plan;
        plan.stages[0].steps.iter_mut().for_each(|step| step.place.clear());
        plan
    };
    let keywords = ["FROM", "AS", "ENV", "RUN", "COPY", "CMD"];
    for variant in [
        clean.replace('\n', "\r\n").into_bytes(),
        format!("\u{FEFF}{}", clean.trim_end()).into(),
        keywords.iter().fold(clean.to_owned(), |text, word| text.replace(word, &word.to_lowercase())).into(),
        clean.replace("\\\n", "\\ \t\n  # a comment \\\n\n").into(),
        clean.replace("RUN ", "\t RUN\t").into(),
        format!("\u{FEFF}# syntax=docker/dockerfile:1\r\n#Escape = `\r\n{}", clean.replace('\\', "`")).into(),
        [b"# caf\xE9\n# escape=`\n", clean.as_bytes()].concat(),
    ] {
        assert_eq!(meaning(&variant), meaning(clean.as_bytes()), "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn commands_take_their_forms() {
    for (body, argv) in [
        ("RUN echo $A # b", &["/bin/sh", "-c", "echo $A # b"][..]),
        ("RUN [\"echo\", \\\n \"$A\"]", &["echo", "$A"]),
        ("RUN [ -f a ]", &["/bin/sh", "-c", "[ -f a ]"]),
        ("SHELL [\"bash\", \"-ec\"]\nRUN --network=host a", &["bash", "-ec", "a"]),
        ("RUN <<-E\n\t# a\n\n\tb \\\n\tE", &["/bin/sh", "-c", "# a\n\nb \\\n"]),
        ("RUN a <<A && b 3<< 'B'\n1\nA\n2\nB", &["/bin/sh", "-c", "a <<A && b 3<< 'B'\n1\nA\n2\nB"]),
        ("RUN a '<<A' <<<b $((1 << 2))", &["/bin/sh", "-c", "a '<<A' <<<b $((1 << 2))"]),
    ] {
        assert_eq!(last_run(&Project::with("file").stage(body)).argv, argv);
    }
    let script = last_run(&Project::with("file").stage("RUN <<E\n#! /bin/env -S a b\nc\nE"));
    assert_eq!(script.argv[4..], ["#! /bin/env -S a b\nc\n", "/bin/env", "-S a b"]);
}

#[test]
fn variables_have_their_scopes() {
    let given = options(&[("GIVEN", "given"), ("no_proxy", "p"), ("TYPO", "")], None);
    for (body, expected) in [
        ("ENV A=$GLOBAL$GIVEN$TARGETARCH", "A="),
        ("ARG GLOBAL TARGETARCH UNSET GIVEN=default", "GIVEN=given GLOBAL=amd64 TARGETARCH=amd64"),
        ("ENV A=1\nENV A=2 B=$A C=\"x y\"=", "A=2 B=1 C=x y="),
        ("ENV A  one \"two\" $PATH", "A=one two /bin"),
        ("ENV GIVEN=env\nARG GIVEN", "GIVEN=given"),
        ("ARG GIVEN\nENV GIVEN=env A=1\nARG A", "A=1 GIVEN=env"),
        ("ARG A=1\nENV B=2\nFROM first", "A=1 B=2"),
        ("ARG A=1\nENV B=2\nFROM image", ""),
    ] {
        let text = format!("ARG GLOBAL=$TARGETARCH GIVEN\nFROM image AS first\n{body}\nRUN env");
        let translation = Project::with("file").translate(text, &given).unwrap();
        let mut env = last_run(&translation).env;
        assert_eq!([env.remove("PATH").unwrap(), env.remove("no_proxy").unwrap()], ["/bin", "p"]);
        assert_eq!(
            env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" "),
            expected
        );
        assert!(!translation.plan.defaults.env.contains_key("GLOBAL"));
        assert_eq!(translation.warnings, ["--build-arg TYPO has no effect, because no ARG declares it"]);
    }
}

#[test]
fn an_entrypoint_drops_only_an_inherited_command() {
    for (body, started) in [
        ("LABEL a=b", None),
        ("ENTRYPOINT [\"e\"]", Some("e")),
        ("CMD [\"c\"]\nENTRYPOINT [\"e\"]", Some("e c")),
        ("CMD [\"c\"]\nFROM first\nENTRYPOINT e", Some("/bin/sh -c e")),
        ("ENTRYPOINT [\"e\"]\nFROM first\nCMD c", Some("e /bin/sh -c c")),
        ("CMD []", Some("")),
    ] {
        let translation =
            Project::with("file").translate(format!("FROM image AS first\n{body}"), &Options::default());
        let command = match translation.unwrap().plan.launch {
            Launch::Inherit => None,
            Launch::Nothing => Some(String::new()),
            Launch::Start(start) | Launch::InheritOr(start) => Some(start.argv.join(" ")),
        };
        assert_eq!(command.as_deref(), started, "{body}");
    }
}

#[test]
fn only_the_stages_that_the_target_needs_are_planned() {
    let text = "FROM one AS A\nFROM missing\nONBUILD RUN x\nFROM scratch AS b\nFROM a AS c\nCOPY --from=2 x y\nFROM b";
    let bases = |target| {
        let plan = Project::with("file").translate(text, &options(&[], target))?.plan;
        anyhow::Ok(plan.stages.into_iter().map(|stage| stage.base).collect::<Vec<_>>())
    };
    assert_eq!(bases(None).unwrap(), [Base::Scratch, Base::Stage(0)]);
    assert_eq!(bases(Some("C")).unwrap(), [Base::Template("one".into()), Base::Scratch, Base::Stage(0)]);
    assert!(format!("{:#}", bases(Some("d")).unwrap_err()).ends_with("choose among a, b, c"));
}

#[test]
fn sources_and_destinations_are_found() {
    let project = Project::with("a.txt b.txt [id].js src/c src/deep/d logs/old logs/keep ../outside");
    project.write(".dockerignore", "\u{FEFF}logs\r\n!logs/keep\r\n**/d\r\n");
    symlink("/src", project.path("link")).unwrap();
    symlink("../../a.txt", project.path("src/up")).unwrap();
    for (body, expected) in [
        ("COPY a.txt b", &["a.txt -> /b"][..]),
        (
            "WORKDIR /x\nWORKDIR y/../z\nCOPY ../a.txt .\nCOPY [\"/b.txt\", \"../a b/\"]",
            &["a.txt -> /x/z/", "b.txt -> /x/a b/"],
        ),
        ("COPY *.txt [id].js /to", &["a.txt b.txt [id].js -> /to/"]),
        ("COPY src logs /to/", &[". c deep up . keep -> /to/"]),
        ("COPY link/up l*/[c-k]* /", &["up c . keep -> /"]),
        ("COPY --parents src/c **/keep /to", &[". src src/c . logs logs/keep -> /to/"]),
        ("COPY --parents src/./deep /to", &[". deep -> /to/"]),
        ("COPY --exclude=b* --exclude=deep *.txt src /to", &["a.txt . c up -> /to/"]),
        ("COPY nothing* logs/o* /to/", &[]),
        ("COPY <<one <<two /to/\n1\none\n2\ntwo", &["one two -> /to/"]),
    ] {
        assert_eq!(copies(&project.stage(body)), expected);
    }
    symlink("../outside", project.path("escape")).unwrap();
    assert!(project.refusal("FROM image\nCOPY escape /").contains("has no escape"));
    assert!(project.refusal("FROM image\nCOPY logs/old /").contains("logs/old is hidden by"));
    project.write("../Dockerfile.dockerignore", "*\n!logs");
    assert_eq!(copies(&project.stage("COPY . .")), [". logs logs/keep logs/old -> /"]);
}

#[test]
fn add_unpacks_what_is_an_archive_by_its_content() {
    let (project, mut tar) = (Project::with("inside fake.tar"), tar::Builder::new(Vec::new()));
    tar.append_path_with_name(project.path("inside"), "inside").unwrap();
    let mut compressed = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    compressed.write_all(&tar.into_inner().unwrap()).unwrap();
    project.write("real", compressed.finish().unwrap());
    project.write("zeros", [0; 2048]);
    assert_eq!(
        copies(
            &project
                .stage("ADD fake.tar real zeros /a\nADD real /b\nCOPY real /c\nADD --unpack=false real /d")
        ),
        ["fake.tar -> /a/", "inside -> /a/", "zeros -> /a/", "inside -> /b/", "real -> /c", "real -> /d"]
    );
}

#[test]
fn a_url_is_a_file_or_a_repository() {
    let body =
        "ADD http://h/a%20b?c/d /\nADD http://h/..%2Fx /\nADD --checksum=ABC http://h/r.git#v1:docs /r";
    let expected = ["a b -> /", "__unnamed__ -> /", ". index -> /r"];
    assert_eq!(copies(&Project::with("file v1/docs/index v1/other").stage(body)), expected);
}

#[test]
fn a_plan_has_only_the_secrets_that_are_given_and_used() {
    let text = "FROM image\nRUN --mount=type=secret,id=given,env=A --mount=type=secret,id=absent a";
    let translation = Project::with("file").translate(text, &options(&[], None)).unwrap();
    let Run { mounts, secret_env, .. } = last_run(&translation);
    assert_eq!((mounts, secret_env), (vec![], [("A".into(), "given".into())].into()));
    assert_eq!(translation.secrets, ["given".into()].into());
}

#[test]
fn onbuild_runs_in_the_next_stage_alone() {
    let text = "FROM image AS a\nONBUILD RUN <<E\nx\nE\nFROM a AS b\nRUN y\nFROM b";
    let plan = Project::with("file").translate(text, &Options::default()).unwrap().plan;
    let titles = plan.stages.iter().map(|stage| stage.steps.iter().map(|step| &*step.title).collect());
    assert_eq!(titles.collect::<Vec<Vec<_>>>(), [&[][..], &["RUN <<E", "RUN y"], &[]]);
}

#[test]
fn a_key_stands_for_names_modes_and_content_but_not_times() {
    let project = Project::with("a");
    let upload = || project.stage("COPY . /").uploads.remove(0);
    let first = upload();
    File::open(project.path("a")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(upload().key(), first.key());

    let mut keys = vec![first.key().clone()];
    for change in [
        |project: &Project| project.write("a", "b"),
        |project: &Project| fs::set_permissions(project.path("a"), Permissions::from_mode(0o700)).unwrap(),
        |project: &Project| fs::rename(project.path("a"), project.path("b")).unwrap(),
    ] {
        change(&project);
        assert!(!keys.contains(upload().key()));
        keys.push(upload().key().clone());
    }
    project.write("a", "c");
    assert!(first.write(std::io::sink()).unwrap_err().to_string().contains("changed while it was read"));
}

#[test]
fn a_copied_document_expands_unless_its_name_is_quoted() {
    for (opener, expected) in [("<<E", "'/bin'\n"), ("<<\"E\"", "'$PATH'\n")] {
        let (mut tar, mut text) = (Vec::new(), String::new());
        Project::with("file").stage(&format!("COPY {opener} /f\n'$PATH'\nE")).uploads[0]
            .write(&mut tar)
            .unwrap();
        tar::Archive::new(&tar[..])
            .entries()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .read_to_string(&mut text)
            .unwrap();
        assert_eq!(text, expected);
    }
}

#[test]
fn a_refusal_names_the_line_and_the_cause() {
    let project = Project::with("file");
    for (instruction, cause) in [
        ("RNU a", "\"RNU\" is not an instruction"),
        ("RUN", "RUN has no arguments"),
        ("RUN <<E\nnever", "the here-document never ends"),
        ("RUN --mount=type=secret,id=a,required b", "the secret a is required"),
        ("RUN --mount=type=cache b", "the mount has no target"),
        ("RUN --mount=tagret=/a b", "a mount has no option \"tagret\""),
        ("RUN --mount=type=tmpfs,target=/a,size=1x b", "size=1x is not a size"),
        ("RUN --network=other a", "RUN --network=other is not supported"),
        ("ONBUILD FROM a", "ONBUILD cannot hold FROM"),
        ("COPY https://example.com/a /", "COPY takes no URL"),
        ("ADD --checksum=sha256:00 https://example.com/a /", "the download has the checksum sha256:3b9c"),
        ("ADD --checksum=abd git@example.com:a /", "HEAD is the commit abc123"),
        ("COPY file", "COPY lacks a source or a destination"),
        ("COPY absent /", "the context"),
        ("COPY [a /", "[a is not a pattern"),
        ("COPY --chmod=u+q file /", "\"u+q\" is not a mode"),
        ("COPY --chown app file /", "--chown has no value"),
        ("COPY --from=first a b", "the stage first does not come before this one"),
        ("COPY --from=missing a b", "no such image"),
        ("ENV A=1 B", "B has no value"),
        ("ARG A = 1", "= has no name"),
        ("USER app # a comment", "write USER NAME"),
        ("SHELL bash -c", "SHELL takes a JSON array"),
        ("FROM image AS First", "the stage at line 1 has the same name"),
        ("FROM $UNSET", "$UNSET is empty"),
        ("FROM --platform=linux/arm64 image", "sandboxes cannot run linux/arm64"),
    ] {
        let refusal = project.refusal(format!("FROM image AS first\nRUN a \\\n b\n{instruction}"));
        assert!(refusal.contains(&format!("Dockerfile: line 4: {cause}")), "{refusal}");
    }
    for (text, cause) in [
        (&b"# nothing"[..], "Dockerfile: there is no FROM"),
        (b"RUN a\nFROM image", "Dockerfile: line 1: only ARG"),
        (b"# escape=/\nFROM image", "Dockerfile: line 1: \"/\" cannot be"),
        (b"FROM missing AS a\nFROM a", "Dockerfile: line 1: no such image"),
        (b"FROM image\nENV A=caf\xE9", "Dockerfile: line 2: this is not UTF-8"),
        (b"\xFF\xFEF\0", "is not UTF-8"),
    ] {
        assert!(project.refusal(text).contains(cause), "{}", project.refusal(text));
    }
}

#[test]
fn a_short_file_cannot_make_a_huge_plan() {
    let project = Project::with("file");
    let doubled = |keyword, times| {
        format!("{keyword} A=xxxxxxxxxxxxxxxx\n{}", format!("{keyword} A=$A$A\n").repeat(times))
    };
    let many: String = (0..20).map(|number| format!("ENV V{number}=$A\n")).collect();
    for (body, cause) in [
        (doubled("ARG", 40), "128 KiB"),
        (doubled("ENV", 40), "128 KiB"),
        (format!("ENV A={}", "${B:-".repeat(100_000)), "32 deep"),
        (doubled("ENV", 12) + &"RUN a\n".repeat(1000), "32 MiB"),
        (doubled("ENV", 12) + &"WORKDIR $A\n".repeat(1000), "32 MiB"),
        (doubled("ENV", 12) + &many, "1 MiB"),
        (format!("RUN {}", "a".repeat(200_000)), "line 2: a command or an argument of 200000 bytes"),
    ] {
        let refusal = project.refusal(format!("FROM image\n{body}"));
        assert!(refusal.contains(cause) && refusal.len() < 1000, "{refusal}");
    }
}

#[test]
fn a_chain_of_stages_of_any_length_is_planned_in_order() {
    let link = |number: usize| match number % 2 {
        0 => format!("FROM s{} AS s{number}\n", number - 1),
        _ => format!("FROM scratch AS s{number}\nCOPY --from=s{} a b\n", number - 1),
    };
    let text = format!("FROM image AS s0\n{}", (1..=20_000).map(link).collect::<String>());
    let stages = Project::with("file").translate(text, &Options::default()).unwrap().plan.stages;
    assert_eq!((stages.len(), &stages[20_000].base), (20_001, &Base::Stage(19_999)));
    assert_eq!(stages[19_999].steps.len(), 1);
}

#[test]
fn what_only_containers_use_is_kept() {
    let body = "ARG P=80\nLABEL a=b \"c d\"=$P\nEXPOSE $P 53/UDP\nSTOPSIGNAL SIGINT\nVOLUME /data\n\
        HEALTHCHECK --interval=1m30s --retries=2 CMD test -e /well";
    let kept = Project::with("a").stage(body).plan.defaults.container;
    assert_eq!(kept.labels, [("a".into(), "b".into()), ("c d".into(), "80".into())].into());
    assert_eq!(Vec::from_iter(kept.exposed_ports), ["53/udp", "80/tcp"]);
    assert_eq!(
        (Vec::from_iter(kept.volumes), kept.stop_signal),
        (vec!["/data".into()], Some("SIGINT".into()))
    );
    let check = kept.health_check.unwrap();
    assert_eq!(check.test.unwrap(), ["CMD-SHELL", "test -e /well"]);
    assert_eq!((check.interval, check.retries), (Some(90_000_000_000), Some(2)));
}
