//! Tests cleaning up the shared memory that a dead attempt leaves behind.

use std::fs::{self, File};
use std::path::PathBuf;

use nix::sys::signal::Signal;

use super::*;

/// The name prefix of one test's shared memory segments, which are removed on drop.
struct Segments(String);

impl Segments {
    fn path(&self, name: &str) -> PathBuf {
        PathBuf::from(format!("/dev/shm/{}-{name}", self.0))
    }
}

impl Drop for Segments {
    fn drop(&mut self) {
        for name in ["open", "mapped", "shared", "older", "foreign"] {
            let _ = fs::remove_file(self.path(name));
        }
    }
}

fn only_the_jobs_own_segments_are_removed(runtime: Runtime) {
    let segments = Segments(format!("trainctl-test-{}", fastrand::u64(..)));
    let project = unattended(runtime, &[]);
    project.configure(toml! { job = { script = "segments.py", env = { SEGMENT = (segments.0.clone()) } } });
    fs::write(segments.path("older"), "").unwrap();
    project.start_training();
    fs::write(segments.path("foreign"), "").unwrap();
    let _held = File::open(segments.path("shared")).unwrap();
    send(rank_pids(&project.until_step(100))[0], Signal::SIGKILL);

    project.until_attempt(2);
    let told = format!("had left: {} and 1 more", segments.path("mapped").display());
    project.ok("events").says(&told);
    project.ok("kill");
    assert_eq!(["older", "foreign", "shared"].map(|name| segments.path(name).exists()), [true; 3]);
}

#[test]
fn a_dead_jobs_own_segments_are_removed_and_no_others() {
    only_the_jobs_own_segments_are_removed(Process);
}

#[test]
fn docker_with_the_hosts_ipc_leaves_no_segment_for_the_next_attempt() {
    only_the_jobs_own_segments_are_removed(Docker);
}
