//! An event as E2B's users parse it. A webhook gets these keys, and a list has them in camel case.

use aenv_catalog::{LifecycleEvent, LifecycleKind};
use aenv_types::Reason;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

pub const TYPE_PREFIX: &str = "sandbox.lifecycle.";

#[derive(Serialize)]
pub struct Payload {
    pub id: String,
    pub version: &'static str,
    pub r#type: String,
    pub timestamp: Timestamp,
    pub event_data: Value,
    pub sandbox_id: String,
    pub sandbox_execution_id: String,
    pub sandbox_template_id: String,
    pub sandbox_build_id: String,
    pub sandbox_team_id: String,
}

pub fn type_of(kind: LifecycleKind) -> String {
    format!("{TYPE_PREFIX}{}", kind.name())
}

impl From<&LifecycleEvent> for Payload {
    fn from(event: &LifecycleEvent) -> Self {
        let mut data = json!({"sandbox_metadata": event.metadata});
        if let (LifecycleKind::Updated, Some(deadline)) = (event.kind, event.deadline) {
            data["set_timeout"] = json!(deadline);
        }
        if event.kind == LifecycleKind::Paused || event.kind == LifecycleKind::Killed {
            data["execution"] = json!({
                "started_at": event.running_since,
                "vcpu_count": event.size.vcpus,
                "memory_mb": event.size.memory_mib,
                "execution_time": event.at.as_millisecond() - event.running_since.as_millisecond(),
            });
        }
        if let Some(reason) = event.reason {
            data["kill_reason"] = json!(if reason == Reason::Killed { "request" } else { reason.name() });
        }
        Self {
            id: event.id.clone(),
            version: "v2",
            r#type: type_of(event.kind),
            timestamp: event.at,
            event_data: data,
            sandbox_id: event.sandbox.to_string(),
            sandbox_execution_id: event.execution().to_string(),
            sandbox_template_id: event.template.clone(),
            sandbox_build_id: event.build.to_string(),
            sandbox_team_id: event.project.to_string(),
        }
    }
}
