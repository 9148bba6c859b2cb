//! Linux's signals, by the names that Docker takes.

use crate::{Error, Result};

const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

pub(super) fn parse(text: &str) -> Result<i32> {
    let upper = text.to_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |prefix, base: i32| match name.strip_prefix(prefix)? {
        "" => Some(base),
        offset => base.checked_add(offset.parse().ok()?).filter(|number| *number >= RTMIN),
    };
    let named = (1..).zip(NAMES).find(|(_, known)| *known == name).map(|(number, _)| number);
    let number = named
        .or_else(|| real_time("RTMIN", RTMIN))
        .or_else(|| real_time("RTMAX", RTMAX))
        .or(text.parse().ok());
    number
        .filter(|number| (1..=RTMAX).contains(number))
        .ok_or_else(|| Error::invalid(format!("invalid signal: {text}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_has_several_spellings() {
        let spellings = ["SIGTERM", "term", "15", "SIGRTMIN+3", "RTMAX", "0", "65", "RTMIN-1", "SIG", "é"];
        let numbers = [Some(15), Some(15), Some(15), Some(37), Some(64), None, None, None, None, None];
        assert_eq!(spellings.map(|text| parse(text).ok()), numbers);
    }
}
