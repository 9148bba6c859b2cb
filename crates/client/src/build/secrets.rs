//! `aenv build --secret`.

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Reads the secret that a flag names, as Docker does. Returns its ID and its value.
pub(super) fn read(flag: &str) -> Result<(String, Vec<u8>)> {
    const REMEDY: &str = "write --secret id=NAME,src=FILE or --secret id=NAME,env=VARIABLE";
    let options: Option<HashMap<_, _>> = flag.split(',').map(|option| option.split_once('=')).collect();
    let options = options.context(REMEDY)?;
    ensure!(options.keys().all(|name| ["id", "src", "source", "env", "type"].contains(name)), REMEDY);
    let get = |name| options.get(name).copied();
    let id = get("id").context(REMEDY)?;
    let source = get("src").or(get("source"));
    let is_variable = get("type").map_or(source.is_none() && env::var_os(id).is_some(), |kind| kind == "env");
    let source = source.unwrap_or(id);
    let value = match get("env").or(is_variable.then_some(source)) {
        Some(name) => env::var_os(name)
            .with_context(|| format!("the secret {id} needs the variable {name}: set it"))?
            .into_vec(),
        None => fs::read(source).with_context(|| format!("cannot read the secret {id} from {source}"))?,
    };
    Ok((id.into(), value))
}
