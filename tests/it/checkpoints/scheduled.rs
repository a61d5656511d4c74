//! Tests scheduled pruning with the cron entry and the systemd timer that ship with trainctl.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::*;

const UNITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/systemd");
const INSTALLED: &str = "/usr/local/bin/trainctl";

#[test]
fn the_cron_line_prunes_in_silence_with_no_environment() {
    let project = five_saves(Process, &[]);
    keeping(&project, "keep_last = 1");
    let crontab = fs::read_to_string(format!("{UNITS}/trainctl-prune.cron")).unwrap();
    let line = crontab.lines().last().unwrap().splitn(6, ' ').last().unwrap();
    let line = line.replace(INSTALLED, project.binary().to_str().unwrap());
    let mut cron = Command::new("/bin/sh");
    cron.env_clear().current_dir("/").args(["-c", &line.replace("/home/me/moe-2b", project.dir.to_str().unwrap())]);
    let outcome = Running::spawn(cron).finish().exits(0);
    assert_eq!((outcome.stdout + &outcome.stderr, project.steps_on_disk()), (String::new(), vec![50]));
}

#[test]
fn as_root_a_prune_leaves_nothing_that_shuts_the_owner_out() {
    let project = five_saves(Process, &[]);
    [".runtime", "ckpt.trainctl"].into_iter().for_each(|ours| fs::remove_dir_all(project.dir.join(ours)).unwrap());
    let project = project.owned_by_non_root();
    for line in ["prune --set checkpoints.keep_last=2", "checkpoints verify --deep", "checkpoints pin 40"] {
        assert!(
            Command::new(project.binary())
                .args(line.split(' '))
                .current_dir(&project.dir)
                .output()
                .unwrap()
                .status
                .success()
        );
    }
    project.ok("checkpoints unpin 40");
    project.ok("rollback --to 40");
    project.ok("start --foreground").says("to resume from step 40");
}

#[test]
fn docker_as_root_the_timer_prunes_under_real_systemd() {
    let project = finished(Project::scripted_in(Process, "训练 run-1", &FIVE_SAVES).owned_by_non_root());
    keeping(&project, "keep_last = 2");
    let systemd = Systemd::boot(&project, UNITS);
    let instance = systemd.exec(&["systemd-escape", "--path", project.dir.to_str().unwrap()]);
    systemd.exec(&["systemctl", "start", &format!("trainctl-prune@{instance}.timer")]);
    let show = |unit: &str, property: &str| {
        systemd.exec(&["systemctl", "show", "--value", "-p", property, &format!("trainctl-prune@{instance}.{unit}")])
    };
    eventually("the service's end", || (show("service", "ExecMainCode") != "0").then_some(()));
    assert_eq!((show("service", "ExecMainStatus").as_str(), project.steps_on_disk()), ("0", vec![40, 50]));
    eventually("the next run's time", || show("timer", "NextElapseUSecMonotonic").contains("min").then_some(()));
    assert_ne!(project.dir.join("ckpt.trainctl/losses.json").metadata().unwrap().uid(), 0);
}
