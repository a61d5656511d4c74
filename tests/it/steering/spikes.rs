//! Tests of `watchdog.on_spike = "skip"`.

use super::*;

fn skipping_spikes(options: &[&str]) -> Project {
    let project = steerable(Process, &[&["--save-interval=10"], options].concat());
    project.configure(toml! { [watchdog] on_spike = "skip" });
    project
}

#[test]
fn a_spike_is_rolled_back_and_its_steps_are_skipped() {
    let project = skipping_spikes(&["--poison", "45"]);
    project.ok("start");
    let restart = &project.until_event("ended", 1)["end"]["restart"];
    assert_eq!((&restart["skip"], &restart["resumes_at"]), (&json!({ "first": 44, "last": 64 }), &json!(40)));
    project.until("the steps after", |status| status["attempt"] == 2 && status["step"].as_u64() > Some(100));
    project.ok("graceful-stop");
    project.assert_trained_as_reported();
    let status = project.status();
    assert!(status["attempt"] == 2 && status["loss"].as_f64() < Some(1.0), "{status}");
}

#[test]
fn no_more_is_skipped_unasked_than_the_cap_allows() {
    let project = skipping_spikes(&["--poison", "45", "85"]);
    project.configure(toml! { [watchdog] max_skipped_steps = 5 });
    project.ok("start");
    let status = project.until("the cap", |status| status["warnings"].to_string().contains("max_skipped_steps (5)"));
    assert_eq!((&status["attempt"], &status["state"]), (&json!(2), &json!("training")));
    assert_eq!(status["skips"], json!([{ "first": 44, "last": 48 }]));
    project.ok("status").says("trainctl data at-step 84-85");
}

#[test]
fn a_spike_s_alert_names_a_recent_change_of_the_rate_and_status_shows_it_once() {
    let project = steerable(Process, &["--poison", "45"]);
    let alerts = Alerts::of(&project);
    project.ok("lr --scale 4");
    project.ok("start");
    let alert = alerts.until("loss_spike", 1);
    assert!(alert["text"].as_str().unwrap().contains("became 4 times the recipe's at step 1"), "{alert}");
    assert_eq!(project.ok("status").stdout.matches("the loss spiked").count(), 1);
}
