//! Tests with Megatron-Bridge 0.2 and megatron-core 0.15, the closest versions on PyPI to NVIDIA's `nemo:25.11` image.

use super::*;

on_each_runtime!(slow_a_stop_is_resumed_exactly);

const TEXT: &str = "ckpt/latest_checkpointed_iteration.txt";
const IN_THE_BACKGROUND: &str = "checkpoint.async_save=true checkpoint.save_interval=8";

fn path() -> String {
    format!("{}/bridge-0.2", python_env())
}

pub fn project(runtime: Runtime) -> Project {
    with_env(bridge(runtime, "run"), "PYTHONPATH", &path())
}

fn finish_from(project: &Project, step: u64, overrides: &str) {
    static LOSSES: OnceLock<Losses> = OnceLock::new();
    project
        .ok(format!("start --foreground --set job.env.STEP_SLEEP=0 -- {overrides}").trim())
        .says(&format!("to resume from step {step}"))
        .says(&format!("finished at step {STEPS}"));
    let expected = LOSSES.get_or_init(|| losses_by_hand(&format!("PYTHONPATH={}", path())));
    assert_eq!(losses(&project.ok("logs --attempt 2").stdout), expected.clone().split_off(&(step + 1)));
    assert_eq!(&losses(&project.ok("logs").stdout), expected);
    assert_eq!(project.events("trackers_repaired"), [serde_json::Value::Null; 0]);
    project.ok("checkpoints verify --deep");
    project.assert_nothing_left();
}

fn slow_a_stop_is_resumed_exactly(runtime: Runtime) {
    let project = project(runtime);
    project.start_training();
    let step = stop(&project, 0.0);
    assert_eq!(project.status()["exit_code"], 0);
    finish_from(&project, step, "");
}

#[test]
fn slow_saves_in_the_background_are_seen_hashed_and_pruned() {
    let project = project(Process);
    project.configure(toml! { [checkpoints] keep_last = 1 });
    project.ok(&format!("start -- {IN_THE_BACKGROUND}"));
    project.until("the second save", |status| status["checkpoint_step"] == 16);
    assert!(eventually("the tracker", || project.read(TEXT).parse::<u64>().ok()) > 16);
    eventually("checksums and a prune", || {
        let oldest = project.checkpoints().remove(0);
        (oldest["step"].as_u64() >= Some(16) && oldest["checksums"] == "stored").then_some(())
    });
    let step = stop(&project, 0.0);
    finish_from(&project, step, IN_THE_BACKGROUND);
}

/// An attached job has no probe to install the signal handler.
#[test]
fn slow_an_attached_job_is_ended_after_a_save_in_the_background() {
    let project = project(Process);
    let line = by_hand(&format!("STEP_SLEEP=0.5 PYTHONPATH={}", path()), &format!("{IN_THE_BACKGROUND} >log 2>&1"));
    let _job = ExternalJob::launch(&project, &line.replace("checkpoint.save_interval=1000", ""), "", &[]);
    eventually("a step", || (!losses(&project.read("log")).is_empty()).then_some(()));
    project.ok("attach");
    assert!(project.until_event("no_handler", 1)["why"].as_str().unwrap().contains("0.5.1"));
    let receipt = project.ok("graceful-stop --json").json();
    let (step, trained) = (receipt["step"].as_u64().unwrap(), losses(&project.read("log")).len() as u64);
    assert!(receipt["outcome"] == "saved" && step.is_multiple_of(8) && trained < STEPS, "{receipt}");
    assert!(receipt["steps_lost"] == trained - step && project.read(TEXT).parse::<u64>().unwrap() > step, "{receipt}");
    finish_from(&project, step, "");
}

/// The job logs so rarely that it would save before its first logged step.
#[test]
fn slow_a_start_from_step_0_is_killed_before_it_saves() {
    let project = project(Process);
    let saving = "checkpoint.save_interval=10 logger.log_interval=30";
    project.ok(&format!("start --foreground --set job.env.STEP_SLEEP=0 -- {saving} train.exit_interval=20"));
    project.until_at_rest();
    let before = project.files_in("ckpt");
    let line = format!("start --foreground -- {saving} checkpoint.load=null");
    project.run(&line).exits(4).says("began at step 0, not from its checkpoint of step 20");
    assert!(project.files_in("ckpt") == before);
    project.assert_nothing_left();
}

/// This version saves its last step twice, and the second save overwrites the first.
#[test]
fn slow_the_smoke_config_finishes_with_a_good_checkpoint() {
    let project = with_env(project(Process), "SAVE_SLEEP", "4");
    let smoke: toml::Table = include_str!("../../../configs/moe-2b-smoke.toml").parse().unwrap();
    let args = [&[".".into()], &smoke["job"]["args"].as_array().unwrap()[..]].concat();
    project.configure(toml! { [job] args = args });
    project.ok("start --foreground").says("finished at step 5");
    assert_eq!(project.ok("logs").stdout.matches("successfully saved checkpoint").count(), 2);
    project.until_at_rest();
    project.ok("checkpoints verify --deep");
    assert_eq!(project.steps_on_disk(), [5]);
}
