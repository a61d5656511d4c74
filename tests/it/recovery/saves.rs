//! Tests a run that keeps training but no longer produces good checkpoints.

use nix::sys::signal::Signal;

use super::*;

#[test]
fn the_first_bad_save_is_reported_once_until_one_is_good_again() {
    let project = unattended(Process, &["--short-saves", "20", "1000000", "--step-time=0.05"]);
    let alerts = Alerts::of(&project);
    project.start_training();
    let alert = alerts.until("bad_save", 1);
    let message = alert["message"].as_str().unwrap();
    let told = "the save of step 20 is not good: the checkpoint of step 20 is corrupt: __0_0.distcp has 1000 bytes";
    assert!(message.starts_with(told), "{message}");
    assert!(project.status()["warnings"].to_string().contains(message), "{message}");
    project.ok("events").says(message);
    assert_eq!(project.ok("explain --json").json()["class"], "bad_save");
    project.until_step(project.trained() + 100);
    assert_eq!(alerts.events(), ["bad_save"]);

    project.ok("kill");
    project.ok("start -- --short-saves 0 0");
    let status = project.until("a good save", |status| status["checkpoint_step"].as_u64() > Some(10));
    assert_eq!(status["warnings"], serde_json::json!([]));
}

#[test]
fn a_bad_save_that_is_found_during_a_later_save_is_not_called_overdue() {
    let project = unattended(Process, &["--short-saves", "10", "1000000"]);
    project.hold("save");
    let supervisor = project.start_training()["supervisor_pid"].as_u64().unwrap();
    project.until_held("save");

    // The supervisor sees nothing from before the bad save until the middle of a later one.
    send(supervisor, Signal::SIGSTOP);
    project.release("save");
    eventually("a step after the save", || (project.trained() > 10).then_some(()));
    project.remove("held");
    project.hold("save");
    project.until_held("save");
    send(supervisor, Signal::SIGCONT);

    let told = project.until_event("save_went_bad", 1);
    assert!(told["why"].as_str().unwrap().starts_with("the save of step 10 is not good"), "{told}");
}

#[test]
fn a_save_that_is_not_made_is_overdue_until_the_next() {
    let project = unattended(Process, &["--save-interval=1000", "--quick-steps=990", "--no-saves", "1000", "1001"]);
    project.start_training();
    let told = project.until_event("save_went_bad", 1);
    assert_eq!(told["why"], "the save of step 1000 is overdue: none of its files is in the checkpoint folder");
    project.ok("status").says("The run has no good checkpoint");
    project.write("save-once", "");
    project.until("the warning's end", |status| status["warnings"] == serde_json::json!([]));
}

#[test]
fn a_job_that_names_no_interval_is_held_to_its_own_habit() {
    let options = ["--save-interval=60", "--setting=save_interval: None", "--no-saves", "200", "1000000"];
    let project = unattended(Process, &options);
    project.configure(toml! { watchdog = { floor = "1s", stall_timeout = "off" } }).start_training();
    let told = project.until_event("save_went_bad", 1);
    assert_eq!((told["step"].as_u64(), told["last_good"].as_u64()), (Some(300), Some(180)));
}

#[test]
fn a_run_whose_last_save_is_bad_has_not_finished() {
    let project = unattended(Process, &["--steps=30", "--short-saves", "30", "31"]);
    project.run("start --foreground").exits(4).says("(bad_save): the save of step 30 is not good");
    project.ok("start --foreground -- --short-saves 0 0").says("finished at step 30");
    assert_eq!(project.launches(), [0, 20]);
}

#[test]
fn a_run_whose_last_save_is_good_has_finished_even_if_it_then_aborts() {
    let project = unattended(Process, &["--steps=20", "--aborts-at-exit"]);
    project.ok("start --foreground").says("finished at step 20").says("after its last step was saved");
    project.ok("wait");
    assert_eq!(project.launches(), [0]);
}
