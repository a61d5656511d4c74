//! Tests the retention policy, as applied by the supervisor and by `prune`.

use toml::toml;

use super::*;
use crate::harness::Runtime::Docker;

on_each_runtime!(the_supervisor_prunes_after_each_save, a_job_that_trainctl_did_not_launch_is_pruned_beside_its_saves);

fn the_supervisor_prunes_after_each_save(runtime: Runtime) {
    let project = Project::scripted(runtime, &["--save-interval=10", "--best-at=20", "--step-time=0.005"]);
    keeping(&project, "keep_last = 2, keep_every = 30, keep_best = 1");
    project.ok("start");
    eventually("a prune while it trains", || {
        (project.trained() > 70 && !project.exists("ckpt/iter_0000050")).then_some(())
    });
    let stop = saved_step(&project, &project.ok("graceful-stop --json").json());
    project.until_at_rest();
    let last = stop / 10 * 10;
    let is_kept = |step: &u64| [20, last - 10, last, stop].contains(step) || step.is_multiple_of(30);
    assert_eq!(project.steps_on_disk(), (1..=stop).filter(is_kept).collect::<Vec<_>>());
    assert!(project.checkpoints().iter().all(|row| row["checksums"] == "stored"));
}

#[test]
fn a_dry_run_gives_each_reason_and_removes_nothing() {
    let project = five_saves(Process, &[]);
    project.ok("prune").says("nothing is pruned without a keep_* key");
    keeping(&project, "keep_last = 2");
    project.ok("checkpoints pin 10");
    let rows = project.ok("prune --dry-run --json").json();
    let reasons: Vec<_> = rows.as_array().unwrap().iter().map(|row| row["reasons"][0].clone()).collect();
    assert_eq!(reasons, ["pinned", "no_rule_keeps_it", "no_rule_keeps_it", "keep_last", "newest_good"]);
    project.ok("prune --dry-run").says("Would remove steps 20 and 30");
    assert_eq!(project.steps_on_disk().len(), 5);

    project.ok("prune");
    assert_eq!(project.steps_on_disk(), [10, 40, 50]);
    project.ok("checkpoints unpin 10");
    project.ok("prune");
    assert_eq!(project.steps_on_disk(), [40, 50]);
    project.run("checkpoints pin 10").exits(1).says("no checkpoint of step 10");
}

#[test]
fn the_last_checkpoint_before_a_nan_or_a_spike_stays_until_the_loss_recovers() {
    for (kind, resumes_from) in [("--nan", 20), ("--tag=spike", 50)] {
        let project = Project::scripted(Process, &[&FIVE_SAVES[..], &["--bad-loss", "25", "55", kind]].concat());
        keeping(&project, "keep_last = 1");
        let project = finished(project);
        let suspects: Vec<_> = project.checkpoints().iter().map(|row| row["suspect"].clone()).collect();
        assert_eq!((project.steps_on_disk(), suspects), (vec![20, 50], vec![false.into(), true.into()]), "{kind}");
        project.ok("start --foreground -- --steps=70").says(&format!("to resume from step {resumes_from}"));
        assert_eq!(project.steps_on_disk(), [70]);
    }
}

fn a_job_that_trainctl_did_not_launch_is_pruned_beside_its_saves(runtime: Runtime) {
    let project = Project::scripted(runtime, &[]);
    keeping(&project, "keep_last = 1");
    let line = format!(
        "{PLAIN_PYTHON} -m torch.distributed.run trainer.py ckpt --save-interval=10 --bad-loss 25 1000000 --nan >log 2>&1"
    );
    let _job = ExternalJob::launch(&project, &line, "/workspace", &[]);
    eventually("saves", || (project.trained() > 40).then_some(()));
    project.hold("save");
    project.until_held("save");
    // Only root can see where a root container's output goes.
    let outcome = project.ok(if runtime == Docker { "prune --quiet --log log" } else { "prune --quiet" });
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.as_str()), ("", ""));
    let saving = project.trained();
    assert_eq!(project.steps_on_disk(), [20, saving - 10, saving]);
    assert!(!project.exists(".runtime"));
}

#[test]
fn while_the_run_is_active_the_policy_is_the_one_that_it_was_started_with() {
    let project = Project::scripted(Process, &["--save-interval=2"]);
    project.ok("start");
    project.until_step(8);
    keeping(&project, "keep_last = 1");
    project.ok("prune").says("`trainctl restart` applies it");
    project.write("trainctl.toml", "half [ edited");
    project.kill_supervisor();
    project.ok("prune --quiet");
    assert_eq!(project.steps_on_disk()[0], 2);
}

#[test]
fn many_prunes_at_once_do_the_work_of_one() {
    let project = five_saves(Process, &["--save-interval=1"]);
    keeping(&project, "keep_last = 2");
    for outcome in [(); 8].map(|()| project.spawn("prune --quiet")).map(Running::finish) {
        assert_eq!(outcome.exits(0).stderr, "");
    }
    assert_eq!(project.steps_on_disk(), [49, 50]);
    project.ok("checkpoints verify --deep");
}

#[test]
fn what_is_wrong_is_said_even_when_quiet() {
    let project = five_saves(Process, &["--setting=most_recent_k: 3"]);
    keeping(&project, "keep_last = 1");
    project.rot(50);
    project.ok("prune --quiet").says("most_recent_k = 3").says("step 50 does not count as good");
    assert_eq!(project.steps_on_disk(), [40, 50]);

    ["40", "50"].into_iter().for_each(|step| project.remove(&format!("ckpt/iter_00000{step}/train_state.pt")));
    project.ok("prune --quiet").says("no checkpoint is good");
    std::fs::rename(project.dir.join("ckpt"), project.dir.join("unmounted")).unwrap();
    project.run("prune --quiet").exits(1).says("check that its disk is mounted");
}

#[test]
fn docker_as_root_what_a_root_container_wrote_is_removed_through_the_runtime() {
    let project = Project::scripted(Docker, &FIVE_SAVES).owned_by_non_root();
    keeping(&project, "keep_last = 4");
    let project = finished(project);
    assert_eq!(project.steps_on_disk(), [20, 30, 40, 50]);
    project.ok("rollback --to 40");
    project.ok("prune --set-aside");
    project.ok("start --foreground").says("to resume from step 40");

    let config = project.read("trainctl.toml");
    project.write(
        "trainctl.toml",
        toml! { name = "x" [job] script = "x" [checkpoints] dir = "ckpt" keep_last = 1 }.to_string(),
    );
    project.run("prune --quiet").exits(1).says("sudo chown -R");
    project.ok("checkpoints verify --deep");
    project.write("trainctl.toml", config);
    project.ok("prune --set checkpoints.keep_last=1");
    assert_eq!(project.steps_on_disk(), [50]);
}

#[test]
fn a_link_with_the_path_that_a_container_sees_keeps_its_checkpoint() {
    let project = Project::scripted(Process, &["--save-interval=10", "--steps=40"]);
    project.ok("start --foreground");
    std::os::unix::fs::symlink("/workspace/out/iter_0000010", project.path("ckpt/best")).unwrap();
    std::os::unix::fs::symlink("/workspace/out/iter_0000020/.metadata", project.path("ckpt/file")).unwrap();
    project.ok("prune --set checkpoints.keep_last=1");
    assert_eq!(project.steps_on_disk(), [10, 20, 40]);
}
