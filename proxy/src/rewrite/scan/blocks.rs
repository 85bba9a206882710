//! Scans 64 bytes at a time with SIMD. In the masks here, bit `n` stands for byte `n` of the block.

use fearless_simd::{prelude::*, u8x64};

use super::{Malformed, Scanner};

const EVEN: u64 = 0x5555_5555_5555_5555;

impl Scanner {
    /// Does what `feed_bytes` does, for an object or an array. It must be inlined, so that it is compiled
    /// once for each instruction set.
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
            // Setting this bit turns `[` into `{` and `]` into `}`, so two comparisons find all four.
            let folded = vector | 0x20;
            let brackets = folded.simd_eq(b'{').to_bitmask() | folded.simd_eq(b'}').to_bitmask();
            let backslashes = vector.simd_eq(b'\\').to_bitmask();

            let escaped = escaped(backslashes, is_escaped, bytes.len() - start);
            let strings = string_mask(vector.simd_eq(b'"').to_bitmask() & !escaped.0)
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

/// Returns the mask of escaped bytes, which follow an odd number of backslashes, and whether the next block's
/// first byte is escaped. `length` is the number of bytes left in the input.
#[inline(always)]
fn escaped(backslashes: u64, first_is_escaped: bool, length: usize) -> (u64, bool) {
    let first = u64::from(first_is_escaped);
    let runs = backslashes & !first;
    let starts = runs & !(runs << 1);
    // Adding a run's first bit to the run carries into the bit after it. The run has an odd length if one of
    // those two positions is even and the other is odd.
    let after_even = runs.wrapping_add(starts & EVEN) & !runs;
    let (after_odd, is_carried) = runs.overflowing_add(starts & !EVEN);
    let escaped = after_even & !EVEN | after_odd & !runs & EVEN | first;
    (escaped, if length < 64 { escaped >> length & 1 == 1 } else { is_carried })
}

/// Returns the mask of bytes inside strings: from each opening quote up to, but without, its closing quote.
#[inline(always)]
fn string_mask(quotes: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(quotes, |bits, shift| bits ^ bits << shift)
}
