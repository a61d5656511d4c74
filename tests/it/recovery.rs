//! Tests unattended runs with the scripted trainer: crashes, hangs, bad losses, time limits and alerts.

mod alerts;
mod campaign;
mod gpus;
mod hangs;
mod leftovers;
mod losses;
mod restarts;
mod saves;
mod service;

use serde_json::Value;
use toml::toml;

use crate::harness::Runtime::{Docker, Process};
use crate::harness::*;

/// Creates a project that saves every 10 steps and restarts almost immediately.
fn unattended(runtime: Runtime, options: &[&str]) -> Project {
    let project = Project::scripted(runtime, &[&["--save-interval=10"], options].concat());
    project.restart_at_once();
    project
}

fn classes(project: &Project) -> Vec<String> {
    let ends = project.events("ended");
    ends.iter().filter_map(|ended| Some(ended["end"]["failure"]["class"].as_str()?.to_owned())).collect()
}

/// Returns a function that waits for a number of heartbeats. The supervisor checks the job at least once for each, so a
/// test can show that it took no action in that time.
fn count_beats(project: &Project) -> impl Fn(usize) + use<> {
    let server = Server::start(|_| Server::reply(200, "", b""));
    project.configure(toml! { heartbeat = { url = (server.address.clone()), every = "1s" } });
    move |beats| {
        let before = server.requests().len();
        eventually("heartbeats", || (server.requests().len() > before + beats).then_some(()));
    }
}
