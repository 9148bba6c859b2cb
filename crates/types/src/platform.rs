//! Which hosts can run a guest's captured memory.

use std::collections::BTreeSet;

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// What a host offers its guests, and so what the memory that is captured there may depend on.
/// Compare two with [`Self::can_restore`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[display("{vmm} on {cpu}")]
pub struct Platform {
    pub vmm: String,
    pub cpu: String,
    /// The CPU's features, as Linux names them. An emulated CPU has none, nor does an older manifest.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub features: BTreeSet<String>,
}

impl Platform {
    /// A guest goes on using the features that it found when it booted. It does not mind new ones.
    pub fn can_restore(&self, captured: &Self) -> bool {
        self.vmm == captured.vmm && self.cpu == captured.cpu && self.features.is_superset(&captured.features)
    }

    /// Describes this platform, and names the features of `captured` that a CPU of the same model lacks here.
    pub fn compared_to(&self, captured: &Self) -> String {
        let lacking: Vec<_> = captured.features.difference(&self.features).map(String::as_str).collect();
        if lacking.is_empty() || self.cpu != captured.cpu {
            self.to_string()
        } else {
            format!("{self} without {}", lacking.join(", "))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Skylake and Cascade Lake are both this model.
    const STORED: &str = r#"{"vmm":"firecracker","cpu":"GenuineIntel family 6 model 85"}"#;

    fn with(features: &[&str]) -> Platform {
        let features = features.iter().map(ToString::to_string).collect();
        Platform { features, ..serde_json::from_str(STORED).unwrap() }
    }

    #[test]
    fn a_host_needs_every_feature_that_the_guest_had() {
        let skylake = with(&["avx512f"]);
        let cascade_lake = with(&["avx512f", "avx512_vnni"]);
        assert!(cascade_lake.can_restore(&skylake));
        assert!(!skylake.can_restore(&cascade_lake));
        assert!(skylake.compared_to(&cascade_lake).ends_with("model 85 without avx512_vnni"));
    }

    #[test]
    fn a_manifest_without_features_needs_only_its_vmm_and_model() {
        let stored: Platform = serde_json::from_str(STORED).unwrap();
        assert_eq!(serde_json::to_string(&stored).unwrap(), STORED);
        assert!(with(&["avx512f"]).can_restore(&stored));
        assert!(!Platform { cpu: "other".into(), ..with(&["avx512f"]) }.can_restore(&stored));
        assert!(!Platform { vmm: "other".into(), ..with(&["avx512f"]) }.can_restore(&stored));
    }
}
