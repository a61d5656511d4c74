//! Tests the breakdown of a run's wall-clock time into training, saving, restarting and so on.

use std::time::Instant;

use super::*;

/// A busy machine can only add time. So each category must get at least its expected time, and at most that plus the
/// time by which the whole run overran.
#[test]
fn the_breakdown_matches_a_run_whose_times_are_known() {
    let options =
        ["--steps=20", "--step-time=0.5", "--save-interval=10", "--save-time=3", "--fail-at=19", "--faulty-launches=1"];
    let project = Project::scripted(Process, &options);
    project.configure(toml! {
        prepare = [{ name = "wait", command = ["sleep", "3"] }]
        restart = { max_without_progress = 3, backoff = "4s" }
        watchdog.stall_timeout = "5s"
    });
    // Hold the job until the supervisor has seen training begin. Earlier steps would count as start-up time.
    let release_once_seen = |attempt: u32| {
        let attempts = glob::Pattern::escape(project.dir.join(".runtime/trainctl/attempts").to_str().unwrap());
        let timeline = || glob::glob(&format!("{attempts}/{attempt}-*/timeline.1")).unwrap().flatten().next();
        let is_seen = || std::fs::read_to_string(timeline()?).ok()?.contains(" step\n").then_some(());
        eventually("the start of training on the timeline", is_seen);
        project.release("step");
    };
    let began = Instant::now();
    project.hold("step");
    project.ok("start");
    release_once_seen(1);
    project.until("the second attempt's first step", |status| {
        status["attempt"] == 2 && status["step"].as_u64() > Some(10)
    });
    project.hold("step");
    project.until_event("ended", 2);
    release_once_seen(3);
    project.ok("wait");
    let took = began.elapsed().as_secs_f64();

    let report = project.ok("report --json").json();
    let due = [
        ("preparing", 3.0),
        ("kept_steps", 10.0),
        ("redone_steps", 5.0),
        ("saving", 6.0),
        ("hung", 5.0),
        ("waiting", 4.0),
    ];
    let (total, ledger) = (report["ledger"]["total_seconds"].as_f64().unwrap(), &report["ledger"]);
    let beyond = total - due.iter().map(|(_, seconds)| seconds).sum::<f64>() - seconds(&report, "starting");
    // Allow two seconds of error: the supervisor polls once a second, and each category occurs twice.
    for (on, due) in due {
        assert!((due - 2.0..=due + 2.0 + beyond.max(0.0)).contains(&seconds(&report, on)), "{on}: {ledger:#}");
    }
    let sum: f64 = ledger["seconds"].as_object().unwrap().values().map(|seconds| seconds.as_f64().unwrap()).sum();
    assert!((sum - total).abs() < 1e-6 && total < took && seconds(&report, "stopped") < 1.0, "{took}: {ledger:#}");
    assert_eq!((&ledger["advice"]["failures"], &ledger["advice"]["current_interval_steps"]), (&2.into(), &10.into()));
    assert_eq!(
        report["incidents"].as_array().unwrap().iter().map(|incident| &incident["class"]).collect::<Vec<_>>(),
        ["unknown", "hang"]
    );

    project.ok("rollback --to 10");
    let report = project.ok("report --json").json();
    assert!(seconds(&report, "kept_steps") < ledger["seconds"]["kept_steps"].as_f64().unwrap() - 3.0, "{report}");
}
