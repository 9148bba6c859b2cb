#![no_main]
use aenv_parsers::settings::{check, seeds};
libfuzzer_sys::fuzz_target!(init: aenv_parsers::sow(&seeds()), |input: &[u8]| {
    check(input);
});
