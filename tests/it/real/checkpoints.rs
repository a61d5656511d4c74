//! Tests managing checkpoints that real Megatron wrote, and that it must be able to load again.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

on_each_runtime!(slow_the_drill);

fn saving_every(project: Project, steps: u64) -> Project {
    let config = project.read("trainctl.toml").replace("save_interval=1000", &format!("save_interval={steps}"));
    project.write("trainctl.toml", config);
    with_env(project, "STEP_SLEEP", "0")
}

type Harm = fn(&Project);

const TEXT: &str = "ckpt/latest_checkpointed_iteration.txt";
const STATE: &str = "ckpt/latest_train_state.pt";

/// Ways to damage a run whose last saves are steps 20 and 30, each with the step that the run must then resume from.
const HARMS: [(&str, Harm, u64); 7] = [
    ("a truncated shard", |project| truncate(&project.largest_shard(30)), 20),
    ("a missing file", |project| project.remove("ckpt/iter_0000030/.metadata"), 20),
    ("4 KiB zeroed", |project| project.rot(30), 20),
    ("empty trackers", |project| [TEXT, STATE].into_iter().for_each(|file| project.write(file, "")), 30),
    ("missing trackers", |project| [TEXT, STATE].into_iter().for_each(|file| project.remove(file)), 30),
    ("a tracker that names no checkpoint", |project| project.write(TEXT, "35"), 30),
    (
        "a stale tracker",
        |project| project.write(STATE, fs::read(project.dir.join("ckpt/iter_0000010/train_state.pt")).unwrap()),
        30,
    ),
];

fn truncate(shard: &std::path::Path) {
    let file = fs::OpenOptions::new().write(true).open(shard).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
}

/// Applies each kind of damage and resumes. Matching losses show that the weights, optimizer and data position were
/// restored.
fn resume_past(project: Project, harms: &[(&str, Harm, u64)], is_old: bool) {
    let project = saving_every(project, 10);
    project.ok("start --foreground -- train.exit_interval=30");
    let restore = project.backup();
    for (name, harm, step) in harms {
        restore();
        harm(&project);
        project.ok("start --foreground").says(&format!("to resume from step {step}"));
        let resumed = losses(&project.ok("logs --attempt 2").stdout);
        assert_eq!(resumed, uninterrupted(is_old).clone().split_off(&(step + 1)), "after {name}");
        project.ok("checkpoints verify --deep");
    }
}

#[test]
fn slow_changed_bytes_end_in_a_resume_from_the_checkpoint_before() {
    resume_past(bridge(Process, "run"), &HARMS[2..3], false);
}

#[test]
fn slow_every_harm_ends_in_a_resume_from_the_right_step() {
    resume_past(bridge(Process, "run"), &HARMS, false);
}

#[test]
fn slow_the_same_on_bridge_0_5_1_in_docker() {
    resume_past(old_bridge(bridge(Docker, "run")), &HARMS, true);
}

fn prune_in_a_loop_during_slow_saves(project: Project, overrides: &str, is_old: bool) {
    let project = with_env(saving_every(project, 4), "SAVE_SLEEP", "1");
    project.configure(toml! { [checkpoints] keep_last = 1 keep_every = 16 });
    project.ok(format!("start {overrides}").trim());
    let (is_over, mut beside_a_save) = (AtomicBool::new(false), 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            project.run("wait");
            is_over.store(true, Ordering::Relaxed);
        });
        // Prune while the supervisor is running at first, and later without it, as cron would.
        let mut is_supervised = true;
        while !is_over.load(Ordering::Relaxed) {
            let outcome = project.ok("prune --json");
            let rows = outcome.json().as_array().unwrap().clone();
            assert!(outcome.stderr.is_empty() && rows.iter().all(|row| row["health"] != "corrupt"), "{outcome:?}");
            beside_a_save += u32::from(rows.iter().any(|row| row["health"] == "writing"));
            if rows.iter().any(|row| row["step"].as_u64() >= Some(20)) && std::mem::take(&mut is_supervised) {
                project.kill_supervisor();
            }
        }
    });
    assert!(beside_a_save >= 10, "only {beside_a_save} prunes met a save");
    project.ok("wait");
    project.ok("prune");
    assert_eq!(
        (project.steps_on_disk(), &losses(&project.ok("logs").stdout)),
        (vec![16, 32, STEPS], uninterrupted(is_old))
    );
    project.ok("rollback --to 32");
    project.ok("start --foreground --set job.env.SAVE_SLEEP=0");
    assert_same_losses(&project, 32, is_old);
}

