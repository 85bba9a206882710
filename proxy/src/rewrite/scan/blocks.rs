//! Scans 64 bytes at a time, with a bit for each.

use fearless_simd::{prelude::*, u8x64};

use super::{Malformed, Scanner};

const EVEN: u64 = 0x5555_5555_5555_5555;

impl Scanner {
    /// `feed_bytes`, for an object or an array. Inlined into a copy for each instruction set.
    #[inline(always)]
    pub(super) fn feed_blocks<S: Simd>(&mut self, simd: S, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        let (mut nesting, mut in_string, mut is_escaped) = (self.nesting, self.in_string, self.escaped);
        for start in (0..bytes.len()).step_by(64) {
            let mut padded;
            let block = match bytes[start..].first_chunk::<64>() {
                Some(block) => block,
                None => {
                    padded = [b' '; 64];
                    padded[..bytes.len() - start].copy_from_slice(&bytes[start..]);
                    &padded
                }
            };
            let vector = u8x64::from_slice(simd, block);
            // Makes square brackets curly.
            let folded = vector | 0x20;
            let brackets = folded.simd_eq(b'{').to_bitmask() | folded.simd_eq(b'}').to_bitmask();
            let backslashes = vector.simd_eq(b'\\').to_bitmask();

            let escaped = escaped(backslashes, is_escaped, bytes.len() - start);
            let strings = between(vector.simd_eq(b'"').to_bitmask() & !escaped.0)
                ^ 0_u64.wrapping_sub(in_string.into());
            (in_string, is_escaped) = (strings >> 63 == 1, escaped.1);

            let mut marks = (brackets | backslashes) & !strings;
            while marks != 0 {
                let at = marks.trailing_zeros() as usize % 64;
                nesting = self.bracket(nesting, block[at], start + at)?;
                if nesting.depth == 0 {
                    (self.nesting, self.in_string, self.escaped) = (nesting, false, false);
                    return Ok(Some(start + at + 1));
                }
                marks &= marks - 1;
            }
        }
        (self.nesting, self.in_string, self.escaped) = (nesting, in_string, is_escaped);
        Ok(None)
    }
}

/// The bytes that follow an odd run of backslashes, and whether the one after the first `length` does.
#[inline(always)]
fn escaped(backslashes: u64, first_is_escaped: bool, length: usize) -> (u64, bool) {
    let first = u64::from(first_is_escaped);
    let runs = backslashes & !first;
    let starts = runs & !(runs << 1);
    // Adding its first bit to a run carries to the byte after it. The run is odd if the two differ in parity.
    let after_even = runs.wrapping_add(starts & EVEN) & !runs;
    let (after_odd, is_carried) = runs.overflowing_add(starts & !EVEN);
    let escaped = after_even & !EVEN | after_odd & !runs & EVEN | first;
    (escaped, if length < 64 { escaped >> length & 1 == 1 } else { is_carried })
}

/// Sets each bit from an opening quote up to its closing one.
#[inline(always)]
fn between(quotes: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(quotes, |bits, shift| bits ^ bits << shift)
}
