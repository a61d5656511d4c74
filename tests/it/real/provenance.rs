//! Tests frozen code, the trial of a `restart` and `checkpoints show` on real Megatron.

use super::*;

fn edit(project: &Project, file: &str, old: &str, new: &str) {
    assert!(project.read(file).contains(old));
    project.write(file, project.read(file).replace(old, new));
}

#[test]
fn slow_docker_an_edited_recipe_is_neither_run_after_a_crash_nor_restarted_into() {
    let project = bridge(Docker, "run");
    project.set("job.freeze_code = true").restart_at_once();
    project.ok("start -- train.train_iters=5000 checkpoint.save_interval=4");
    project.until("a checkpoint", |status| status["checkpoint_step"].is_u64());
    edit(&project, "bridge_job.py", "lr=1e-2, min_lr=1e-3", "lr=5e-3, min_lr=5e-4");
    send(rank_pids(&project.until_step(5))[1], Signal::SIGKILL);
    project.until_attempt(2);

    project.run("restart").exits(2).says("will fail to load").says("`trainctl lr --scale 0.5`");
    edit(&project, "bridge_job.py", "lr=5e-3, min_lr=5e-4", "lr=1e-2, min_lr=1e-3");
    project.run("restart -- train.global_batch_size=6").exits(1).says("Bridge refuses its config");
    edit(&project, "bridge_job.py", r#"["0.7""#, r#"["0.2""#);
    let restarted = project.ok("restart --json").says("THE BLEND HAS CHANGED");
    assert!(!["has changed", "not fully tried"].iter().any(|text| restarted.stderr.contains(text)), "{restarted:?}");

    let shown = project.ok(&format!("checkpoints show {} --json", restarted.json()["step"])).json();
    assert!(shown["attempt"] == 2 && shown["frozen"] == true && shown["blend"][0]["weight"] == 0.7, "{shown}");
}

/// The old Bridge writes the new rate to `run_config.yaml`, although it has ignored it.
#[test]
fn slow_the_rate_that_an_old_bridge_really_has_is_the_one_to_go_back_to() {
    let project = old_bridge(with_env(bridge(Process, "run"), "STEP_SLEEP", "0"));
    project.ok("start --foreground -- train.train_iters=2");
    let advice = "Set lr back to 0.01, and run `trainctl lr --scale 0.3`";
    project.ok("start --foreground -- train.train_iters=4 optimizer.lr=0.003").says("silently train").says(advice);
    assert!(project.read("ckpt/iter_0000004/run_config.yaml").contains(" lr: 0.003"));
    assert!(!project.ok("start --foreground -- train.train_iters=6").stderr.contains("lr has changed"));
}

#[test]
fn slow_megatron_lm_is_tried_against_the_rate_that_it_logged() {
    let project = megatron_lm(Process, "torch_dist");
    project.set("job.freeze_code = true").ok("start -- --train-iters 5000");
    project.until_step(2);
    project.run("restart -- --lr 0.005").exits(2).says("will fail to load").says("`trainctl lr --scale 0.5`");
    assert!(!project.ok("restart").stderr.contains("warning"));
}
