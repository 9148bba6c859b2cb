//! The filters of lists of sandboxes.

use aenv_control::{Fragment, Prefilter, Window, check_search};
use aenv_types::Sandbox;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::{Caller, Error, Result};

pub(crate) const LIVING: [&str; 2] = ["running", "paused"];

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Filter {
    /// Pairs that must all match, as a form: `key=value&other=value`.
    metadata: Option<String>,
    /// `running`, `paused`, or several with commas between. Under `/aenv/v1/` also `ended`.
    state: Option<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    /// What the ID starts with.
    prefix: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct Searched {
    /// Part of a name, in any letter case.
    search: Option<String>,
}

impl Searched {
    pub(crate) fn text(&self) -> Result<&str> {
        let text = self.search.as_deref().unwrap_or_default().trim();
        Ok(check_search(text).map(|()| text)?)
    }
}

/// Returns the items of `known` that the comma-separated `list` names, or all of them if it names none.
pub(crate) fn chosen<'a>(what: &str, list: Option<&str>, known: &[&'a str]) -> Result<Vec<&'a str>> {
    let find = |name: &str| {
        let unknown =
            || Error::invalid(format!("the {what} {name:?} is unknown: use {}", known.join(" or ")));
        known.iter().copied().find(|own| own.eq_ignore_ascii_case(name)).ok_or_else(unknown)
    };
    let names = list.unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty());
    let chosen = names.map(find).collect::<Result<Vec<_>>>()?;
    Ok(if chosen.is_empty() { known.into() } else { chosen })
}

impl Filter {
    pub(crate) fn states<'a>(&self, known: &[&'a str]) -> Result<Vec<&'a str>> {
        chosen("state", self.state.as_deref(), known)
    }

    fn pairs(&self) -> Vec<(String, String)> {
        // Clients encode each key and value, then the pairs as a form, and then that as a parameter.
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = form_urlencoded::parse(self.metadata.as_deref().unwrap_or_default().as_bytes());
        pairs.map(|(key, value)| (decode(&key), decode(&value))).collect()
    }

    /// Whether every sandbox in the right state passes.
    pub(crate) fn is_empty(&self) -> bool {
        [&self.metadata, &self.template, &self.prefix].iter().all(|it| it.is_none())
            && self.started_after.is_none()
    }

    pub(crate) fn prefilter(&self) -> Prefilter {
        let texts = [&self.template, &self.prefix].into_iter().flatten().map(|text| Fragment::Text(text));
        Prefilter::default()
            .and(texts)
            .and(self.pairs().iter().map(|(key, value)| Fragment::Pair(key, value)))
    }

    /// Tests a sandbox against every filter except `state`.
    pub(crate) fn matcher(&self) -> impl Fn(&Sandbox) -> bool {
        let metadata = self.pairs();
        let prefix = self.prefix.as_deref().unwrap_or_default().to_ascii_lowercase();

        move |Sandbox { id, started_at, settings, .. }| {
            let is_its_template = |wanted: &String| {
                [settings.template.as_str(), settings.public_template_id()].contains(&wanted.as_str())
                    || settings.template_name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(wanted))
            };
            metadata.iter().all(|(key, value)| settings.metadata.get(key) == Some(value))
                && id.as_str().starts_with(&prefix)
                && self.template.as_ref().is_none_or(is_its_template)
                && self.started_after.is_none_or(|time| *started_at > time)
        }
    }

    pub(crate) async fn living(
        &self,
        caller: &Caller,
        states: &[&str],
        window: Window,
    ) -> Result<Vec<Sandbox>> {
        let Some(is_paused) = is_paused(states) else { return Ok(Vec::new()) };
        Ok(caller.records.sandboxes(window, is_paused, &self.prefilter(), self.matcher()).await?)
    }
}

/// Returns `None` if `states` leaves out all that have not ended, and `Some(None)` if it has all of them.
pub(crate) fn is_paused(states: &[&str]) -> Option<Option<bool>> {
    let [running, paused] = LIVING.map(|state| states.contains(&state));
    (running || paused).then_some((running != paused).then_some(paused))
}
