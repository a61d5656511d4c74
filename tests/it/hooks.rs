//! Tests `[[on_checkpoint]]`: when a hook runs, what it holds, and that it cannot harm the run.

use nix::sys::signal::Signal;
use serde_json::json;
use toml::toml;

use crate::harness::Runtime::{Docker, Process};
use crate::harness::*;

on_each_runtime!([process: Process, slow_docker: Docker] {
    a_checkpoint_is_held_until_its_hook_has_ended,
    a_hook_runs_again_after_a_power_cut_but_never_twice_at_once,
    a_hook_that_hangs_is_ended_and_tried_again,
});

/// Notes its step, waits while `hold-hook` exists, reads its checkpoint, and prints a score that is best at step 20.
const EVALUATE: &str = r#"
exec 9>>hook.lock; flock -n 9 || echo $2 >>two-hooks
echo $2 >>began
while [ -e hold-hook ]; do sleep 0.02; done
cat "$1/train_state.pt" || exit 1
echo; echo $2 >>evaluated
echo "{\"score\": $(( ($2 - 20) * ($2 - 20) )), \"task\": {\"acc\": 0.5}, \"model\": \"text\"}"
"#;

/// A project that saves every 10 steps up to `steps`, and has one hook with these further `keys`.
fn with_a_hook(runtime: Runtime, steps: u64, keys: &str) -> Project {
    let project = Project::scripted_in(runtime, "训练 run", &["--save-interval=10", &format!("--steps={steps}")]);
    project.write("evaluate.sh", EVALUATE);
    let command = "['bash', 'evaluate.sh', '{{checkpoint.path}}', '{{checkpoint.step}}']";
    project.set(&format!("[[on_checkpoint]]\nname = 'eval'\ncommand = {command}\n{keys}"));
    project
}

fn until_begun(project: &Project, count: usize) {
    eventually("the hook", || (project.lines("began").len() >= count).then_some(()));
}

fn a_checkpoint_is_held_until_its_hook_has_ended(runtime: Runtime) {
    let project = with_a_hook(runtime, 40, "");
    project.set("[checkpoints]\nkeep_last = 1\nkeep_best = 1\nbest_by = 'score'\nbest_is = 'lowest'").hold("hook");
    project.ok("start");
    project.until_state("finished");
    until_begun(&project, 1);
    project.ok("prune");
    assert_eq!(project.steps_on_disk(), [10, 20, 30, 40]);
    assert_eq!(project.checkpoint(30)["waits_for"], json!(["eval"]));
    project.run("wait --timeout 1s").exits(1).says("its hooks have not");

    project.release("hook");
    project.ok("wait");
    let mut evaluated = project.numbers_in("evaluated");
    evaluated.sort_unstable();
    assert_eq!((evaluated, project.steps_on_disk()), (vec![10, 20, 30, 40], vec![20, 40]));
    assert_eq!(project.checkpoint(40)["results"], json!({ "score": 400, "task.acc": 0.5 }));
    project.ok("checkpoints show 20").says("score 0");
    assert_eq!(project.events("hook_ended").len(), 4);
    project.until_at_rest();
    project.assert_nothing_left();
}

fn runner_of(project: &Project) -> u64 {
    project.processes().into_iter().find(|pid| command_line(*pid).contains("trainctl run-hooks")).unwrap()
}

fn a_hook_runs_again_after_a_power_cut_but_never_twice_at_once(runtime: Runtime) {
    let project = with_a_hook(runtime, 10, "");
    project.hold("hook");
    project.ok("start");
    project.until_state("finished");
    until_begun(&project, 1);
    // The command outlives its runner, and the next runner has to end it first.
    send(runner_of(&project), Signal::SIGKILL);
    project.until("the warning", |status| status["warnings"].to_string().contains("interrupted"));
    project.ok("start").says("has finished");
    until_begun(&project, 2);

    send(runner_of(&project), Signal::SIGKILL);
    project.processes().into_iter().for_each(|pid| send(pid, Signal::SIGKILL));
    project.until_at_rest();
    project.release("hook");
    project.ok("wait");
    project.ok("wait");
    assert_eq!((project.numbers_in("evaluated"), project.exists("two-hooks")), (vec![10], false));
    project.until_at_rest();
    project.assert_nothing_left();
}

fn a_hook_that_hangs_is_ended_and_tried_again(runtime: Runtime) {
    let project = with_a_hook(runtime, 1_000_000, "timeout = '2s'\nretries = 1");
    project.write("trainctl.toml", project.read("trainctl.toml").replace("interval=10", "interval=0"));
    let alerts = Alerts::of(&project);
    project.hold("hook");
    let before = project.start_training();
    let step = project.save_now();
    assert!(alerts.until("hook_failed", 1)["text"].as_str().unwrap().contains(&format!("step {step}")));
    assert_eq!((project.numbers_in("began"), project.exists("two-hooks")), (vec![step; 2], false));
    project.until("the warning", |status| status["warnings"].to_string().contains("eval failed"));
    assert_eq!(project.checkpoint(step)["waits_for"], json!([]));
    project.assert_the_same_job_trains(&before);
}

