//! The file of static tokens: `token,user,uid,"group,group"` on each line.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, anyhow, ensure};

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
        ensure!(record.len() >= 3, "line {line} needs a token, a user and a UID, with commas between them");
        let is_misquoted = record.iter().any(|field| field.contains(['"', '\n']));
        ensure!(
            !is_misquoted,
            "line {line} has a quote that does not start right after a comma, or that never ends"
        );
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
    fn an_error_names_the_line_and_no_token() {
        for line in [
            "secret,ann",
            "secret;ann;1",
            "secret,ann,1, \"a,b\"",
            "secret,ann,1,\"a\nsecret,bob,2",
            "secret,,1",
        ] {
            let error = parse(&format!("t,u,1\n{line}\n"), &GroupFilter::default()).unwrap_err().to_string();
            assert!(error.starts_with("line 2") && !error.contains("secret"), "{error}");
        }
    }
}
