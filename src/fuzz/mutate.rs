//! Damages a sample at random, in a way that its seed determines. The integration tests compile this file too.

use std::ops::Range;

use fastrand::Rng;

/// Numbers at the limits of the integer and float types, where arithmetic overflows and parsing fails.
const NUMBERS: [&str; 19] = [
    "0",
    "1",
    "-1",
    "255",
    "65536",
    "2147483647",
    "4294967295",
    "4294967296",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551614",
    "18446744073709551615",
    "18446744073709551616",
    "9999",
    "1e308",
    "1e-320",
    "nan",
    "inf",
    "",
];
/// Separators, escapes and invalid UTF-8, which parsers tend to treat specially.
const SPECIAL_BYTES: [&[u8]; 14] = [
    b"\n",
    b"\r",
    b"\0",
    b"\x1b[",
    b"|",
    b":",
    b"/",
    b"\"",
    b"\\",
    b"{{",
    b"\xff",
    b"\xe8\xae\xad",
    b"null",
    &[0xff; 8],
];

/// The seeds to try: `count` of them, times the variable `FUZZ_SCALE` if it is set.
pub fn seeds(count: u64) -> Range<u64> {
    0..count * std::env::var("FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

/// Returns `sample` with 1, 2, 4 or 8 edits. Most edits keep its structure, so that it gets past a parser's first
/// check.
pub fn mutate(sample: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..1 << random.u8(..4) {
        let at = random.usize(..=bytes.len());
        let (range, replacement): (Range<usize>, Vec<u8>) = match random.u8(..12) {
            // Replace a number.
            0..6 => (next_number(&bytes, at), random.choice(NUMBERS).unwrap().into()),
            // Delete a line.
            6 => (line_at(&bytes, at), Vec::new()),
            // Copy a line to another place.
            7 => {
                let start = line_at(&bytes, at).start;
                (start..start, bytes[line_at(&bytes, random.usize(..=bytes.len()))].to_vec())
            }
            // Insert special bytes.
            8 => (at..at, random.choice(SPECIAL_BYTES).unwrap().into()),
            // Overwrite with special bytes.
            9 => {
                let piece = random.choice(SPECIAL_BYTES).unwrap();
                (at..bytes.len().min(at + piece.len()), piece.into())
            }
            // Change one byte.
            10 => (at..bytes.len().min(at + 1), vec![random.u8(..)]),
            // Delete up to 39 bytes.
            _ => (at..bytes.len().min(at + random.usize(..40)), Vec::new()),
        };
        bytes.splice(range, replacement);
    }
    bytes
}

/// The first run of digits that reaches `at` or comes after it.
fn next_number(bytes: &[u8], at: usize) -> Range<usize> {
    let Some(inside) = (at..bytes.len()).find(|index| bytes[*index].is_ascii_digit()) else { return 0..0 };
    run_around(bytes, inside, |byte| byte.is_ascii_digit())
}

/// The line that contains `at`, with its newline.
fn line_at(bytes: &[u8], at: usize) -> Range<usize> {
    let line = run_around(bytes, at, |byte| *byte != b'\n');
    line.start..bytes.len().min(line.end + 1)
}

/// The longest range around `at` in which every byte satisfies `belongs`.
fn run_around(bytes: &[u8], at: usize, belongs: fn(&u8) -> bool) -> Range<usize> {
    let (before, after) = bytes.split_at(at);
    let start = at - before.iter().rev().take_while(|byte| belongs(byte)).count();
    let end = at + after.iter().take_while(|byte| belongs(byte)).count();
    start..end
}
