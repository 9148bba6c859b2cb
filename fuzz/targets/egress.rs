#![no_main]
use aenv_parsers::egress::{check, seeds};
libfuzzer_sys::fuzz_target!(init: aenv_parsers::sow(&seeds()), |input: &[u8]| {
    check(input);
});
