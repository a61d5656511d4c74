//! The log lines and settings that Megatron-Bridge and Megatron-LM share.
//!
//! Markers are searched for anywhere in a line: torchrun adds prefixes, and ranks write into each other's lines.

use super::words::{self, around, finite, leading_number, number_after};
use super::{DeclaredSettings, Progress};
use crate::config::Signal;

const LAUNCH_BANNERS: [&str; 3] = ["Configuration Summary (Non-Default", "-- Task Configuration --", "-- arguments --"];
/// More than it takes to halve a scale of 2^32 down to 1.
const MOST_OVERFLOWS: u8 = 40;

pub fn checkpoint_step(name: &str) -> Option<u64> {
    words::step_in(name, "iter_")
}

/// Returns whether it was a step line, which needs no further look.
pub fn read_event(line: &str, progress: &mut Progress) -> bool {
    let is_step_line = read_step(line, progress).is_some();
    if is_step_line && !line.contains("checkpoint") {
        return true;
    }
    if let Some(step) = number_after(line, "saving checkpoint at iteration") {
        (progress.saving, progress.last_save) = (Some(step), Some(step));
        // With a log interval, this is news of the step too.
        progress.step = progress.step.max(Some(step));
    }
    if let Some((_, rest)) = line.split_once("successfully saved checkpoint from iteration") {
        progress.saving.take_if(|saving| Some(*saving) == leading_number(rest));
        if let Some((_, place)) = rest.split_once(" to ") {
            let dir = place.rsplit_once(" [ t ").map_or(place, |(dir, _)| dir).trim();
            progress.declared.save_dir.get_or_insert_with(|| dir.to_owned());
        }
    }
    if is_step_line {
        return true;
    }
    // A script that appends to one log, or torchrun's own restart, puts several launches in it.
    if LAUNCH_BANNERS.iter().any(|banner| line.contains(banner)) && progress.declared.initialized {
        // An old Bridge prints its banner only after its set-up, which is then this launch's.
        let (loaded, is_set_up) = (progress.loaded, progress.is_set_up);
        let installed = progress.declared.installed.filter(|_| is_set_up);
        *progress = Progress { loaded: loaded.filter(|_| is_set_up), is_set_up, ..Progress::default() };
        progress.declared.installed = installed;
    }
    if line.contains("[after megatron is initialized]") {
        // With no banner since the last such line, the handler may be an earlier launch's.
        progress.declared.installed.take_if(|_| progress.declared.initialized);
        (progress.declared.initialized, progress.loaded, progress.is_set_up) = (true, None, false);
    }
    if let Some(step) = number_after(line, "Starting training loop at iteration") {
        (progress.loop_began, progress.first_step, progress.is_set_up) = (true, Some(step), false);
    }
    progress.validation = read_validation(line).or(progress.validation);
    progress.loop_began |= line.contains("[before the start of training step]");
    progress.saves_in_background |= line.contains("scheduled an async checkpoint save");
    progress.exit_announced |= line.contains("[exiting program ") || line.contains("[Exiting program ");
    let is_planned = |(_, why): (&str, &str)| why.starts_with("at iteration") || why.contains(" minutes]");
    progress.exit_is_planned |= line.split_once("[exiting program ").is_some_and(is_planned);
    progress.done |= line.contains("[after training is done]");
    progress.declared.initialized |= progress.loop_began;
    false
}

