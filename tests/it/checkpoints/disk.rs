//! Tests what happens when a real file system runs out of space or inodes.

use super::*;

/// Creates a project that saves to a small tmpfs. Each save takes a little over 1 MiB and six inodes.
fn on_a_small_disk(options: &str, trainer: &[&str]) -> (Project, SmallDisk) {
    let project = Project::scripted(Process, &[&["--save-interval=30", "--shard-size=1048576"], trainer].concat());
    keeping(&project, "dir = 'disk/ckpt'");
    let disk = SmallDisk::mount(project.dir.join("disk"), options);
    (project, disk)
}

/// Waits until the run is stopped because the disk is nearly full, and returns the step that the stop saved.
fn until_stopped_for_room(project: &Project) -> u64 {
    let status = project.run("wait --json").exits(3).json();
    assert!(status["failure"]["class"] == "disk_full" && status["receipt"]["outcome"] == "saved", "{status}");
    project.ok("checkpoints verify");
    status["receipt"]["step"].as_u64().unwrap()
}

#[test]
fn as_root_a_disk_that_fills_up_ends_in_a_saved_checkpoint() {
    // Two of the inodes go to the record of what the attempt runs.
    for (small, large) in [("size=6m", "size=60m"), ("nr_inodes=50", "nr_inodes=4000")] {
        let (project, disk) = on_a_small_disk(small, &[]);
        project.ok("start");
        assert!(project.until_event("disk_low", 1)["message"].as_str().unwrap().contains("filling up"));
        let step = until_stopped_for_room(&project);
        assert_eq!((step, project.checkpoints().len()), (project.trained(), 5), "{small}");
        assert_eq!(project.status()["disk"]["saves_left"], 0);

        project.run("start").exits(1).says("no room for another save").says("stop_when_full");
        disk.resize(large);
        project.ok("start").says(&format!("resuming from step {step}"));
    }
}

#[test]
fn as_root_a_disk_that_pruning_keeps_from_filling_stops_nothing() {
    let (project, _disk) = on_a_small_disk("size=3600k", &["--steps=240"]);
    keeping(&project, "keep_last = 2");
    project.ok("start --foreground").says("finished at step 240");
    assert!(project.events("stop_requested").is_empty());
}

#[test]
fn as_root_status_counts_the_saves_and_hours_that_fit() {
    let (project, _disk) = on_a_small_disk("size=100m,nr_inodes=400", &[]);
    project.ok("start");
    let disk = project.until("a forecast", |status| status["disk"]["hours_left"].is_f64())["disk"].clone();
    let count = |field: &str| disk[field].as_u64().unwrap();
    assert!((80..97).contains(&count("saves_by_bytes")) && (50..65).contains(&count("saves_by_inodes")), "{disk}");
    assert_eq!(count("saves_left"), count("saves_by_inodes"));
    project.ok("status").says("more saves, or");
}

#[test]
fn as_root_somebody_elses_files_are_noticed_between_saves() {
    let (project, _disk) = on_a_small_disk("size=20m", &["--step-time=1000", "--quick-steps=10", "--save-interval=10"]);
    project.ok("start");
    project.until("a forecast", |status| status["disk"]["saves_left"].is_u64());
    std::fs::write(project.dir.join("disk/theirs"), vec![1; 17 << 20]).unwrap();
    assert_eq!(project.until_event("stop_requested", 1)["kind"]["disk_full"]["room_to_save"], true);
}

#[test]
fn as_root_a_prune_makes_room_on_a_disk_with_none() {
    let (project, _disk) = on_a_small_disk("size=5m", &["--steps=90", "--step-time=0.001"]);
    project.ok("start --foreground");
    assert!(std::fs::write(project.dir.join("disk/theirs"), vec![1; 5 << 20]).is_err());
    project.ok("prune --set checkpoints.keep_last=1").says("Removed steps 30 and 60");
}
