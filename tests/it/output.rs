//! Snapshots of everything that the main commands print: stdout, stderr and the exit status.
//!
//! The snapshots are in `output/snapshots/`. After changing a message on purpose, run
//! `INSTA_UPDATE=always scripts/test output::` and review the result with `git diff`.

mod before_launch;
mod checkpoints;
mod running;

use crate::harness::*;

/// A checkpoint's small files contain its path. Next to a shard this large, they do not change the size that is shown.
const SHARD_SIZE: usize = 1 << 20;

/// The scripted trainer, with these options. It uses no GPU, so the machine's GPUs do not affect the output.
fn scripted(options: &[&str]) -> Project {
    let shard_size = format!("--shard-size={SHARD_SIZE}");
    let options = [&[shard_size.as_str(), "--step-time=0.001"], options].concat();
    let project = Project::anonymous().with_the_scripted_trainer(&options);
    project.set("job.env.CUDA_VISIBLE_DEVICES = ''");
    project
}
