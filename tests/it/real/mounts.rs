//! Tests real Bridge from parquet input to its last checkpoint, on a BeeGFS-like mount that has three outages.

use super::data::bridge_on_parquet;
use super::*;

fn saving_every_ten_steps(project: Project) -> Project {
    let project = bridge_on_parquet(with_bridge(project));
    let mut config: toml::Table = project.read("trainctl.toml").parse().unwrap();
    config["job"]["args"].as_array_mut().unwrap().push("checkpoint.save_interval=10".into());
    project.configure(config);
    project
}

/// Waits until a matching file contains `text`. It reads the disk behind the mount, and does not involve trainctl.
#[track_caller]
fn until_written(project: &Project, files: &str, text: &str) {
    let has_it = |file: &std::path::PathBuf| String::from_utf8_lossy(&fs::read(file).unwrap()).contains(text);
    let pattern = project.on_disk(".runtime/trainctl").join(files);
    eventually(text, || glob::glob(pattern.to_str().unwrap()).unwrap().flatten().find(has_it));
}

#[test]
fn slow_docker_as_root_three_outages_change_no_loss_and_need_nobody() {
    let undisturbed = saving_every_ten_steps(Project::empty(Docker, "run"));
    undisturbed.ok("start");
    undisturbed.ok("wait");
    let expected = losses(&undisturbed.ok("logs").stdout);
    assert_eq!(expected.len() as u64, STEPS);

    let project = saving_every_ten_steps(Project::empty_on(Docker, OnMount::Everything, Habits::BeeGfs));
    project.configure(toml! { job.env = { STEP_SLEEP = "0.3", SAVE_SLEEP = "3" } checkpoints.keep_last = 2 });
    let (alerts, mount) = (Alerts::of(&project), project.mount());
    let outage = |number, rule| {
        mount.set(&[rule]);
        alerts.until("outage", number);
        let_the_fault_last(25);
        mount.heal();
        alerts.until("outage_over", number);
    };
    project.ok("start").says("converted 2 files");

    until_written(&project, "attempts/1-*/node0/job.log", &format!("iteration {:8}/", 3));
    outage(1, "all hang *");
    until_written(&project, "attempts/1-*/node0/job.log", &format!("saving checkpoint at iteration {:7}", 30));
    outage(2, "all EIO *");
    until_written(&project, "journal.jsonl", r#""event":"launched","attempt":2"#);
    outage(3, "meta ENOENT *");
    project.until_at_rest();

    let status = project.status();
    assert!(status["state"] == "finished" && status["checkpoint_step"] == STEPS, "{status}");
    assert_eq!(losses(&project.ok("logs").stdout), expected);
    let first = losses(&project.ok("logs --attempt 1").stdout);
    assert!(first.len() == 30 && first.iter().all(|(step, loss)| expected[step] == *loss), "{first:?}");
    let last = losses(&project.ok(&format!("logs --attempt {}", status["attempt"])).stdout);
    assert_eq!(last.keys().next(), Some(&21));
    assert_eq!((project.steps_on_disk(), project.events("start_requested").len()), (vec![30, 40], 1));
    alerts.assert_outages(&project, &mount.point, 3);
    project.ok("checkpoints verify --deep");
    project.assert_nothing_left();
}
