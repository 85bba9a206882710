//! The source's imports go downward, and no two sibling files import each other.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use regex::Regex;

use crate::harness::process::repository;

/// From the top down, as in `docs/architecture.md`. A module may use those after it.
const LAYERS: &str = "fuzz bench cli app server pipeline policy share replica stamp discovery exchange checker auth workspace \
    upstream tls rewrite config expression api files fair_semaphore cache rate socket digest log metrics sync";

pub async fn imports_go_downward() {
    let mut sources = BTreeMap::new();
    read_modules(&repository().join("proxy/src"), "", &mut sources);
    let layer = |module: &str| {
        let top = module.split("::").next().unwrap();
        LAYERS.split(' ').position(|name| name == top).unwrap_or_else(|| panic!("{top} is not in LAYERS"))
    };
    let imports: BTreeMap<&str, BTreeSet<String>> =
        sources.keys().map(|it| (&**it, imports_of(it, &sources))).collect();
    assert!(imports["pipeline::handle"].contains("pipeline::generation"), "re-exports are not followed");
    let mut faults = Vec::new();
    for (module, imported) in &imports {
        let is_related = |other: &str| {
            other.starts_with(&format!("{module}::")) || module.starts_with(&format!("{other}::"))
        };
        for other in imported.iter().filter(|other| other != module && !is_related(other)) {
            if layer(other) < layer(module) || imports[&**other].contains(*module) {
                faults.push(format!("{module} imports {other}"));
            }
        }
    }
    assert_eq!(faults, [""; 0]);
}

/// Reads each module's text, without its tests.
fn read_modules(folder: &Path, prefix: &str, sources: &mut BTreeMap<String, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        if path.is_dir() && name != "tests" {
            read_modules(&path, &format!("{prefix}{name}::"), sources);
        } else if path.extension().is_some_and(|it| it == "rs") && !["tests", "lib", "main"].contains(&name) {
            let text = fs::read_to_string(&path).unwrap();
            sources.insert(format!("{prefix}{name}"), text.split("\nmod tests {").next().unwrap().to_owned());
        }
    }
}

/// The modules that define what `module` imports.
fn imports_of(module: &str, sources: &BTreeMap<String, String>) -> BTreeSet<String> {
    let parent = module.rsplit_once("::").map_or("", |(parent, _)| parent);
    let absolute = |path: String| match path.split_once("::")? {
        ("crate", rest) => Some(rest.to_owned()),
        ("super", rest) => Some(format!("{parent}::{rest}").trim_start_matches("::").to_owned()),
        _ => None,
    };
    used_paths(&sources[module])
        .into_iter()
        .filter_map(absolute)
        .filter_map(|path| defining_module(&path, sources))
        .collect()
}

fn defining_module(path: &str, sources: &BTreeMap<String, String>) -> Option<String> {
    if sources.contains_key(path) {
        return Some(path.to_owned());
    }
    let (module, item) = path.rsplit_once("::")?;
    let reexports = used_paths(sources.get(module).map_or("", String::as_str));
    let from_child = reexports.iter().map(|path| format!("{module}::{path}")).find(|path| {
        path.rsplit_once("::")
            .is_some_and(|(child, name)| name == item && child != module && sources.contains_key(child))
    });
    defining_module(from_child.as_deref().unwrap_or(module), sources)
}

/// Every path of every `use` statement, with the braces multiplied out.
fn used_paths(text: &str) -> Vec<String> {
    static PATTERNS: std::sync::LazyLock<[Regex; 2]> = std::sync::LazyLock::new(|| {
        [r"(?m)^(?:pub )?use ([^;]+);", r"([\w:]+::)\{([^{}]*)\}"].map(|it| Regex::new(it).unwrap())
    });
    let [statement, innermost] = &*PATTERNS;
    let mut tree = statement.captures_iter(text).map(|it| it[1].to_owned()).collect::<Vec<_>>().join(",");
    while let Some(group) = innermost.captures(&tree) {
        let paths: Vec<_> = group[2]
            .split(',')
            .filter_map(|it| it.split_whitespace().next())
            .map(|it| format!("{}{it}", &group[1]))
            .collect();
        tree.replace_range(group.get(0).unwrap().range(), &paths.join(","));
    }
    tree.split(',').map(|path| path.trim().trim_end_matches("::self").to_owned()).collect()
}
