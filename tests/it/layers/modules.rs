//! Reads the modules of `src/`, and works out which other modules each one uses.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

/// A path from the crate's root, such as `["domain", "run", "Attempt"]`.
pub type ItemPath = Vec<String>;

/// One source file.
pub struct Module {
    /// Its code, without comments and unit tests.
    pub code: String,
    /// Every path into this crate that the code imports or spells out.
    pub paths: Vec<ItemPath>,
}

/// The library's modules by their paths, without test code and the shim, which is a program of its own.
pub static MODULES: LazyLock<BTreeMap<ItemPath, Module>> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let left_out = Regex::new(r"tests|simulation|^fuzz/|^shim/program/|^lib\.rs|^main\.rs").unwrap();
    let tests_and_comments = Regex::new(r"(?s:#\[cfg\(test\)\]\n[^\n]*mod tests \{.*)|//.*").unwrap();
    let mut sources = BTreeMap::new();
    for file in glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(root.to_str().unwrap()))).unwrap() {
        let file = file.unwrap();
        let name = file.strip_prefix(&root).unwrap().to_str().unwrap();
        if !left_out.is_match(name) {
            let path = name.trim_end_matches(".rs").trim_end_matches("/mod").split('/').map(str::to_owned).collect();
            sources.insert(path, tests_and_comments.replace_all(&fs::read_to_string(&file).unwrap(), "").into_owned());
        }
    }
    let module = |(path, code): (&ItemPath, &String)| {
        let paths = written_paths(code).into_iter().filter_map(|written| absolute(path, &written, &sources));
        (path.clone(), Module { code: code.clone(), paths: paths.collect() })
    };
    sources.iter().map(module).collect()
});

/// The module that defines the item at `path`, found by following re-exports.
pub fn home_of(path: &[String]) -> Option<&'static ItemPath> {
    let (home, module) = (1..=path.len()).rev().find_map(|length| MODULES.get_key_value(&path[..length]))?;
    let is_a_reexport =
        |used: &&ItemPath| used.starts_with(home) && used.len() > home.len() + 1 && used.last() == path.get(home.len());
    match module.paths.iter().find(is_a_reexport) {
        Some(original) => home_of(original),
        None => Some(home),
    }
}

/// The paths in `use` declarations, and those elsewhere that begin with `crate` or `super`.
fn written_paths(code: &str) -> Vec<String> {
    static PATH: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?m)^ *(?:pub\S* )?use ([^;]+);|\b((?:crate|super)(?:::\w+)+)").unwrap());
    PATH.captures_iter(code).flat_map(|found| expand_braces(found.extract::<1>().1[0])).collect()
}

/// Turns `a::{b, c::{self, d as e}}` into `a::b`, `a::c` and `a::c::d`.
fn expand_braces(tree: &str) -> Vec<String> {
    let tree = tree.trim();
    let Some((prefix, list)) = tree.split_once('{') else {
        return vec![tree.split(" as ").next().unwrap().to_owned()];
    };
    let mut depth = 0;
    let is_a_separator = |character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        character == ',' && depth == 0
    };
    let branches = list.strip_suffix('}').unwrap().split(is_a_separator).filter(|branch| !branch.trim().is_empty());
    let paths = branches.flat_map(expand_braces).map(|branch| format!("{prefix}{branch}"));
    paths.map(|path| path.trim_end_matches("::self").to_owned()).collect()
}

/// The path from the crate's root, or `None` for a path into another crate.
fn absolute(module: &[String], written: &str, sources: &BTreeMap<ItemPath, String>) -> Option<ItemPath> {
    let mut path = module.to_vec();
    for (position, segment) in written.split("::").enumerate() {
        match segment {
            "crate" => path.clear(),
            "super" => path.truncate(path.len() - 1),
            "self" => {}
            _ => {
                path.push(segment.to_owned());
                if position == 0 && !sources.contains_key(&path) {
                    return None;
                }
            }
        }
    }
    Some(path)
}