fn read_step(line: &str, progress: &mut Progress) -> Option<()> {
    let (head, fields) = around(line, "| consumed samples:")?;
    let (head, target) = head.rsplit_once('/')?;
    let before_the_step = head.trim_end_matches(|character: char| character.is_ascii_digit() || character == ' ');
    let step = head[before_the_step.len()..].trim_ascii().parse().ok();
    progress.step_line(step.filter(|_| before_the_step.ends_with("iteration"))?);
    // The saves are in another node's log, which may be ahead of this one.
    progress.step = progress.step.max(progress.last_save);
    progress.target = target.trim_ascii().parse().ok();
    progress.declared.initialized = true;
    // With NaN checks off, a NaN loss makes the field vanish; the loss is then unknown, not the last one.
    let losses =
        || fields.split('|').filter_map(|field| field.split_once(':')).filter(|(key, _)| key.ends_with("loss"));
    let loss =
        around(fields, "| lm loss:").or_else(|| losses().find(|(key, _)| ["lm loss", "loss"].contains(&key.trim())));
    progress.loss = loss.and_then(|(_, value)| finite(value.split('|').next()?));
    progress.batch = number_after(fields, "global batch size:");
    // fp16 skips steps until its scale is low enough, and those have no loss either.
    let overflowed = loss.is_none() && number_after(fields, "loss scale:") > Some(1);
    progress.overflows = if overflowed { progress.overflows.saturating_add(1) } else { 0 };
    if (1..=MOST_OVERFLOWS).contains(&progress.overflows) {
        return Some(());
    }
    // A job whose loss goes by another name has not lost it.
    if loss.is_some() || progress.loss_line.is_some() || fields.contains("grad norm: nan") && losses().next().is_none()
    {
        // The gradients go first, and take this very step's weights with them.
        let has_gradients = !(fields.contains("nan") && fields.contains("loss scale: 1.0 | grad norm: nan"));
        progress.loss_line = progress.last_step_line.map(|step| (step, progress.loss.filter(|_| has_gradients)));
    }
    Some(())
}

/// ` validation loss at iteration 20 | lm loss value: 3.9E+00 | ...`. The test set's loss has such a line too.
fn read_validation(line: &str) -> Option<(u64, f64)> {
    let (head, fields) = line.split_once("validation loss at iteration")?.1.split_once('|')?;
    let values = || fields.split('|').filter_map(|field| field.split_once("loss value:"));
    let (_, value) = values().find(|(name, _)| name.trim() == "lm").or_else(|| values().next())?;
    leading_number(head).zip(finite(value)).filter(|_| !head.contains("test set"))
}

/// Takes in one of the settings that both print at start-up.
pub fn read_setting(key: &str, value: &str, progress: &mut Progress) {
    let declared = &mut progress.declared;
    let flag = value.eq_ignore_ascii_case("true");
    match key {
        "exit_signal_handler" => declared.handler_flag = Some(flag),
        "exit_signal_handler_for_dataloader" => declared.workers_have_handlers = flag,
        "exit_signal" => (declared.signal, declared.signal_follows) = (signal_in(value), value.is_empty()),
        "save" if matches!(value, "None" | "null") => declared.saves_nothing = true,
        "save" if !value.is_empty() => {
            (declared.save_dir, declared.saves_nothing) = (Some(value.trim_matches(['\'', '"']).to_owned()), false);
        }
        "save_interval" => declared.save_interval = value.parse().ok().filter(|interval| *interval > 0),
        "eval_interval" => declared.eval_interval = value.parse().ok(),
        "log_interval" => declared.log_interval = value.parse().ok(),
        "seq_length" => declared.sequence_length = value.parse().ok().or(declared.sequence_length),
        "ckpt_format" => declared.format = Some(value.trim_matches('\'').to_owned()),
        "most_recent_k" | "save_retain_interval" if value.parse::<u64>().is_ok() => {
            declared.own_retention = Some(format!("{key} = {value}"));
        }
        "non_persistent_ckpt_type" => declared.saves_non_persistent = !matches!(value, "None" | "null"),
        "async_save" => declared.async_save = flag,
        "train_iters" => progress.target = progress.target.or(value.parse().ok()),
        _ => {}
    }
}

/// Reads `2`, `SIGINT`, `Signals.SIGINT` and `<Signals.SIGINT: 2>`.
pub fn signal_in(value: &str) -> Option<Signal> {
    value.split(|character: char| !character.is_ascii_alphanumeric()).find_map(|word| word.parse().ok())
}

/// The signal that a job with its flag on listens for, once it is sure to. Old versions know SIGTERM alone.
pub fn armed_signal(declared: &DeclaredSettings) -> Option<Signal> {
    let known = declared.handler_flag == Some(true) && declared.initialized && !declared.signal_follows;
    known.then(|| declared.signal.unwrap_or(Signal::TERM))
}

/// Drops `[default0]:` and the like.
pub fn without_prefix(line: &str) -> &str {
    let mut line = line;
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|rest| rest.split_once("]:")) {
        line = rest;
    }
    line.trim()
}
