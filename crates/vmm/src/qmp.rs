//! QEMU's monitor protocol: one line of JSON for each command, reply and event.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::backend::Instance;

pub(crate) struct Qmp(BufReader<UnixStream>);

impl Qmp {
    pub(crate) async fn connect(vm: &Instance) -> Result<Self> {
        let mut qmp = Self(BufReader::new(vm.connect().await?));
        qmp.read().await?;
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub(crate) async fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.0.write_all(json!({"execute": command, "arguments": arguments}).to_string().as_bytes()).await?;
        loop {
            let mut message = self.read().await?;
            if let Some(error) = message.get("error") {
                bail!("{command}: {}", error["desc"]);
            }
            if let Some(value) = message.get_mut("return") {
                return Ok(value.take());
            }
        }
    }

    async fn read(&mut self) -> Result<Value> {
        let mut line = String::new();
        (&mut self.0).take(64 << 10).read_line(&mut line).await?;
        serde_json::from_str(&line).context("its monitor closed")
    }
}
