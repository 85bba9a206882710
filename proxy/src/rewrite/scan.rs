//! Finds the end of one JSON value, whose bytes may arrive in any number of chunks.

mod blocks;

use fearless_simd::{Level, dispatch};

use super::{MAX_DEPTH, Malformed};

/// The levels that an `Outline` records: the object, its members, and the members of its `metadata`.
const OUTLINED_LEVELS: usize = 3;
const OUTLINED_VALUES: usize = 12;

/// Tracks only strings and brackets. `Fields` checks the rest of the syntax, on the levels that are read.
#[derive(Debug, Default)]
pub struct Scanner {
    nesting: Nesting,
    in_string: bool,
    escaped: bool,
    /// How many bytes of the current value earlier calls have consumed.
    consumed: usize,
    /// The offset of the opening bracket of each outlined level that is open.
    starts: [u32; OUTLINED_LEVELS],
    /// Saved copies of `Nesting::kinds`, one for every 64 levels, since that holds only the 64 innermost.
    outer_kinds: Vec<u64>,
    pub outline: Outline,
}

#[derive(Clone, Copy, Debug, Default)]
struct Nesting {
    depth: usize,
    /// One bit for each open level: 1 for an object, 0 for an array. The lowest bit is the innermost level.
    kinds: u64,
}

/// The offsets of a value's first few nested objects and arrays. `Fields` uses them to skip those without a
/// second scan.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Outline {
    spans: [[u32; 2]; OUTLINED_VALUES],
    count: usize,
}

