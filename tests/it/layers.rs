//! The source keeps the shape that `docs/contributing/architecture.md` describes.

mod modules;

use std::collections::{BTreeMap, BTreeSet};

use modules::{ItemPath, MODULES, home_of};
use regex::Regex;

/// The modules that make decisions, and so must be testable without a machine.
const PURE: [&str; 3] = ["domain", "planner", "config"];

/// The modules that use anything from the top-level module `name`, other than its own.
fn users_of(name: &str) -> Vec<&'static ItemPath> {
    let users = MODULES.iter().filter(|(_, module)| module.paths.iter().any(|path| path[0] == name));
    users.map(|(user, _)| user).filter(|user| user[0] != name).collect()
}

#[test]
fn modules_import_only_from_those_listed_after_them() {
    let lines = include_str!("../../src/lib.rs").lines();
    let order: Vec<&str> = lines.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    let mut uses = 0;
    for (position, used) in order.iter().enumerate() {
        for user in users_of(used) {
            assert!(order[..position].contains(&user[0].as_str()), "{} imports {used}", user.join("::"));
            uses += 1;
        }
    }
    assert!(uses > 300, "only {uses} imports were found");
}

/// A module may use what its parent defines. But two children of one parent must not need each other, even indirectly.
#[test]
fn sibling_modules_do_not_import_each_other_in_a_circle() {
    let mut imports: BTreeMap<&[String], BTreeSet<&[String]>> = BTreeMap::new();
    for (user, module) in MODULES.iter() {
        for used in module.paths.iter().filter_map(|path| home_of(path)) {
            if let Some(depth) = user.iter().zip(used).position(|(one, other)| one != other) {
                imports.entry(&user[..=depth]).or_default().insert(&used[..=depth]);
            }
        }
    }
    assert!(imports.len() > 100, "only {} modules with imports were found", imports.len());

    // Take away the modules that import nothing which is left, until only circles and their users remain.
    while let Some(leaf) =
        imports.keys().copied().find(|user| imports[user].iter().all(|used| !imports.contains_key(used)))
    {
        imports.remove(leaf);
    }
    let left: Vec<String> = imports.keys().map(|module| module.join("::")).collect();
    assert!(left.is_empty(), "these are in a circle of imports, or use one that is: {left:#?}");
}

/// A glob hides where a name comes from, both from a reader and from the test above.
#[test]
fn no_module_is_imported_by_a_glob() {
    for (user, module) in MODULES.iter() {
        for path in module.paths.iter().filter(|path| path.last().is_some_and(|last| last == "*")) {
            assert!(!MODULES.contains_key(&path[..path.len() - 1]), "{} imports {}", user.join("::"), path.join("::"));
        }
    }
}

#[test]
fn pure_modules_have_no_clock_file_thread_or_process() {
    let impure =
        Regex::new(r"\b(fs|process|thread|tokio|nix|env)::|Instant|SystemTime|::now\(|\.exists\(|\.is_(file|dir)\(")
            .unwrap();
    let pure: Vec<_> = MODULES.iter().filter(|(path, _)| PURE.contains(&path[0].as_str())).collect();
    assert!(pure.len() > 40);
    for (path, module) in pure {
        assert_eq!(impure.find(&module.code).map(|found| found.as_str()), None, "in {}", path.join("::"));
        assert!(!users_of("sys").contains(&path), "{} imports sys", path.join("::"));
    }
}

/// The supervisor must be able to call an operation, and it has no terminal or command line.
#[test]
fn operations_neither_parse_arguments_nor_print() {
    let of_the_cli = Regex::new(r"\bclap\b|\be?print(ln)?!|\bstd(out|err)\(\)").unwrap();
    let operations: Vec<_> = MODULES.iter().filter(|(path, _)| path[0] == "ops").collect();
    assert!(operations.len() > 5);
    for (path, module) in operations {
        assert_eq!(of_the_cli.find(&module.code).map(|found| found.as_str()), None, "in {}", path.join("::"));
    }
}

#[test]
fn the_supervisor_does_not_depend_on_the_planner() {
    let users: BTreeSet<&str> = users_of("planner").iter().map(|user| user[0].as_str()).collect();
    assert_eq!(Vec::from_iter(users), ["cli", "prelaunch"]);
}