#[test]
fn a_hook_outlives_the_supervisor_and_delays_no_stop() {
    let project = with_a_hook(Process, 1_000_000, "every = 20\nmax_backlog = 1000");
    project.hold("hook");
    // The job is quick only while the test needs saves. Otherwise a busy machine gets hundreds of them to evaluate.
    project.configure(toml! { job.args = ["{{checkpoints.dir}}", "--save-interval=10", "--quick-steps=20"] });
    project.write("step-time", "0.3");
    let ranks = rank_pids(&project.start_training());
    until_begun(&project, 1);
    project.kill_supervisor();
    let saves = project.lines("saved").len();
    project.write("step-time", "0.02");
    eventually("saves that nobody sees", || (project.lines("saved").len() > saves + 2).then_some(()));
    project.write("step-time", "0.3");
    project.ok("start").says("Adopted");
    assert_eq!(rank_pids(&project.status()), ranks);
    let last = saved_step(&project, &project.ok("graceful-stop --json").json());

    project.release("hook");
    project.run("wait").exits(3);
    let mut began = project.numbers_in("began");
    began.sort_unstable();
    assert_eq!(began, (20..=last).step_by(20).collect::<Vec<_>>());
}

#[test]
fn a_backlog_holds_only_so_many_checkpoints() {
    let project = with_a_hook(Process, 100, "max_backlog = 2");
    project.set("checkpoints.keep_last = 1").hold("hook");
    project.ok("start");
    project.until_state("finished");
    until_begun(&project, 1);
    project.ok("prune");
    let running = project.numbers_in("began")[0];
    let held = project.steps_on_disk();
    assert!(held.len() <= 3 && held.contains(&running) && held.ends_with(&[90, 100]), "{held:?}");
    project.release("hook");
    project.ok("wait");
    assert_eq!(project.steps_on_disk(), [100]);
    assert!(project.events("hook_ended").iter().all(|event| event["error"].is_null()));
}

#[test]
fn a_damaged_checkpoint_is_given_to_no_hook() {
    let project = with_a_hook(Process, 30, "");
    project.configure(
        toml! { job.args = ["{{checkpoints.dir}}", "--save-interval=10", "--steps=30", "--short-saves", "20", "21"] },
    );
    project.ok("start");
    project.ok("wait");
    let mut began = project.numbers_in("began");
    began.sort_unstable();
    assert_eq!(began, [10, 30]);
}

#[test]
fn a_rollback_ends_the_hook_and_the_step_is_evaluated_anew() {
    let project = with_a_hook(Process, 20, "every = 20");
    project.hold("hook");
    project.ok("start");
    project.until_state("finished");
    until_begun(&project, 1);
    project.ok("rollback --to 10");
    project.until_at_rest();
    project.release("hook");
    project.ok("start");
    project.ok("wait");
    assert_eq!((project.numbers_in("began"), project.numbers_in("evaluated")), (vec![20, 20], vec![20]));
}

#[test]
fn docker_a_hook_runs_in_the_image_or_on_the_host_and_sees_only_its_gpus() {
    let project = Project::scripted(Docker, &["--steps=5"]);
    let report =
        "echo \"$TRAINING|${CUDA_VISIBLE_DEVICES-unset}|$(test -d /var/tmp/trainctl-$(id -u) && echo host)\" >$0";
    project.configure(toml! {
        job.env = { TRAINING = "{{name}}-{{attempt}}" }
        on_checkpoint = [
            { name = "image", command = ["bash", "-c", report, "in-image"] },
            { name = "host", command = ["bash", "-c", report, "on-host"], on_host = true },
            { name = "gpu", command = ["bash", "-c", report, "with-gpu"], on_host = true, gpus = [7] },
        ]
    });
    project.ok("start");
    project.ok("wait");
    let seen = ["in-image", "on-host", "with-gpu"].map(|file| project.read(file));
    assert_eq!(seen, ["scripted-1||\n", "||host\n", "|7|host\n"]);
}

#[test]
fn a_scratch_run_runs_no_hook() {
    let project = with_a_hook(Process, 20, "");
    project.set("[[copy]]\nto = 'copies'");
    project.ok("start --scratch --foreground");
    project.until_at_rest();
    assert!(!project.exists("began") && !project.exists("copies"));
}

#[test]
fn a_mistyped_best_by_deletes_no_evaluated_checkpoint() {
    let project = with_a_hook(Process, 30, "");
    project.set("[checkpoints]\nkeep_last = 1\nkeep_best = 1\nbest_by = 'scroe'\nbest_is = 'lowest'");
    project.ok("start");
    project.ok("wait");
    project.ok("prune").says("Did you mean `score`?");
    assert_eq!(project.steps_on_disk(), [10, 20, 30]);
}

#[test]
fn a_finished_run_takes_a_mended_hook_and_a_new_one_for_its_last_step() {
    let project = with_a_hook(Process, 25, "every = 1000\nretries = 0");
    project.write("trainctl.toml", project.read("trainctl.toml").replace("evaluate.sh", "evalute.sh"));
    project.ok("start");
    project.run("wait").exits(1).says("eval has failed");
    project.write("trainctl.toml", project.read("trainctl.toml").replace("evalute.sh", "evaluate.sh"));
    project.set("[[copy]]\nto = 'copies'").ok("start").says("has finished");
    project.ok("wait");
    assert_eq!((project.numbers_in("evaluated"), project.launches()), (vec![25], vec![0]));
    assert!(project.exists("copies/iter_0000025") && !project.exists("copies/iter_0000020"));
}
