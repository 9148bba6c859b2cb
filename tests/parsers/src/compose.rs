//! Compose files. What follows the input's first NUL is its `.env`, and every other file of variables.

use std::io;

use aenv_compose::{Host, parse};

use crate::{MIB, memory};

struct Files<'a>(&'a str);

impl Host for Files<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        (name == "HOME").then(|| "/home/é".into())
    }

    fn read(&self, _: &str) -> io::Result<String> {
        Ok(self.0.into())
    }
}

pub fn check(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    let read = |text: &str| {
        let (file, variables) = text.split_once('\0').unwrap_or((text, ""));
        memory::within(192 * MIB, || parse(file, &Files(variables)))
    };
    let outcome = read(text);
    if !text.contains('\r') {
        assert_eq!(read(&format!("\u{FEFF}{}", text.replace('\n', "\r\n"))), outcome);
    }
    let Ok(project) = outcome else { return false };
    let named = project.services.values().flat_map(|service| &service.depends_on).map(|it| &it.service);
    assert!(named.chain([&project.main]).all(|name| project.services.contains_key(name)));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let file = r#"x-base: &base {image: "app:${TAG:-${HOME:+1}}", restart: on-failure:3}
services:
  app:
    <<: *base
    build: {context: ., args: [A, B=$$1]}
    command: sh -c 'echo $A'
    env_file: [{path: vars, required: false}]
    depends_on: {db: {condition: service_healthy}}
    networks: {back: {aliases: [www]}}
    ports: ["127.0.0.1:80-81:90-91/tcp", {target: 1, published: 2}]
    volumes: [./a:/a:ro, data:/d, {type: tmpfs, target: /t, tmpfs: {size: 1m, mode: 01777}}]
    secrets: [key]
  db:
    image: db
    network_mode: none
    healthcheck: {test: [CMD, "true"], interval: 1m30s, retries: 3}
    deploy: {resources: {limits: {cpus: 0.5, memory: 1.5g}}}
    ulimits: {nofile: {soft: 1, hard: 2}}
networks: {back: {internal: true}}
volumes: {data: }
secrets: {key: {file: key}}
"#;
    let variables = "# note\nexport A=1 # note\nB='$A\n'\nC=\"${A:?no}\\n\"\nHOME";
    vec![format!("{file}\0{variables}").into()]
}
