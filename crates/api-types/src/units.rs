//! Times and sizes as people write them.

pub fn seconds(text: &str) -> Result<u32, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let units = [('d', 24 * 3600), ('h', 3600), ('m', 60), ('s', 1)];
    let suffixed = units.iter().find_map(|(letter, unit)| Some((text.strip_suffix(*letter)?, *unit)));
    let (count, unit) = suffixed.unwrap_or((&text, 1));
    let seconds = count.trim().parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
    seconds.ok_or("write a whole number of seconds, or one like 15m, 24h or 7d, of under 136 years")
}

/// `GB` and `G` are taken for `GiB`, as Docker takes them.
pub fn bytes(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|character: char| character.is_alphabetic()).unwrap_or(text.len()));
    let power = (0..)
        .zip(["", "k", "m", "g", "t"])
        .find(|(_, prefix)| matches!(unit.strip_prefix(prefix), Some("" | "b" | "i" | "ib")));
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let size = power.and_then(|(power, _): (u32, _)| {
        let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1024u128.pow(power))?;
        (digits / 10u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
    });
    size.ok_or("write a size like 512MiB, 20GiB or 1.5TiB")
}

/// A bare number counts MiB.
pub fn mebibytes(text: &str) -> Result<u32, &'static str> {
    let with_unit = || {
        let size = bytes(text).ok().filter(|_| text.contains(char::is_alphabetic))?;
        size.div_ceil(1 << 20).try_into().ok()
    };
    text.trim().parse().ok().or_else(with_unit).ok_or("write a whole number of MiB, or a size like 2GiB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        assert_eq!(["20GiB", "20 gb", "20G", "20480Mi", "21474836480"].map(bytes), [Ok(20 << 30); 5]);
        assert_eq!(bytes("1.5k"), Ok(1536));
        assert!(["", "GiB", "-1G", "1 byte", "99999999T"].iter().all(|text| bytes(text).is_err()));
    }

    #[test]
    fn a_bare_number_may_count_mebibytes() {
        assert_eq!(["1536", "1.5G", " 1536 MiB"].map(mebibytes), [Ok(1536); 3]);
        assert!(["", "1.5", "-1", "4294967296", "9999T"].iter().all(|text| mebibytes(text).is_err()));
    }

    #[test]
    fn times_take_units() {
        assert_eq!(["90", "15m", " 2 H", "7d"].map(seconds), [Ok(90), Ok(900), Ok(7200), Ok(604_800)]);
        assert!(["", "m", "-1", "1.5h", "99999d"].iter().all(|text| seconds(text).is_err()));
    }
}
