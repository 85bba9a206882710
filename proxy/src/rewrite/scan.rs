//! Finds where one JSON value ends, however its bytes arrive.

use super::{MAX_DEPTH, Malformed};

/// Follows strings and brackets only; `Fields` validates what it delimits.
#[derive(Debug, Default)]
pub struct Scanner {
    /// The closing bracket that each open level waits for.
    closers: Vec<u8>,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    /// Takes the value's next bytes. Returns how many belong to it, once it has ended;
    /// the scanner is then ready for another value.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        let mut at = 0;
        while at < bytes.len() {
            if self.escaped {
                self.escaped = false;
                at += 1;
                continue;
            }
            if self.in_string {
                let Some(offset) = memchr::memchr2(b'"', b'\\', &bytes[at..]) else {
                    break;
                };
                self.escaped = bytes[at + offset] == b'\\';
                self.in_string = self.escaped;
                at += offset + 1;
                if !self.in_string && self.closers.is_empty() {
                    return Ok(Some(at));
                }
                continue;
            }
            let byte = bytes[at];
            // A number or a literal ends before the next delimiter.
            if self.closers.is_empty() && (b",]}".contains(&byte) || byte.is_ascii_whitespace()) {
                return Ok(Some(at));
            }
            at += 1;
            match byte {
                b'"' => self.in_string = true,
                b'{' | b'[' if self.closers.len() == MAX_DEPTH => return Err(Malformed::TooDeep),
                b'{' => self.closers.push(b'}'),
                b'[' => self.closers.push(b']'),
                b'}' | b']' if self.closers.pop() != Some(byte) => {
                    return Err(Malformed::Syntax("brackets do not match".into()));
                }
                b'}' | b']' if self.closers.is_empty() => return Ok(Some(at)),
                _ => {}
            }
        }
        Ok(None)
    }
}
