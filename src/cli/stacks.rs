//! `trainctl stacks`, which prints the Python stack of every rank.

use anyhow::Result;
use serde_json::json;

use super::output::{self, Format};
use super::project::Selection;
use super::terminal::Terminal;
use crate::ops;
use crate::shim::stacks::Stack;

const NO_ANSWER: &str = "It did not answer: it may be stopped, or stuck in the kernel.\n";

pub fn run(selection: &Selection, format: &Format) -> Result<()> {
    let stacks = ops::stacks::collect(selection, &Terminal)?;
    if format.json {
        let to_json = |Stack { rank, pid, text, .. }| json!({ "rank": rank, "pid": pid, "stack": text });
        return output::json(&stacks.into_iter().map(to_json).collect::<Vec<_>>());
    }
    for Stack { rank, text, .. } in &stacks {
        output::print(format_args!("Rank {rank}:\n{}", text.as_deref().unwrap_or(NO_ANSWER)))?;
    }
    Ok(())
}
