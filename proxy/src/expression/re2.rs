//! Translates a pattern from the syntax of Go's `regexp` package to that of Rust's regex crates.
//!
//! The two look alike, but Go's `\d`, `\s`, `\w` and `\b` are ASCII only, and Go reads `[a&&b]`, `[[a]]`,
//! `\<` and `a{,2}` as plain characters. So every plain character is written out as an escape. The result
//! only says whether a text matches: it has no captures, and no lazy repetitions.

use regex_automata::util::syntax;

/// Go's limit on a repetition's count, and on the product of nested counts.
const MAX_REPEAT: u32 = 1_000;
const POSIX_CLASSES: &str =
    "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit";

struct Translator<'a> {
    rest: &'a str,
    out: String,
}

pub fn translate(pattern: &str) -> Result<String, String> {
    let mut it = Translator { rest: pattern, out: String::new() };
    // The largest product of repetition counts: in each enclosing group, in this one, and in the last item.
    let (mut outer, mut in_group, mut in_item) = (Vec::new(), 1, 1_u32);
    while !it.rest.is_empty() {
        if let Some(count) = it.repetition() {
            it.eat("?");
            if it.repetition().is_some() {
                return Err("a repetition directly follows another".into());
            }
            in_item = in_item.saturating_mul(count.max(1));
            if in_item > MAX_REPEAT {
                return Err(format!("it repeats something more than {MAX_REPEAT} times"));
            }
            in_group = in_group.max(in_item);
        } else if it.eat("(") {
            if it.open_group()? {
                outer.push(std::mem::replace(&mut in_group, 1));
            }
        } else if it.eat(")") {
            (in_item, in_group) = (in_group, outer.pop().ok_or("unopened group")?.max(in_group));
            it.out.push(')');
        } else {
            it.item()?;
            in_item = 1;
        }
    }
    // An ASCII `\B` also holds between the bytes of one character, so such a search skips whole characters.
    Ok(if it.out.contains(r"\B") { format!(r"\A(?s:.)*(?:{})", it.out) } else { it.out })
}

