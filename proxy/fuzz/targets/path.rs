#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| vwproxy::fuzz::path(data));
