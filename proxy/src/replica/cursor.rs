//! The resourceVersion of a replica, which encodes both the source's revision and that of the consumer's
//! namespaces.

use std::fmt;

const WIDTH: usize = 20;

/// A cursor is written as one decimal number that grows along a watch: `source`, then `namespaces` in 20
/// digits, `interim` in one, and `digest` in 20. Clients keep cursors across upgrades of the proxy, so
/// changing the format makes all of them list again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    /// The source's revision.
    pub source: u64,
    /// The revision of the consumer's namespaces. It is 0 on an object from a get or a list.
    pub namespaces: u64,
    /// Whether this is the cursor of an event inside a batch. A watch cannot resume from such a cursor.
    pub interim: bool,
    /// A digest of both cluster names, the replica's config and the visible namespaces. Inside a batch it
    /// counts the events instead.
    pub digest: u64,
}

/// The cursor of a view. If the view holds the consumer's own objects, their revisions follow that of the
/// namespaces, in 20 digits each. Otherwise it is written as a `Cursor`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ViewCursor {
    pub cursor: Cursor,
    /// The revision of the own objects that the caller selects, and that of the names of all own objects.
    pub own: Option<[u64; 2]>,
}

impl ViewCursor {
    pub fn parse(text: &str) -> Option<Self> {
        if let Some(cursor) = Cursor::parse(text) {
            return Some(Self { cursor, own: None });
        }
        text.bytes().all(|byte| byte.is_ascii_digit()).then_some(())?;
        let (start, rest) = text.split_at(text.len().checked_sub(3 * WIDTH + 1)?);
        let (own, end) = rest.split_at(2 * WIDTH);
        let own = [own[..WIDTH].parse().ok()?, own[WIDTH..].parse().ok()?];
        Some(Self { cursor: Cursor::parse(&[start, end].concat())?, own: Some(own) })
    }
}

impl fmt::Display for ViewCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some([selected, all]) = self.own else { return self.cursor.fmt(f) };
        let text = self.cursor.to_string();
        let (start, end) = text.split_at(text.len() - WIDTH - 1);
        write!(f, "{start}{selected:0WIDTH$}{all:0WIDTH$}{end}")
    }
}

impl Cursor {
    pub fn parse(text: &str) -> Option<Self> {
        if !text.bytes().all(|byte| byte.is_ascii_digit()) || text.starts_with('0') {
            return None;
        }
        let (source, rest) = text.split_at(text.len().checked_sub(2 * WIDTH + 1)?);
        let (namespaces, rest) = rest.split_at(WIDTH);
        let (flag, digest) = rest.split_at(1);
        Some(Self {
            source: source.parse().ok()?,
            namespaces: namespaces.parse().ok()?,
            interim: ["0", "1"].iter().position(|known| *known == flag)? == 1,
            digest: digest.parse().ok()?,
        })
    }

    /// Appends the cursor to `out`. It avoids `write!`, which would take longer than all other edits to an
    /// object.
    pub fn write(self, out: &mut String) {
        let (mut buffer, zeros) = (itoa::Buffer::new(), "00000000000000000000");
        for (number, width) in
            [(self.source, 1), (self.namespaces, WIDTH), (self.interim.into(), 1), (self.digest, WIDTH)]
        {
            let digits = buffer.format(number);
            out.push_str(&zeros[..width.saturating_sub(digits.len())]);
            out.push_str(digits);
        }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::with_capacity(3 * WIDTH + 1);
        self.write(&mut text);
        f.write_str(&text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn cursors() -> impl Strategy<Value = Cursor> {
        let number = || prop_oneof![1..4_u64, 1..=u64::MAX];
        (number(), number(), any::<bool>(), number())
            .prop_map(|(source, namespaces, interim, digest)| Cursor { source, namespaces, interim, digest })
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn round_trips_and_orders_as_a_decimal(a in cursors(), b in cursors()) {
            let (first, second) = (a.to_string(), b.to_string());
            prop_assert_eq!(Cursor::parse(&first), Some(a));
            prop_assert_eq!((first.len(), &first).cmp(&(second.len(), &second)), a.cmp(&b));
        }

        #[test]
        fn a_views_cursor_round_trips_and_is_a_plain_one_only_without_own_objects(cursor in cursors(), own: Option<[u64; 2]>) {
            let text = ViewCursor { cursor, own }.to_string();
            prop_assert_eq!(ViewCursor::parse(&text), Some(ViewCursor { cursor, own }));
            prop_assert_eq!(Cursor::parse(&text), own.is_none().then_some(cursor));
        }
    }

    #[test]
    fn foreign_versions_are_not_cursors() {
        for text in ["", "0", "18446744073709551615", &"9".repeat(70), &"é".repeat(30), &"0".repeat(45)] {
            assert_eq!(Cursor::parse(text), None, "{text}");
            assert_eq!(ViewCursor::parse(text).filter(|it| it.own.is_none()), None, "{text}");
        }
    }
}
