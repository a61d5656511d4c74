//! Tests what trainctl does with a job's data state. The scripted trainer has none, so these tests write it.
//! `real::mixing` tests the probe that does so in a real job.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::*;

/// Starts a job that reads four samples of two tokens in each step.
fn training() -> Project {
    let project = with_data(Process);
    project.write_rows("corpus/a.jsonl", &[(&"w".repeat(99_999), "web"), (&"c".repeat(99_999), "code")]);
    project.remove("corpus/b.jsonl");
    let args = project.read("trainctl.toml").replace("--steps=3", "--steps=10000");
    project.write("trainctl.toml", args);
    project.start_training();
    project
}

fn node_folder(project: &Project) -> String {
    project.status()["log_file"].as_str().unwrap().trim_end_matches("/job.log").to_owned()
}

fn handover(project: &Project) -> Value {
    serde_json::from_str(&project.read(&format!("{}/data-handover.json", node_folder(project)))).unwrap()
}

fn record_a_state(project: &Project) -> Value {
    let dataset = |entry: &Value| {
        json!({
            "path": entry["prefix"], "prefix": entry["prefix"], "sizes": [1, 1], "tokens": entry["tokens"],
            "built_for": 1, "share": entry["weight"], "weight": entry["weight"], "offset": 0, "excess": 0,
        })
    };
    let state = json!({
        "format": 1, "first_step": 0, "first_sample": 0, "batches": [{ "steps": 10000, "size": 4 }],
        "total_samples": 40000, "sequence_length": 2, "shuffle": "", "start": 0, "is_continued": false,
        "datasets": project.manifest()[..2].iter().map(dataset).collect::<Vec<_>>(),
    });
    project.write(&format!("{}/data-state.json", node_folder(project)), state.to_string());
    state
}

#[test]
fn the_state_gives_the_epochs_and_the_cost_of_a_new_mix_and_goes_with_the_checkpoint() {
    let project = training();
    assert!(project.status()["categories"].is_null());
    let state = record_a_state(&project);
    let step = saved_step(&project, &project.ok("graceful-stop --json").json());
    let read = |category, tokens: u64| json!({ "category": category, "tokens": tokens, "epochs": tokens as f64 / 1e5 });
    assert_eq!(project.status()["categories"], json!([read("code", 2 * step), read("web", 6 * step)]));

    project.until_at_rest();
    std::fs::remove_dir_all(project.dir.join(".runtime")).unwrap();
    project.ok("fork --from last --name anneal --set data.on_change=continue --set data.mix.code=75");
    let cost = format!("repeat about {0} tokens and skip about {0}.", 4 * step);
    project.set("data.mix = { web = 25, code = 75 }").ok("start").says(&cost);
    let handover = handover(&project);
    assert!(handover["step"] == step && handover["checkpoint"] == state, "{handover:#}");
    project.ok("start -c anneal.toml").says("each category will go on with what it has not read");
}

#[test]
fn continuing_from_an_unknown_place_is_refused_and_the_job_is_left_alone() {
    let project = training();
    let before = project.status();
    project.set("data.on_change = 'continue'\ndata.mix.web = 10");
    project.run("restart --no-trial").exits(2).says("what the job has read is not on record");
    assert_eq!(rank_pids(&project.status()), rank_pids(&before));

    project.set("data.mix.web = 75").ok("restart --no-trial");
    project.until("warned", |status| status["warnings"].to_string().contains("has not recorded the order of its data"));
    record_a_state(&project);
    project.write_rows("corpus/a.jsonl", &[("edited", "web"), (&"c".repeat(99_999), "code")]);
    project.ok("restart --no-trial").says("some datasets are gone and others are new");
    project.run("check --set job.probe=false").exits(2).says("needs Megatron-Bridge or Megatron-LM");
}

#[test]
fn the_state_of_a_job_that_continues_outlasts_its_host() {
    let project = training();
    project.set("data.on_change = 'continue'").ok("restart --no-trial");
    let state = record_a_state(&project);
    let step = project.save_now();

    project.kill_supervisor();
    rank_pids(&project.status()).into_iter().take(1).for_each(|pid| send(pid, Signal::SIGKILL));
    eventually("the job to die", || project.processes().is_empty().then_some(()));
    std::fs::remove_dir_all(project.dir.join(".runtime")).unwrap();
    project.remove("ckpt.trainctl/owner.json");
    project.start_training();
    assert!(handover(&project)["step"] == step && handover(&project)["checkpoint"] == state);
    assert!(!project.ok("events").stdout.contains("not on record"));

    // This attempt has recorded nothing.
    project.ok("restart --no-trial");
    project.ok("events").says("goes back to Megatron's own order");
    project.ok(&format!("fork --from {} --name stage --weights-only", project.status()["checkpoint_step"]));
    project.run("start -c stage.toml").exits(1).says("what the parent had read is not on record");
}

#[test]
fn going_on_with_unread_data_needs_a_checkpoint_folder() {
    let project = Project::empty(crate::harness::Runtime::Process, "run");
    let data = "[data]\nprefixes = ['a']\non_change = 'continue'";
    project.write("trainctl.toml", format!("name = 'n'\n[job]\nscript = 'a.py'\n{data}"));
    project.run("check").exits(2).says("\"continue\" needs checkpoints.dir");
}
