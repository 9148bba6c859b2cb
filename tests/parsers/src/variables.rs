//! Variables in builds. Each line of the input is expanded, and becomes the value of `A` for the next.
//! The input is also tried as a mode for `--chmod`.

use aenv_build_plan::{Budget, Mode, Syntax, expand};
use aenv_guest_protocol::environment::MAX_STRING;

use crate::{MIB, memory, seed};

pub fn check(input: &[u8]) -> bool {
    let Some((mode, rest)) = input.split_first() else { return false };
    let Ok(text) = str::from_utf8(rest) else { return false };
    if let Ok(mode) = text.parse::<Mode>() {
        assert!(mode.apply(0o4755, true).unwrap() <= 0o7777);
    }
    let syntax = [Syntax::Word { escape: '\\' }, Syntax::Document, Syntax::Argument][usize::from(mode % 3)];
    let budget = Budget::default();
    let assign = |value: String, line: &str| {
        let expanded = expand(line, syntax, &|name| (name == "A").then(|| value.clone()), &budget).ok()?;
        assert!(syntax == Syntax::Document || expanded.len() <= MAX_STRING);
        assert!(line.contains(['$', '\\', '"', '\'']) || expanded == line);
        Some(expanded)
    };
    // A search turns each byte of the budget into a four-byte `char`.
    memory::within(192 * MIB, || text.lines().try_fold(String::new(), assign)).is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let lines = "/é/b.c\n$A${A}\n${B:-${A:+\"$A\"'}'}}\n${A#*/}${A%%.[a-c]?*}\n${A//\\//$A}\n${A:?no} \\$A";
    (0..3).map(|mode| seed(mode, lines)).chain([seed(0, "u=rwX,go-w+t,a=u")]).collect()
}