#[test]
fn slow_prunes_in_a_loop_harm_no_slow_save() {
    prune_in_a_loop_during_slow_saves(bridge(Process, "run"), "", false);
}

/// Later Bridge versions save in the background with nvidia-resiliency-ext, which the test environment lacks.
#[test]
fn slow_prunes_in_a_loop_harm_no_save_in_the_background() {
    let overrides = "-- checkpoint.async_save=true checkpoint.async_strategy=mcore";
    prune_in_a_loop_during_slow_saves(old_bridge(bridge(Process, "run")), overrides, true);
}

#[test]
fn slow_as_root_a_disk_that_fills_up_ends_in_a_saved_checkpoint() {
    let project = with_env(saving_every(bridge(Process, "run"), 5), "STEP_SLEEP", "0.3");
    project.configure(toml! { [checkpoints] dir = "disk/ckpt" });
    let disk = SmallDisk::mount(project.dir.join("disk"), "size=1m");
    project.run("start --foreground").exits(1).says("disk is full");
    let receipt = project.status()["receipt"].clone();
    assert!(receipt["outcome"] == "saved" && receipt["steps_lost"] == 0, "{receipt}");
    disk.resize("size=100m");
    resume_to_the_same_losses(&project, receipt["step"].as_u64().unwrap(), false);
}

#[test]
fn slow_a_pinned_ckpt_step_is_killed_before_it_saves() {
    let project = saving_every(bridge(Process, "run"), 10);
    project.ok("start --foreground -- train.exit_interval=20");
    let line = "start --foreground --set job.env.STEP_SLEEP=1 -- checkpoint.ckpt_step=10";
    project.run(line).exits(4).says("began at step 10, not from its checkpoint of step 20");
    assert_eq!((project.read(TEXT).as_str(), project.steps_on_disk()), ("20", vec![10, 20]));
}

#[test]
fn slow_non_persistent_checkpoints_are_resumed_from_and_rolled_back() {
    let project = saving_every(bridge(Process, "run"), 10);
    let overrides = "checkpoint.non_persistent_ckpt_type=global checkpoint.non_persistent_save_interval=13";
    project.ok(&format!("start --foreground -- {overrides} train.exit_interval=26"));
    assert_eq!(project.checkpoints().last().unwrap()["kind"], "non_persistent");
    let restore = project.backup();
    project.ok(&format!("start --foreground -- {overrides}")).says("to resume from step 26");
    assert_same_losses(&project, 26, false);
    restore();
    project.ok("rollback --to 10");
    project.ok(&format!("start --foreground -- {overrides}"));
    assert_same_losses(&project, 10, false);
}

#[test]
fn slow_megatron_lm_is_pruned_and_falls_back_in_both_formats() {
    for format in ["torch_dist", "torch"] {
        let project = with_env(megatron_lm(Process, format), "STEP_SLEEP", "0");
        project.configure(toml! { [checkpoints] keep_last = 2 });
        project.ok("start --foreground -- --save-interval 10 --exit-interval 30");
        project.until_at_rest();
        assert_eq!(project.steps_on_disk(), [20, 30]);
        let legacy = project.dir.join("ckpt/iter_0000030/mp_rank_00/model_optim_rng.pt");
        truncate(&if format == "torch" { legacy } else { project.largest_shard(30) });
        project.ok("start --foreground");
        assert_eq!(losses(&project.ok("logs --attempt 2").stdout).keys().next(), Some(&21), "{format}");
    }
}

fn slow_the_drill(runtime: Runtime) {
    let project = with_env(bridge(runtime, "run"), "SAVE_SLEEP", "3");
    let report = project.ok("drill --json").json();
    assert!(report["save_seconds"].as_f64() >= Some(3.0) && !project.exists("ckpt/latest_train_state.pt"), "{report}");
    project.assert_nothing_left();
}

#[test]
fn a_checkpoint_whose_chunks_do_not_cover_a_tensor_is_corrupt() {
    let project = Project::empty(Process, "run");
    project.copy_in("tests/rig");
    project.configure(toml! {
        name = "partial"
        job = { framework = "torchtitan", command = ["true"] }
        checkpoints.dir = "ckpt"
    });
    assert!(project.shell(python()).arg("partial_checkpoints.py").status().unwrap().success());
    let health: Vec<_> = project.checkpoints().iter().map(|row| row["health"].clone()).collect();
    assert_eq!(health, ["complete", "corrupt", "corrupt"]);
    project.run("checkpoints verify").exits(1).says("its chunks cover 12 of the 24 elements of optimizer.exp_avg");
}
