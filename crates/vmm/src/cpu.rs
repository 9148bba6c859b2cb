//! The host's CPU, as far as guests depend on it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};

use aenv_types::Platform;

use crate::backend::Vmm;

/// The flags that stand for instructions, registers or paging modes that a guest may be using.
///
/// The other flags in `/proc/cpuinfo` describe the host's power management, virtualization and workarounds. Those come
/// and go with kernels and their options, and no guest notices.
const FEATURES: &str = "3dnowprefetch abm adx aes apx arch_capabilities bmi1 bmi2 cldemote clflushopt clwb clzero \
    cmpccxadd cx16 f16c flush_l1d fma fma4 fred fsgsbase gfni hle ibpb ibrs ibt invpcid la57 lahf_lm lam md_clear \
    misalignsse movbe movdir64b movdiri mpx pcid pclmulqdq pdpe1gb pku pni popcnt rdpid rdrand rdseed rdtscp rtm \
    serialize smap smep ssbd ssse3 stibp tbm tsc_adjust tsc_deadline_timer tsxldtrk umip user_shstk vaes \
    vpclmulqdq waitpkg wbnoinvd x2apic xgetbv1 xop";
/// The same for families of flags, which grow with each generation of CPUs.
const FEATURE_PREFIXES: [&str; 5] = ["amx", "avx", "sha", "sse", "xsave"];

/// The first value of `key` in `/proc/cpuinfo`.
pub fn cpu_info(key: &str) -> String {
    // The file is read only as far as needed, because the kernel is slow to generate all of it on a large host.
    let lines = File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    let value = |line: String| {
        line.split_once(':').filter(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
    };
    lines.map_while(Result::ok).find_map(value).unwrap_or_default()
}

/// What a VM that `vmm` starts on this host depends on.
pub fn platform(vmm: &dyn Vmm) -> Platform {
    let format = vmm.state_format().into();
    if vmm.is_emulated() {
        return Platform { vmm: format, cpu: "an emulated CPU".into(), features: BTreeSet::new() };
    }
    let [vendor, family, model, flags] = ["vendor_id", "cpu family", "model", "flags"].map(cpu_info);
    let cpu = format!("{vendor} family {family} model {model}");
    Platform { vmm: format, cpu, features: features_among(&flags) }
}

fn features_among(flags: &str) -> BTreeSet<String> {
    let is_feature = |flag: &&str| {
        FEATURES.split(' ').any(|feature| feature == *flag)
            || FEATURE_PREFIXES.iter().any(|prefix| flag.starts_with(prefix))
    };
    flags.split_whitespace().filter(is_feature).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_flags_that_a_guest_can_use_are_features() {
        let flags =
            "fpu pti rtm invpcid_single avx512_vnni hwp vmx ibrs_enhanced constant_tsc amx_tile md_clear";
        assert_eq!(Vec::from_iter(features_among(flags)), ["amx_tile", "avx512_vnni", "md_clear", "rtm"]);
    }
}
