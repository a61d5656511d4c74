//! The source keeps the shape that `docs/contributing/architecture.md` describes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use regex::Regex;

const PURE: [&str; 6] = ["run", "failure", "framework", "plan", "retention", "config"];

/// Each file's path below `src`, its top module, and its code without the tests.
fn sources() -> Vec<(String, String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(root.to_str().unwrap()))).unwrap();
    let read = |file: &Path| {
        let name = file.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        let module = name.split(['/', '.']).next().unwrap().to_owned();
        let text = fs::read_to_string(file).unwrap();
        let tests = Regex::new(r"#\[cfg\(test\)\]\n.*mod tests \{").unwrap();
        (name, module, tests.split(&text).next().unwrap().to_owned())
    };
    let is_apart =
        |name: &str| ["tests", "simulation", "fuzz/", "shim/program", "lib.rs"].iter().any(|part| name.contains(part));
    files.map(|file| read(&file.unwrap())).filter(|(name, ..)| !is_apart(name) && name != "main.rs").collect()
}

fn imports(code: &str) -> BTreeSet<&str> {
    let paths = Regex::new(r"crate::(\w+|\{[^;]*\})").unwrap();
    let named = paths.captures_iter(code).flat_map(|found| found.get(1).unwrap().as_str().split(['{', '}', ',']));
    named.filter_map(|path| path.trim().split("::").next()).collect()
}

#[test]
fn modules_import_only_from_those_listed_after_them() {
    let listed = include_str!("../../src/lib.rs").lines();
    let order: Vec<&str> = listed.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    let place = |module: &str| order.iter().position(|listed| *listed == module);
    let (mut upward, mut downward) = (Vec::new(), 0);
    for (file, module, code) in sources() {
        for import in imports(&code).into_iter().filter(|import| place(import).is_some() && *import != module) {
            if place(import) < Some(place(&module).unwrap()) {
                upward.push(format!("{file} imports {import}"));
            }
            downward += 1;
        }
    }
    assert_eq!(upward, [""; 0]);
    assert!(downward > 300, "only {downward} imports were found");
}

#[test]
fn pure_modules_have_no_clock_file_thread_or_process() {
    let impure =
        Regex::new(r"\b(fs|process|thread|tokio|nix|env)::|Instant|SystemTime|::now\(|\.exists\(|\.is_(file|dir)\(")
            .unwrap();
    let pure: Vec<_> = sources().into_iter().filter(|(_, module, _)| PURE.contains(&module.as_str())).collect();
    assert!(pure.len() > 40);
    for (file, _, code) in pure {
        assert_eq!(impure.find(&code).map(|found| found.as_str()), None, "in {file}");
        assert!(!imports(&code).contains("sys"), "{file} imports sys");
    }
}

#[test]
fn the_supervisor_does_not_depend_on_the_planner() {
    let users: BTreeSet<String> = sources()
        .into_iter()
        .filter(|(_, module, code)| module != "plan" && imports(code).contains("plan"))
        .map(|(file, ..)| file)
        .collect();
    assert_eq!(Vec::from_iter(users), ["cli/plan.rs", "setup/layout.rs"]);
}
