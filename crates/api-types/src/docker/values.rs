//! Signals, times, flags and lists of CPUs, as Docker's clients write them. Errors are messages for the user.

use jiff::{SignedDuration, Timestamp};

const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

pub fn signal(text: &str) -> Result<i32, String> {
    let upper = text.to_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |prefix, base: i32| match name.strip_prefix(prefix)? {
        "" => Some(base),
        offset => base.checked_add(offset.parse().ok()?).filter(|number| *number >= RTMIN),
    };
    let named = (1..).zip(SIGNALS).find(|(_, known)| *known == name).map(|(number, _)| number);
    let number = named
        .or_else(|| real_time("RTMIN", RTMIN))
        .or_else(|| real_time("RTMAX", RTMAX))
        .or(text.parse().ok());
    number.filter(|number| (1..=RTMAX).contains(number)).ok_or_else(|| format!("invalid signal: {text}"))
}

/// Takes seconds since the epoch with a fraction, a time in RFC 3339's form, or how long ago it was.
pub fn time(text: &str) -> Result<Timestamp, String> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let since_epoch =
        || Timestamp::new(seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?).ok();
    let ago = || Timestamp::now().checked_sub(text.parse::<SignedDuration>().ok()?).ok();
    let time = since_epoch().or_else(|| text.parse().ok()).or_else(ago);
    time.ok_or_else(|| format!("{text:?} is no time: give seconds since 1970"))
}

pub fn flag(text: &str) -> bool {
    !["", "0", "no", "false", "none"].contains(&&*text.trim().to_lowercase())
}

/// `list` is like `0-3,8`. A VM numbers its CPUs itself, so only their count matters.
pub fn cpu_count(list: &str) -> Result<Option<u32>, String> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(u32::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    match list.split(',').try_fold(0u32, |total, range| total.checked_add(count(range)?)) {
        None if !list.is_empty() => Err(format!("Invalid value {list} for cpuset cpus")),
        total => Ok(total),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_has_several_spellings() {
        let spellings = ["SIGTERM", "term", "15", "SIGRTMIN+3", "RTMAX", "0", "65", "RTMIN-1", "SIG", "é"];
        let numbers = [Some(15), Some(15), Some(15), Some(37), Some(64), None, None, None, None, None];
        assert_eq!(spellings.map(|text| signal(text).ok()), numbers);
    }
}
