//! The file of static tokens: `token,user,uid,"group,group"` on each line.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, anyhow, bail};

use crate::{
    auth::user::{GroupFilter, RelayedUser, User},
    digest::{self, Digest},
    files::Files,
};

/// Returns each user by the digest of its token. If the file is broken, its last good version is used.
pub fn load(path: &Path, filter: &GroupFilter, files: &mut Files) -> Result<HashMap<Digest, RelayedUser>> {
    let users = |text: &str| parse(text, filter).with_context(|| path.display().to_string());
    // The text is kept and not the users, since the filter can change while the file is broken.
    let text = files.read_text(path).and_then(|text| users(&text).map(|_| text));
    users(&files.or_last_good(format!("tokens {path:?}"), text)?)
}

/// No error quotes the text.
fn parse(text: &str, filter: &GroupFilter) -> Result<HashMap<Digest, RelayedUser>> {
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).trim(csv::Trim::All);
    let mut users = HashMap::new();
    for record in reader.from_reader(text.as_bytes()).records() {
        let record = record?;
        let line = record.position().map_or(0, csv::Position::line);
        if record.iter().all(str::is_empty) {
            continue;
        }
        if let Some(mistake) = mistake_in(&record) {
            bail!("line {line} {mistake}");
        }
        let groups = record
            .get(3)
            .into_iter()
            .flat_map(|groups| groups.split(','))
            .map(|group| group.trim().to_owned());
        let user = User { name: record[1].to_owned(), groups: groups.collect(), extra: Vec::new() };
        if !record[0].is_empty() {
            users.insert(
                digest::of([&record[0]]),
                filter.relay(&user).map_err(|why| anyhow!("line {line}: {why}"))?,
            );
        }
    }
    Ok(users)
}

/// An API server would read some of these lines, but not as their author meant them.
fn mistake_in(record: &csv::StringRecord) -> Option<&'static str> {
    let has = |characters: &[char]| record.iter().any(|field| field.contains(characters));
    Some(if has(&['\0', char::REPLACEMENT_CHARACTER]) {
        "is not UTF-8; save the file in that encoding"
    } else if record.len() < 3 || record[0].contains([';', '\t']) {
        "needs a token, a user and a UID, with commas between them"
    } else if has(&['"', '\n']) {
        "has a quote that does not start right after a comma, or that never ends"
    } else if has(&['“', '”']) || record.iter().skip(4).any(|field| !field.is_empty()) {
        "needs straight quotes around its groups: \"a,b\""
    } else if record[0].eq_ignore_ascii_case("token") && record[1].to_lowercase().starts_with("user") {
        "is a header, which would be a login too; remove it"
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_gives_the_same_users() {
        let clean = parse("t1,ann,1,\"a,b\"\nt2,bob,2\n", &GroupFilter::default()).unwrap();
        assert_eq!(
            Vec::from_iter(clean[&digest::of(["t1"])].values()),
            ["ann", "a", "b", "system:authenticated"]
        );
        for text in [
            "\u{feff}t1,ann,1,\"a,b\"\r\nt2,bob,2\r\n",
            "\n  \nt1 , ann,1,\"a, b\"\n,,,\nt2,bob,2,",
            "t1,old,0\n,nobody,3\n\"t1\",\"ann\",\"1\",\"b,a,a\"\nt2,bob,2\n",
        ] {
            assert_eq!(parse(text, &GroupFilter::default()).unwrap(), clean, "{text:?}");
        }
    }

    #[test]
    fn an_error_names_the_line_and_the_cause_and_no_token() {
        for (line, cause) in [
            ("secret,ann", "with commas"),
            ("secret;ann;1", "with commas"),
            ("secret;ann;1;a,b,c", "with commas"),
            ("secret\tann\t1\ta,b,c", "with commas"),
            ("secret,ann,1, \"a,b\"", "right after a comma"),
            ("secret,ann,1,\"a\nsecret,bob,2", "never ends"),
            ("secret,ann,1,a,b", "straight quotes"),
            ("secret,ann,1,“a”", "straight quotes"),
            ("secret,j\u{fffd}rg,1", "not UTF-8"),
            ("s\0,\0a\0,\0b\0", "not UTF-8"),
            ("Token,Username,UID,Groups", "is a header"),
            ("secret,,1", "no name"),
        ] {
            let error = parse(&format!("t,u,1\n{line}\n"), &GroupFilter::default()).unwrap_err().to_string();
            assert!(
                error.starts_with("line 2") && error.contains(cause) && !error.contains("secret"),
                "{error}"
            );
        }
    }
}
