//! Tests that a hung job is detected, and that a job which only seems hung is left alone.

use std::fs;

use nix::sys::signal::Signal;

use super::*;

on_each_runtime!(a_frozen_rank_amid_chatter_is_named_and_replaced);

fn impatient(runtime: Runtime, options: &[&str]) -> Project {
    let project = unattended(runtime, options);
    project.configure(toml! { watchdog.stall_timeout = "2s" });
    project
}

#[track_caller]
fn assert_untouched(project: &Project) {
    let step = project.trained();
    assert_eq!(project.until_step(step + 3)["attempt"], 1);
    assert_eq!((project.events("condemned"), project.events("stalled")), (vec![], vec![]));
}

/// Holds the job between two steps, after its first save.
fn hold_between_steps(project: &Project) -> Value {
    project.start_training();
    project.until_step(12);
    project.hold("step");
    project.until_held("step");
    project.status()
}

fn a_frozen_rank_amid_chatter_is_named_and_replaced(runtime: Runtime) {
    let project = impatient(runtime, &["--chatter"]);
    send(rank_pids(&hold_between_steps(&project))[0], Signal::SIGSTOP);
    project.release("step");
    project.until_attempt(2);
    let explained = project.ok("explain").says("hang, in attempt 1").says("the odd one out: rank 0 is stopped").stdout;
    let report = fs::read_to_string(explained.split("are in ").nth(1).unwrap().lines().next().unwrap()).unwrap();
    assert!(report.contains("state T") && report.contains("trainer.py") && report.contains("GPUs"), "{report}");
    project.ok("graceful-stop");
    project.assert_nothing_left();
}

#[test]
fn the_users_own_signature_explains_a_hang() {
    let project = impatient(Process, &[]);
    project.configure(toml! { signature = [{ class = "storage", pattern = "Stale file handle", retry = false }] });
    let status = hold_between_steps(&project);
    let mut log = fs::File::options().append(true).open(status["log_file"].as_str().unwrap()).unwrap();
    std::io::Write::write_all(&mut log, b"Stale file handle\n").unwrap();
    assert_eq!(project.until_event("ended", 1)["end"]["failure"]["class"], "storage");
    project.run("wait").exits(4);
}

#[test]
fn auto_learns_the_step_time_and_kills_past_its_floor() {
    let project = unattended(Process, &["--save-interval=0"]);
    project.configure(toml! { watchdog.floor = "2s" }).start_training();
    eventually("the pace", || project.events("learnt").iter().find(|learnt| learnt["activity"] == "step").cloned());
    project.hold("step");
    project.until_event("condemned", 1);
    project.release("step");
    project.until_attempt(2);
    assert_eq!(classes(&project), ["hang"]);
}

#[test]
fn a_stall_is_reported_with_its_stacks_long_before_the_limit_and_harms_nothing() {
    let project = unattended(Process, &["--save-interval=0"]);
    let alerts = Alerts::of(&project);
    let status = project.configure(toml! { watchdog.floor = "50s" }).start_training();
    project.until_event("learnt", 2);
    send(rank_pids(&status)[1], Signal::SIGSTOP);
    project.hold("step");
    let alert = alerts.until("stalled", 1);
    let evidence = alert["evidence"].to_string();
    assert!(evidence.contains("the odd one out: rank 1 is stopped") && evidence.contains("rank 1, on node"), "{alert}");
    assert!(alert["message"].as_str().unwrap().contains("It counts as hung after"), "{alert}");
    assert!(
        fs::read_to_string(&project.glob(".runtime/trainctl/attempts/*/node0/stall.txt")[0])
            .unwrap()
            .contains("in hold")
    );
    project.ok("status").says("no progress for");

    send(rank_pids(&status)[1], Signal::SIGCONT);
    project.release("step");
    project.until_event("moves_again", 1);
    assert_eq!(rank_pids(&project.until_step(project.trained() + 3)), rank_pids(&status));
    assert_eq!(
        (project.events("condemned").len(), project.events("stalled")[0]["within_limit"].as_bool()),
        (0, Some(true))
    );
}

#[test]
fn slow_by_default_a_stall_is_reported_within_90_seconds() {
    let project = unattended(Process, &["--step-time=0.5"]);
    let alerts = Alerts::of(&project);
    hold_between_steps(&project);
    let evidence = alerts.until("stalled", 1)["evidence"].to_string();
    let why = project.events("stalled")[0]["why"].to_string();
    assert!(regex::Regex::new(r"no progress for 1m [012]\ds after step").unwrap().is_match(&why), "{why}");
    assert!(why.contains("hung after 12m") && evidence.contains("called from"), "{why} {evidence}");
}

#[test]
fn slow_a_job_that_is_left_to_hang_is_reported_again_at_its_limit() {
    let project = unattended(Process, &["--save-interval=0"]);
    project.configure(toml! { watchdog = { floor = "20s", on_hang = "alert" } }).start_training();
    project.until_event("learnt", 2);
    project.hold("step");
    assert!(project.until_event("stalled", 2)["why"].as_str().unwrap().contains("It was not killed"));
    assert_eq!(project.events("stalled")[0]["within_limit"], true);
}

