//! The commands that inspect, delete and move checkpoints.

use super::*;

/// A finished run with checkpoints of steps 10, 20, 30, 40 and 50, each with its checksums.
fn five_checkpoints() -> Project {
    let project = scripted(&["--steps=50", "--save-interval=10", "--best-at=20"]);
    project.ok("start --foreground");
    project.ok("checkpoints verify --deep");
    project
}

#[test]
fn list_and_verify() {
    let project = five_checkpoints();
    let mut transcript = Transcript::of(&project);
    transcript.run("checkpoints pin 30");
    transcript.run("checkpoints list");
    transcript.run("checkpoints verify --deep");

    project.write("ckpt/iter_0000010/__0_0.distcp", vec![0; SHARD_SIZE - 1]);
    project.rot(20);
    project.write("ckpt/iter_0000060/__0_0.distcp", "the start of a save");
    transcript.run("checkpoints verify");
    transcript.run("checkpoints verify --deep 20");
    transcript.run("checkpoints verify 21");
    transcript.run("checkpoints list");
    transcript.assert_snapshot("checkpoints_list_and_verify");
}

#[test]
fn prune() {
    let project = five_checkpoints();
    let mut transcript = Transcript::of(&project);
    transcript.run("prune --dry-run");
    project.set("checkpoints = { keep_last = 1, keep_every = 40, keep_best = 1 }");
    transcript.run("prune --dry-run");
    transcript.run("prune");
    transcript.assert_snapshot("prune");
}

#[test]
fn rollback_and_undo() {
    let project = five_checkpoints();
    let mut transcript = Transcript::of(&project);
    transcript.run("rollback --to 25");
    transcript.run("rollback --to 30");
    project.until_at_rest();
    transcript.run("checkpoints list");
    transcript.run("checkpoints list --set-aside");
    transcript.run_status("status");
    transcript.run("rollback --undo");
    project.until_at_rest();
    transcript.run("checkpoints list");
    transcript.assert_snapshot("rollback_and_undo");
}
