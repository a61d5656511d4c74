//! Tests that an empty mount point is not mistaken for the folder of a new run.

use std::fs;

use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

#[track_caller]
fn assert_refused(project: &Project, start: Outcome, launches: usize) -> Outcome {
    let point = &project.mount().point;
    assert!(matches!(start.code, Some(1..=4)), "{start:?}");
    assert_eq!((fs::read_dir(point).unwrap().count(), project.launches().len()), (0, launches), "{start:?}");
    start.says(&format!("{} is not mounted", point.display()))
}

fn with_state_and_checkpoints_on_the_mount() -> Project {
    let project = Project::scripted_on(Process, OnMount::Checkpoints, Habits::BeeGfs, &[]);
    project.configure(toml! { runtime_dir = (project.mount().point.join("run/.runtime").display().to_string()) });
    project
}

#[test]
fn a_mount_that_this_host_remembers_is_missed() {
    let scripted = |part| Project::scripted_on(Process, part, Habits::BeeGfs, &[]);
    let projects =
        [scripted(OnMount::Checkpoints), scripted(OnMount::RuntimeDir), with_state_and_checkpoints_on_the_mount()];
    for project in projects {
        project.start_training();
        let saved = project.stop_with_every_step();
        project.mount().unmount();
        assert_refused(&project, project.run("start"), 1);
        for line in ["check", "prune", "status", "graceful-stop", "checkpoints list", "start --fresh"] {
            project.run(line);
            assert_eq!(fs::read_dir(&project.mount().point).unwrap().count(), 0, "after `{line}`");
        }
        project.mount().mount();
        project.ok("start");
        project.until_attempt(2);
        project.stop_with_every_step();
        assert_eq!(project.launches(), [0, saved]);
    }
}

/// Runs `start` in a private mount namespace, with the project's folder `etc` overlaid on `/etc`.
fn start_with_its_own_etc(project: &Project) -> Outcome {
    let script = r#"mount -t overlay -o "ro,lowerdir=$PWD/etc:/etc" overlay /etc && exec "$0" start --foreground"#;
    let mut command = project.shell("unshare");
    command.args(["--mount", "--propagation=private", "sh", "-c", script]).arg(project.binary());
    Running::spawn(command).finish()
}

#[test]
fn a_mount_that_the_system_or_beegfs_lists_is_missed_on_a_new_host() {
    let lists = [
        ("etc/fstab", "beegfs_nodev POINT beegfs rw,_netdev 0 0\n"),
        ("etc/beegfs/beegfs-mounts.conf", "POINT /etc/beegfs/beegfs-client.conf\n"),
    ];
    for (list, line) in lists {
        let project = with_state_and_checkpoints_on_the_mount();
        project.configure(toml! { job.args = ["{{checkpoints.dir}}", "--steps=5"] });
        project.write(list, line.replace("POINT", project.mount().point.to_str().unwrap()));
        project.mount().unmount();
        assert_refused(&project, start_with_its_own_etc(&project), 0).says(&format!("/{list}"));
        project.mount().mount();
        start_with_its_own_etc(&project).exits(0);
        assert_eq!(project.steps_on_disk(), [5]);
    }
}

#[test]
fn a_new_nested_folder_on_an_ordinary_disk_is_made() {
    let project = Project::scripted(Process, &["--steps=5"]);
    fs::create_dir(project.root().join("empty")).unwrap();
    project.configure(toml! { runtime_dir = "../empty/state/of/run" checkpoints.dir = "../empty/a/b/ckpt" });
    project.ok("start --foreground");
    assert!(project.exists("../empty/a/b/ckpt/iter_0000005") && project.exists("../empty/state/of/run/trainctl"));
}
