use serde_json::json;

use super::*;

/// Names that start with a capital letter are variables, and the others are files.
struct Fake<'a>(&'a [(&'a str, &'a str)]);

impl Host for Fake<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        self.0.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
    }

    fn read(&self, path: &str) -> io::Result<String> {
        self.variable(path).ok_or(io::ErrorKind::NotFound.into())
    }
}

fn service(keys: &str, host: &[(&str, &str)]) -> Result<Service> {
    let text = format!(
        "volumes: {{data: }}\nnetworks: {{back: }}\nservices:\n db: {{image: db}}\n app:\n  image: app\n  {keys}"
    );
    Ok(parse(&text, &Fake(host))?.services.remove("app").unwrap())
}

#[test]
fn short_and_long_forms_mean_the_same() {
    for (short, long) in [
        ("command: sh -c 'echo \"#a b\"' x", r##"command: [sh, -c, 'echo "#a b"', x]"##),
        ("command: 'echo #1'", "command: [echo, '#1']"),
        ("environment: [A=1, B=true, C=, D]", "environment: {A: 1, B: True, C: '', D: }"),
        ("restart: Always", "restart: always"),
        ("build: .", "build: {context: .}"),
        ("depends_on: [db]", "depends_on: {db: {condition: service_started}}"),
        ("networks: [back]", "networks: {back: }"),
        ("ports: ['[::1]:81:80/tcp', 90]", "ports: [{target: 80, published: '81'}, {target: 90}]"),
        ("ports: ['8-9:80-81']", "ports: ['8:80', '9:81']"),
        ("volumes: ['data:/d:ro']", "volumes: [{type: volume, source: data, target: /d/, read_only: yes}]"),
        (
            "volumes: ['./a:/a']",
            "volumes: [{type: bind, source: ./a, target: /a, bind: {create_host_path: true}}]",
        ),
        (
            "healthcheck: {test: exit 0, interval: 90s}",
            "healthcheck: {test: [CMD-SHELL, exit 0], interval: 1m30s}",
        ),
        ("mem_limit: 1g\n  cpus: 0.5", "deploy: {resources: {limits: {memory: 1024M, cpus: '0.50'}}}"),
        ("extra_hosts: ['a:::1', b=10.0.0.1]", "extra_hosts: {a: '[::1]', b: 10.0.0.1}"),
        ("ulimits: {nofile: 9}", "ulimits: {nofile: {soft: 9, hard: 9}}"),
    ] {
        assert_eq!(service(short, &[]).unwrap(), service(long, &[]).unwrap(), "{short}");
        assert_ne!(service(short, &[]), service("", &[]), "{short}");
    }
}

#[test]
fn variables_expand_as_in_compose() {
    let host = [("SET", "x"), ("EMPTY", ""), (".env", "SET=hidden\nFILE=${SET}y")];
    for (text, expected) in [
        ("$SET ${SET}s $FILE $NONE.", "x xs xy ."),
        ("$$SET $$$SET $ 5$ $1 \\$SET", "$SET $x $ 5$ $1 \\x"),
        ("${EMPTY-a}|${EMPTY:-b}|${NONE-c}|${SET:-d}", "|b|c|x"),
        ("${EMPTY+a}|${EMPTY:+b}|${NONE+c}|${SET:+d}", "a|||d"),
        ("${NONE:-${NONE:-$SET}} ${SET:-${NONE?no}} ${NONE:-{a}}", "x x {a}"),
    ] {
        assert_eq!(service(&format!("user: '{text}'"), &host).unwrap().container["User"], expected);
    }
    let project = parse("services: {a: {image: '$ONE${TWO:-2}'}}", &Fake(&[])).unwrap();
    assert_eq!(project.unset_variables, ["ONE".into()].into());
}

#[test]
fn files_of_variables_are_read_as_people_write_them() {
    let text = "# note\n\nexport A = one # note\nB='$A\n\\'' # note\nC=\"$A\\t\\$A\\\"\"\nD: a#b\nSET\nNONE\nE=\nF=file";
    let expected = json!(["A=one", "B=$A\n'", "C=one\t$A\"", "D=a#b", "E=", "F=own", "SET=x"]);
    for text in [text.into(), text.replace('\n', "\r"), format!("\u{FEFF}{}\r\n", text.replace('\n', "\r\n"))]
    {
        let keys = "env_file: [vars, {path: none, required: false}]\n  environment: {F: own}";
        assert_eq!(service(keys, &[("vars", &text), ("SET", "x")]).unwrap().container["Env"], expected);
    }
    let error = service("env_file: vars", &[("vars", "A='1\n2'\nnot this")]).unwrap_err();
    assert!(error.to_string().starts_with("vars, line 3: "), "{error}");
}

#[test]
fn anchors_merge_and_windows_changes_nothing() {
    let text = "x-a: &a {image: a, user: a}\nx-b: &b {user: b, tty: true}\nservices:\n  first: *a\n  main:\n    <<: [*a, *b]\n    image: own\n    command: |\n      one\n      'two\n      three'\n  tool: {image: t, profiles: [debug]}\n";
    let project = parse(text, &Fake(&[])).unwrap();
    assert_eq!((project.main.as_str(), project.services.len()), ("main", 2));
    let Service { image, container, .. } = &project.services["main"];
    assert_eq!(
        json!([image, container["User"], container["Tty"], container["Cmd"]]),
        json!(["own", "a", true, ["one", "two\nthree"]])
    );
    assert_eq!(parse(&format!("\u{FEFF}{}", text.replace('\n', "\r\n")), &Fake(&[])), Ok(project));
    assert_eq!(parse(text, &Fake(&[("COMPOSE_PROFILES", "debug")])).unwrap().services.len(), 3);
}

#[test]
fn what_is_not_honoured_is_refused_with_its_line() {
    for (keys, line, words) in [
        ("devices: [/dev/kvm]", 7, "the key `devices`"),
        ("deploy:\n    resources:\n      reservations:\n        devices: []", 10, "the key `devices`"),
        ("networks:\n    back:\n      ipv4_address: 10.0.0.2", 9, "the key `ipv4_address`"),
        ("network_mode: host", 7, "`network_mode: host`"),
        ("networks: [front]", 7, "not declared"),
        ("volumes:\n  - logs:/logs", 8, "./logs"),
        ("depends_on: [cache]", 7, "no service cache"),
        ("image: again", 7, "given twice"),
        ("user: ${WHO:?say who}", 7, "say who"),
        ("user: ${WHO", 7, "starts no variable"),
        ("ports: ['53:53/udp']", 7, "only TCP"),
        ("ports: ['1-2000']", 7, "limit of 1024"),
        ("ports: !reset []", 7, "!reset"),
        ("pull_policy: weekly", 7, "`pull_policy: weekly`"),
        ("cpus: -1", 7, "no count of CPUs"),
        ("env_file: missing", 7, "cannot read missing"),
        ("user: a: b", 7, "not YAML"),
    ] {
        let error = service(keys, &[]).unwrap_err();
        assert!(error.line == line && error.message.contains(words), "{keys}: {error}");
    }
}

#[test]
fn a_short_file_cannot_fill_the_memory() {
    let aliases: String = (1..30).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    let doubling = format!("A=a\n{}", "A=$A$A\n".repeat(64));
    for (text, dotenv) in [(format!("x-0: &a0 a\n{aliases}"), ""), (String::new(), &doubling)] {
        assert!(parse(&text, &Fake(&[(".env", dotenv)])).unwrap_err().message.contains("limit of 16 MiB"));
    }
}