#[test]
fn a_job_that_has_never_stepped_is_only_reported() {
    let project = unattended(Process, &[]);
    project.hold("step");
    project.configure(toml! { watchdog.floor = "200ms" }).ok("start");
    assert!(project.until_event("stalled", 1)["why"].as_str().unwrap().contains("no step of this run"));
    assert_eq!(project.ok("explain --json").json()["class"], "hang");
    project.release("step");
    project.until_event("moves_again", 1);
    assert_eq!(project.until_step(3)["attempt"], 1);
}

#[test]
fn a_job_whose_log_cannot_be_written_is_only_reported() {
    let project = impatient(Process, &["--save-interval=0"]);
    let log = project.start_training()["log_file"].as_str().unwrap().to_owned();
    project.until_event("learnt", 1);
    fs::remove_file(log).unwrap();
    assert!(project.until_event("stalled", 1)["why"].as_str().unwrap().contains("log cannot be written"));
    assert_eq!((project.events("condemned").len(), project.lines("launches").len()), (0, 1));
}

#[test]
fn a_slow_save_and_one_whose_files_grow_are_no_hang() {
    for (options, floor) in [(&[][..], "10m"), (&["--trickle"], "500ms")] {
        let project = impatient(Process, options);
        let beats = count_beats(&project);
        project.hold("save");
        project.configure(toml! { watchdog.floor = floor }).start_training();
        project.until_held("save");
        beats(if options.is_empty() { 4 } else { 9 });
        project.release("save");
        assert_untouched(&project);
    }
}

#[test]
fn time_in_which_the_supervisor_was_stopped_does_not_count() {
    let project = unattended(Process, &[]);
    let beats = count_beats(&project);
    project.configure(toml! { watchdog.stall_timeout = "8s" });
    let supervisor = hold_between_steps(&project)["supervisor_pid"].as_u64().unwrap();
    send(supervisor, Signal::SIGSTOP);
    let stopped = std::time::Instant::now();
    eventually("the limit to pass", || (stopped.elapsed().as_secs() > 8).then_some(()));
    send(supervisor, Signal::SIGCONT);
    beats(1);
    project.release("step");
    assert_untouched(&project);
}

#[test]
fn a_rank_that_exits_cleanly_starts_the_save_deadline() {
    let project = unattended(Process, &[]);
    project.configure(toml! { stop.timeout = "2s" });
    hold_between_steps(&project);
    project.write("rank1-leaves", "");
    assert!(project.until_event("condemned", 1)["why"].as_str().unwrap().contains("one of its ranks ended"));
}

/// Each hang would otherwise raise the limit for the next one to five or ten times its own length.
#[test]
fn a_hang_that_ends_in_the_loss_of_a_rank_is_not_timed_or_taken_for_progress() {
    for activity in ["step", "save"] {
        let project = unattended(Process, &["--save-interval=0"]);
        project.configure(toml! { watchdog.floor = "50s" });
        project.configure(toml! { stop.timeout = "2s" }).start_training();
        project.until_event("learnt", 2);
        project.hold(activity);
        if activity == "save" {
            project.write("save-once", "");
        }
        project.until_held(activity);
        project.until_event("stalled", 1);
        let (timed, resumed) = (project.events("learnt"), project.events("moves_again"));
        project.write("rank1-leaves", "");
        project.until_event("condemned", 1);
        project.until_event("ended", 1);
        let is_of_the_hang = |event: &Value| event["activity"] == activity && !timed.contains(event);
        assert_eq!(project.events("learnt").into_iter().find(is_of_the_hang), None);
        assert_eq!(project.events("moves_again"), resumed);
    }
}

#[test]
fn a_hung_job_that_is_being_stopped_is_left_to_its_operator() {
    let project = impatient(Process, &[]);
    project.configure(toml! { watchdog.stall_timeout = "5s" });
    hold_between_steps(&project);
    let stop = project.spawn("graceful-stop");
    assert!(project.until_event("stalled", 1)["why"].as_str().unwrap().contains("it is being stopped"));
    project.release("step");
    stop.finish().exits(0);
}

#[test]
fn what_a_script_does_after_training_is_only_reported() {
    let project = unattended(Process, &["--steps=80"]);
    project.hold("export");
    project.wrap("$TORCHRUN $JOB \"$@\"; while [ -e hold-export ]; do sleep 0.05; done; touch exported");
    project.configure(toml! { watchdog.floor = "300ms" }).ok("start");
    eventually("the alert", || {
        project.events("stalled").pop().filter(|stalled| stalled["why"].to_string().contains("training is over"))
    });
    project.release("export");
    project.ok("wait");
    assert!(project.exists("exported"));
}

#[test]
fn ranks_that_a_script_starts_anew_get_the_time_for_a_start_up() {
    let project = impatient(Process, &[]);
    let beats = count_beats(&project);
    project.wrap("$TORCHRUN $JOB \"$@\" || $TORCHRUN $JOB \"$@\"").start_training();
    let ranks = rank_pids(&project.until("a save", |status| status["checkpoint_step"].as_u64() > Some(60)));
    project.hold("arm");
    send(ranks[0], Signal::SIGKILL);
    project.until_held("arm");
    beats(4);
    project.release("arm");
    assert_untouched(&project);
}