impl Scanner {
    /// Scans the value's next bytes. If the value ends in them, returns how many of them belong to it, and
    /// the scanner is ready for another value.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        self.feed_with(Some(Level::new()), bytes)
    }

    /// Like `feed`, with the SIMD instruction set `level`. With `None`, scans one byte at a time.
    fn feed_with(&mut self, level: Option<Level>, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        let is_nested = self.nesting.depth > 0 || self.consumed == 0 && matches!(bytes, [b'{' | b'[', ..]);
        if self.consumed == 0 {
            self.outline.count = 0;
        }
        let end = match level.filter(|_| is_nested) {
            Some(level) => dispatch!(level, simd => self.feed_blocks(simd, bytes)),
            None => self.feed_bytes(bytes),
        }?;
        self.consumed = if end.is_some() { 0 } else { self.consumed + bytes.len() };
        Ok(end)
    }

    fn feed_bytes(&mut self, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        for (at, &byte) in bytes.iter().enumerate() {
            let is_outermost = self.nesting.depth == 0;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' if self.in_string => self.escaped = true,
                b'"' => {
                    self.in_string = !self.in_string;
                    if !self.in_string && is_outermost {
                        return Ok(Some(at + 1));
                    }
                }
                _ if self.in_string => {}
                // A number or a literal ends before the next delimiter.
                b',' | b']' | b'}' | b' ' | b'\t' | b'\r' | b'\n' if is_outermost => return Ok(Some(at)),
                b'{' | b'[' | b'}' | b']' | b'\\' => {
                    self.nesting = self.bracket(self.nesting, byte, at)?;
                    if self.nesting.depth == 0 {
                        return Ok(Some(at + 1));
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Returns the nesting after a bracket outside any string. A backslash there is an error.
    #[inline(always)]
    fn bracket(
        &mut self,
        Nesting { depth, kinds }: Nesting,
        byte: u8,
        at: usize,
    ) -> Result<Nesting, Malformed> {
        let (position, is_object) = ((self.consumed + at) as u32, u64::from(byte >= b'{'));
        if byte | 0x20 == b'{' {
            match self.starts.get_mut(depth) {
                Some(start) => *start = position,
                None if depth == MAX_DEPTH => return Err(Malformed::TooDeep),
                None if depth % 64 == 0 => self.outer_kinds.push(kinds),
                None => {}
            }
            return Ok(Nesting { depth: depth + 1, kinds: kinds << 1 | is_object });
        }
        if byte == b'\\' || kinds & 1 != is_object {
            return Err(mismatch());
        }
        let (depth, mut kinds) = (depth - 1, kinds >> 1);
        match self.starts.get(depth) {
            Some(&start) => self.outline.add(start, position + 1),
            None if depth % 64 == 0 => kinds = self.outer_kinds.pop().unwrap_or(0),
            None => {}
        }
        Ok(Nesting { depth, kinds })
    }
}

impl Outline {
    #[inline(always)]
    fn add(&mut self, start: u32, end: u32) {
        if let Some(span) = self.spans.get_mut(self.count) {
            *span = [start, end];
            self.count += 1;
        }
    }

    pub(super) fn length_at(&self, start: usize) -> Option<usize> {
        let [_, end] = self.spans[..self.count].iter().find(|span| span[0] as usize == start)?;
        Some(*end as usize - start)
    }
}

#[cold]
fn mismatch() -> Malformed {
    Malformed::Syntax("brackets do not match, or a backslash is outside a string".into())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    /// Scans `bytes` in chunks of `size`, and returns the value's end and its outline.
    fn scan(level: Option<Level>, bytes: &[u8], size: usize) -> Result<Option<(usize, Outline)>, Malformed> {
        let mut scanner = Scanner::default();
        for (index, chunk) in bytes.chunks(size).enumerate() {
            if let Some(end) = scanner.feed_with(level, chunk)? {
                return Ok(Some((index * size + end, scanner.outline)));
            }
        }
        Ok(None)
    }

    /// Returns every instruction set that this processor supports.
    fn levels() -> Vec<Level> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            levels.extend(Level::new().as_avx2().map(Level::Avx2));
            levels.extend(Level::new().as_sse4_2().map(Level::Sse4_2));
        }
        levels.extend([Level::new(), Level::baseline(), Level::fallback()]);
        levels
    }

    fn values() -> impl Strategy<Value = String> {
        let escapes = (0..70_usize, select(&["", "\\\"", "}", "é"][..]))
            .prop_map(|(pairs, end)| "\\\\".repeat(pairs) + end);
        let text = prop_oneof![escapes, r"[a{}\[\]|;=]{0,70}"].prop_map(|text| format!("\"{text}\""));
        let value = prop_oneof![text, Just("1".to_owned())].prop_recursive(5, 40, 5, |inner| {
            (proptest::collection::vec(inner, 0..5), select(&[["{", "}"], ["[", "]"]][..]))
                .prop_map(|(parts, [open, close])| format!("{open}{}{close}", parts.join(",")))
        });
        (value, proptest::collection::vec(any::<bool>(), 0..200)).prop_map(|(value, wrappers)| {
            wrappers.iter().fold(
                value,
                |value, curly| if *curly { format!("{{{value}}}") } else { format!("[{value}]") },
            )
        })
    }

    proptest! {
        #![proptest_config(crate::seeded(1_000))]

        #[test]
        fn every_instruction_set_agrees_with_the_plain_scanner(
            value in values(),
            size in prop_oneof![1..200_usize, Just(1 << 20)],
            damage in proptest::option::of((any::<prop::sample::Index>(), select(&b"\"\\{}[]|"[..]))),
        ) {
            let mut bytes = format!("[{value}]\\\"]}}").into_bytes();
            match damage {
                Some((at, byte)) => *at.get_mut(&mut bytes) = byte,
                None => prop_assert_eq!(scan(None, &bytes, size).unwrap().unwrap().0, value.len() + 2),
            }
            for level in levels() {
                prop_assert_eq!(scan(Some(level), &bytes, size), scan(None, &bytes, 1 << 20), "{:?}", level);
            }
        }
    }

    #[test]
    fn a_wrong_bracket_is_found_at_any_depth() {
        for depth in [1, 63, 64, 65, 128, 129, 200] {
            for wrong in 0..depth {
                let mut bytes = ("[".repeat(depth) + &"]".repeat(depth)).into_bytes();
                bytes[wrong] = b'{';
                assert_eq!(Scanner::default().feed(&bytes), Err(mismatch()), "{wrong} of {depth}");
            }
        }
    }
}
