//! Tests of changes to a live job: saves on request, the learning rate and skipped steps.
//!
//! The real probe steers the scripted trainer here. `real::steering` covers several ranks and real Megatron.

mod changes;
mod saves;
mod spikes;

use serde_json::{Value, json};
use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

fn steerable(runtime: Runtime, options: &[&str]) -> Project {
    let project = Project::scripted(runtime, &[&["--steerable"], options].concat());
    project.restart_at_once();
    project
}

/// Pauses the job before a step, and returns the last step that it has trained.
fn pause(project: &Project) -> u64 {
    project.write("held", "");
    project.hold("step");
    project.until_held("step");
    let trained = project.trained();
    project.until_step(trained);
    trained
}

/// Waits until the job's steering file has `text`.
fn until_the_job_is_told(project: &Project, text: &str) {
    eventually("the steering file", || {
        let files = project.glob(".runtime/trainctl/attempts/*/node0/steering");
        files.iter().any(|file| std::fs::read_to_string(file).is_ok_and(|told| told.contains(text))).then_some(())
    });
}
