//! Tests reading the recipes that ship with each Bridge version, with no GPU and no CUDA emulation.

use super::*;

const QWEN3_MOE: &str = r"bridge\.recipes\..*qwen3_30b_a3b_pretrain";
const DEEPSEEK_V3: &str = r"bridge\.recipes\..*deepseek_v3\..*pretrain";

/// Creates a project that runs `bridge_recipes.py` with the argument `which`. `release` is the Bridge version's folder
/// in the Python environment.
fn with_recipes(release: &str, which: &str) -> Project {
    let project = with_env(bridge(Process, "run"), "PYTHONPATH", &format!("{}/{release}", python_env()));
    let args = [which, "train.train_iters=4", "train.global_batch_size=8"];
    project.configure(toml! { job = { script = "bridge_recipes.py", args = (args.to_vec()) } });
    project
}

fn their_index_is_built_and_they_are_launched(release: &str) {
    for recipe in [QWEN3_MOE, DEEPSEEK_V3] {
        let project = data::bridge_on_parquet(with_recipes(release, recipe));
        project.ok("start --foreground").says("of them new");
        project.ok("logs").says("launched");
        assert!(project.files_in("prepared/index-cache").len() >= 15);
        if recipe == QWEN3_MOE {
            let report = project.ok("check --recipe --json").json();
            // An old Bridge version stores the signal as a number.
            assert!(["SIGINT", "2"].iter().any(|name| report["recipe"]["signal"] == *name), "{report:#}");
        }
    }
}

#[test]
fn slow_qwen3_moe_and_deepseek_v3_start_on_bridge_0_2() {
    their_index_is_built_and_they_are_launched("bridge-0.2");
}

#[test]
fn slow_qwen3_moe_and_deepseek_v3_start_on_bridge_0_5_1() {
    their_index_is_built_and_they_are_launched("old-bridge");
}

#[test]
fn slow_qwen3_moe_and_deepseek_v3_start_on_bridge_0_8() {
    their_index_is_built_and_they_are_launched("none");
}

/// Asserts that no recipe needs a GPU or other ranks, and that as many reach `pretrain()` as
/// docs/contributing/testing.md says.
fn every_recipe_is_tried(release: &str, version: &str) {
    let project = with_recipes(release, "--all");
    let mut check = project.spawn("check --recipe");
    let tried = || fs::read_dir(project.dir.join("outputs")).map_or(0, Iterator::count);
    while check.is_running() {
        let before = tried();
        eventually("another recipe", || (tried() > before || !check.is_running()).then_some(()));
    }
    check.finish().says("every recipe was tried");

    let outputs = project.files_in("outputs");
    let with = |report: &str| {
        let has_it = |output: &[u8]| String::from_utf8_lossy(output).contains(&format!("-report {{\"{report}\""));
        outputs.iter().filter(|(_, output)| has_it(output)).map(|(recipe, _)| recipe).collect::<Vec<_>>()
    };
    assert!(with("cannot_run").is_empty(), "{:#?}", with("cannot_run"));
    let row = format!("| {version} | {} | {} |", outputs.len(), with("settings").len());
    let docs = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/contributing/testing.md")).unwrap();
    assert!(docs.contains(&row), "{row}");
}

#[test]
fn slow_every_recipe_of_bridge_0_2() {
    every_recipe_is_tried("bridge-0.2", "0.2.0rc6");
}

#[test]
fn slow_every_recipe_of_bridge_0_5_1() {
    every_recipe_is_tried("old-bridge", "0.5.1");
}

#[test]
fn slow_every_recipe_of_bridge_0_8() {
    every_recipe_is_tried("none", "0.8.0");
}