impl<'a> Translator<'a> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Option<char> {
        let mut chars = self.rest.chars();
        chars.next().inspect(|_| self.rest = chars.as_str())
    }

    /// Takes the text before `end`, and drops `end`.
    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, after) = self.rest.split_once(end)?;
        self.rest = after;
        Some(before)
    }

    fn push_literal(&mut self, c: char) {
        self.out += &format!(r"\x{{{:x}}}", u32::from(c));
    }

    /// Translates `*`, `+`, `?` or `{2,5}` if one comes next, and returns its largest explicit count.
    fn repetition(&mut self) -> Option<u32> {
        for (operator, counts) in [("*", "{0,}"), ("+", "{1,}"), ("?", "{0,1}")] {
            if self.eat(operator) {
                self.out += counts;
                return Some(1);
            }
        }
        let (counts, rest) = self.rest.strip_prefix('{')?.split_once('}')?;
        let count = |text: &str| {
            let is_number = text == "0" || text.starts_with(|c| matches!(c, '1'..='9'));
            (is_number && text.bytes().all(|c| c.is_ascii_digit())).then(|| text.parse().unwrap_or(u32::MAX))
        };
        let (min, max) = counts.split_once(',').unwrap_or((counts, ""));
        let largest = count(min)?.max(if max.is_empty() { 0 } else { count(max)? });
        self.out += &format!("{{{counts}}}");
        self.rest = rest;
        Some(largest)
    }

    /// Translates what follows `(`. Returns false if it only sets flags, as `(?i)` does.
    fn open_group(&mut self) -> Result<bool, String> {
        if self.eat("?P<") || self.eat("?<") {
            let is_name =
                |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            self.until(">").filter(is_name).ok_or("invalid group name, or a look-behind")?;
        } else if self.eat("?") {
            let flags = &self.rest[..self.rest.find(|c| !"imsU-".contains(c)).unwrap_or(self.rest.len())];
            self.eat(flags);
            let end = self
                .next()
                .filter(|end| ":)".contains(*end))
                .ok_or("only the flags i, m, s and U may follow (?")?;
            self.out += &format!("(?{flags}{end}");
            return Ok(end == ':');
        }
        self.out += "(?:";
        Ok(true)
    }

    /// Translates anything but a repetition or a parenthesis.
    fn item(&mut self) -> Result<(), String> {
        for (go, rust) in [(r"\b", r"(?-u:\b)"), (r"\B", r"(?-u:\B)")]
            .into_iter()
            .chain([r"\A", r"\z", "^", "$", ".", "|"].map(|same| (same, same)))
        {
            if self.eat(go) {
                self.out += rust;
                return Ok(());
            }
        }
        if self.eat(r"\Q") {
            let quoted = self.until(r"\E").unwrap_or_else(|| std::mem::take(&mut self.rest));
            quoted.chars().for_each(|c| self.push_literal(c));
        } else if self.eat("[") {
            self.bracketed_class()?;
        } else if !self.escaped_class()? {
            let c = self.character()?;
            self.push_literal(c);
        }
        Ok(())
    }

    /// Translates what follows `[`.
    fn bracketed_class(&mut self) -> Result<(), String> {
        let opening = if self.eat("^") { "[^" } else { "[" };
        self.out += opening;
        // The first member may be `]`.
        loop {
            if let Some((name, rest)) = self.rest.strip_prefix("[:").and_then(|rest| rest.split_once(":]")) {
                if !POSIX_CLASSES.split(' ').any(|known| known == name.strip_prefix('^').unwrap_or(name)) {
                    return Err(format!("there is no class [:{name}:]"));
                }
                self.out += &format!("[:{name}:]");
                self.rest = rest;
            } else if !self.escaped_class()? {
                let first = self.character()?;
                self.push_literal(first);
                if !self.rest.starts_with("-]") && self.eat("-") {
                    let last = self.character()?;
                    self.out.push('-');
                    self.push_literal(last);
                }
            }
            if self.eat("]") {
                self.out.push(']');
                return Ok(());
            }
        }
    }

    /// Translates a class such as `\d` or `\p{Greek}`, and returns whether one came next.
    fn escaped_class(&mut self) -> Result<bool, String> {
        let Some(letter) = self.rest.strip_prefix('\\').and_then(|rest| rest.chars().next()) else {
            return Ok(false);
        };
        let members = match letter {
            'd' | 'D' => Some("0-9"),
            's' | 'S' => Some(r"\t\n\f\r\x20"),
            'w' | 'W' => Some("0-9A-Za-z_"),
            'p' | 'P' => None,
            _ => return Ok(false),
        };
        self.rest = &self.rest[2..];
        let members = members.map_or_else(|| self.unicode_class(), |members| Ok(members.to_owned()))?;
        self.out += &format!("[{}{members}]", if letter.is_ascii_uppercase() { "^" } else { "" });
        Ok(true)
    }

    /// Translates the name after `\p`. Go has scripts and general categories, and no other properties.
    fn unicode_class(&mut self) -> Result<String, String> {
        let name =
            if self.eat("{") { self.until("}").map(str::to_owned) } else { self.next().map(String::from) };
        let name = name.ok_or("incomplete Unicode class")?;
        let (escape, bare) = name.strip_prefix('^').map_or(('p', &*name), |bare| ('P', bare));
        let candidates = ["gc", "sc"].map(|property| format!(r"\{escape}{{{property}={bare}}}"));
        let is_name = bare.chars().all(|c| c.is_ascii_alphabetic() || " _-".contains(c));
        let found = candidates.into_iter().find(|class| is_name && syntax::parse(class).is_ok());
        found.ok_or_else(|| format!("there is no Unicode script or category {name}"))
    }

    /// Takes one plain or escaped character.
    fn character(&mut self) -> Result<char, String> {
        // Only a class asks for a character at the end of the pattern.
        let c = self.next().ok_or("unclosed character class")?;
        if c != '\\' {
            return Ok(c);
        }
        let escape = self.rest;
        self.escape().ok_or_else(|| format!(r"invalid escape \{escape:.1}"))
    }

    /// Takes what follows a backslash.
    fn escape(&mut self) -> Option<char> {
        let octal_digits = self.rest.bytes().take(3).take_while(|c| matches!(c, b'0'..=b'7')).count();
        // A single digit other than 0 would be a backreference.
        let (digits, radix) = if octal_digits > 1 || self.rest.starts_with('0') {
            (self.rest.get(..octal_digits).filter(|digits| self.eat(digits))?, 8)
        } else if self.eat("x{") {
            (self.until("}")?, 16)
        } else if self.eat("x") {
            (self.rest.get(..2).filter(|digits| self.eat(digits))?, 16)
        } else {
            let c = self.next()?;
            let control = "abtnvfr".find(c).filter(|_| c != 'b').map(|index| char::from(7 + index as u8));
            return control.or((c.is_ascii() && !c.is_ascii_alphanumeric()).then_some(c));
        };
        char::from_u32(u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?)
    }
}
