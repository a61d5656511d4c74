//! torchtitan.
//!
//! Its save lines name no step, and a save may run in the background, so only the folder shows a checkpoint.

use super::words::{self, finite, number_after};
use super::{CheckpointLayout, DeclaredSettings, Framework, HandlerClaim, Progress, ReadFile, Sample};
use crate::config::Config;

/// What a pipeline's stages log that do not have the loss.
const NOT_THE_LAST_STAGE: f64 = -1.0;
const DEFAULT_KEEP_LATEST: &str = "10";

pub struct Torchtitan;

impl Framework for Torchtitan {
    fn read_line(&self, line: &str, progress: &mut Progress) {
        let line = &*words::without_colours(line);
        let loss = || line.split_once(" loss:")?.1.split_whitespace().next().map(finite);
        if let Some(step) = number_after(line, "validate step:") {
            let loss = loss().flatten().filter(|loss| *loss != NOT_THE_LAST_STAGE);
            progress.validation = Some(step).zip(loss).or(progress.validation);
        } else if let Some(step) = number_after(line, " step:").filter(|_| line.contains("grad_norm:")) {
            // Every rank may print it.
            if Some(step) >= progress.step {
                progress.step_line(step);
                if let Some(loss) = loss().filter(|loss| *loss != Some(NOT_THE_LAST_STAGE)) {
                    (progress.loss, progress.loss_line) = (loss, Some((step, loss)));
                }
            }
        } else {
            read_event(line, progress);
        }
    }

    fn handler_claim(&self, _: &DeclaredSettings) -> HandlerClaim {
        HandlerClaim::Never("torchtitan has no stop handler; job.save_on_signal = true gives it one".to_owned())
    }

    fn checkpoint_step(&self, name: &str) -> Option<u64> {
        words::step_in(name, "step-")
    }

    fn layout(&self) -> CheckpointLayout {
        CheckpointLayout { training_state: Some("train_state."), ..CheckpointLayout::default() }
    }

    fn how_to_save(&self) -> &'static str {
        "turn its checkpoints on, with --checkpoint.enable or in its recipe"
    }

    fn advise(&self, config: &Config, read: ReadFile<'_>) -> Vec<String> {
        let line: Vec<String> = words::of_the_line(config).map(|word| word.replace('-', "_")).collect();
        let file = words::of_the_line(config).skip_while(|word| word.replace('-', "_") != "__job.config_file").nth(1);
        let table = file.and_then(|file| read(file)?.parse::<toml::Table>().ok());
        let flag = |key: &str| line.iter().rposition(|word| *word == format!("__checkpoint.{key}"));
        let setting = |key: &str| match flag(key) {
            Some(index) => Some(line.get(index + 1).cloned().unwrap_or_default()),
            None => Some(table.as_ref()?.get("checkpoint")?.get(key)?.to_string()),
        };
        // With --module, a Python recipe has the say, and a script may pass anything.
        let is_all_here =
            config.job.command.is_none() && !line.contains(&"__config".to_owned()) && file.is_some() == table.is_some();
        let is_off = flag("no_enable") > flag("enable") || setting("enable").is_some_and(|value| value == "false");
        let mut advice = Vec::new();
        if is_off || is_all_here && setting("enable").is_none() {
            advice.push(format!("the job would never save, so a stop would be refused; {}", self.how_to_save()));
        } else if setting("enable").is_none() {
            advice.push(format!("unless its recipe says otherwise, the job would never save; {}", self.how_to_save()));
        }
        match setting("keep_latest_k").unwrap_or_else(|| DEFAULT_KEEP_LATEST.to_owned()).as_str() {
            "0" => {}
            count => advice.push(format!(
                "torchtitan's own purge (keep_latest_k, here {count} unless its recipe sets it) counts unfinished folders, \
                 and can delete every good checkpoint; set it to 0, and use checkpoints.keep_last"
            )),
        }
        advice
    }

    fn is_its_own(&self, line: &str) -> bool {
        line.contains("[titan] ")
    }

    fn sample(&self) -> Result<Sample, &'static str> {
        Ok(Sample {
            args: r#""--checkpoint.enable", "--checkpoint.folder", "{{checkpoints.dir}}", "--checkpoint.keep_latest_k", "0","#,
            rest: "save_on_signal = true   # or a stop waits for the next checkpoint\n",
        })
    }
}

fn read_event(line: &str, progress: &mut Progress) {
    if let Some((_, dir)) = line.split_once("Checkpoints will be loaded from and saved to ") {
        (progress.declared.save_dir, progress.declared.saves_nothing) = (Some(dir.trim().to_owned()), false);
    }
    if line.contains("Trainer is initialized with") {
        progress.target = number_after(line, "total steps");
        progress.batch = number_after(line, "global batch size");
        progress.declared.sequence_length = number_after(line, "sequence length");
        // Later versions count a step in tokens, and give neither of those.
        let before = line.split_once(" tokens per train step").map(|(before, _)| before);
        progress.tokens = before.and_then(|before| before.rsplit(' ').next()?.parse().ok());
        progress.declared.initialized = true;
    }
    if let Some(step) = number_after(line, "Training starts at step") {
        progress.first_step.get_or_insert(step.saturating_sub(1));
        // torchrun, or a script, has started the ranks anew.
        progress.step = progress.step.min(Some(step.saturating_sub(1)));
        progress.declared.saves_nothing = progress.declared.save_dir.is_none();
    }
    progress.declared.evaluates_unannounced |= line.contains("validation dataset from");
    let (begun, saved) =
        (number_after(line, "trainctl: saving step"), number_after(line, "trainctl: leaving after step"));
    progress.step = progress.step.max(number_after(line, "at last step, step")).max(begun);
    if begun.is_some() && !progress.exit_announced {
        (progress.saving, progress.last_save) = (begun, begun);
    }
    progress.saving.take_if(|_| saved.is_some());
    // It says "Training completed" after these too.
    progress.exit_announced |= saved.is_some() || line.contains("Ran out of data; last step was canceled");
    progress.done |= line.trim_end().ends_with("- Training completed") && !progress.exit_announced;
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str = "\
- INFO - Checkpointing active. Checkpoints will be loaded from and saved to o6/checkpoint
- INFO - Trainer is initialized with local batch size 2, sequence length 64, total steps 10 (warmup 2)
- INFO - Training starts at step 6
";

    fn step_line(step: u64, loss: &str) -> String {
        format!(
            "[rank0]:[titan] 2026-01-01 03:39:32,599 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:>8}  \x1b[38;2;180;60;0mgrad_norm:  1.1784  \x1b[34mtps: 1,071\n"
        )
    }

    fn read(log: &[&str]) -> Progress {
        let mut progress = Progress::default();
        log.concat().lines().for_each(|line| Torchtitan.read_line(line, &mut progress));
        progress
    }

    fn advice(args: &str, file: &str) -> String {
        let config = format!(
            "name = 'n'\n[job]\nframework = 'torchtitan'\nscript = 't'\nargs = {:?}",
            args.split(' ').collect::<Vec<_>>()
        );
        let config = crate::config::parse(&config, &[]).unwrap();
        Torchtitan.advise(&config, &|name| (name == "my-run.toml").then(|| file.to_owned())).join("\n")
    }

    #[test]
    fn a_coloured_log_gives_steps_and_the_loss_of_the_last_stage() {
        let validation = "- INFO - \x1b[33mvalidate step:  7  \x1b[32mloss:  6.5000  \x1b[0m\n";
        let progress =
            read(&[START, &step_line(7, "6.93650"), &step_line(7, "-1.00000"), &step_line(6, "9"), validation]);
        assert_eq!((progress.first_step, progress.step, progress.target), (Some(5), Some(7), Some(10)));
        assert_eq!((progress.loss, progress.validation), (Some(6.9365), Some((7, 6.5))));
        assert_eq!(progress.declared.save_dir.as_deref(), Some("o6/checkpoint"));
        assert_eq!(read(&[START, &step_line(9, "1"), START, &step_line(6, "1")]).step, Some(6));
        assert_eq!(read(&[&step_line(8, "nan")]).loss_line, Some((8, None)));
        assert!(read(&[START.split_once('\n').unwrap().1]).declared.saves_nothing && !progress.declared.saves_nothing);
    }

    #[test]
    fn both_wordings_give_the_tokens_of_a_step() {
        let size = |words: &str| {
            let progress = read(&["- INFO - Trainer is initialized with ", words, ", total steps 10 (warmup 2)"]);
            (progress.tokens_per_step(), progress.target)
        };
        let in_sequences = "local batch size 2, global batch size 8, gradient accumulation steps 2, sequence length 64";
        let in_tokens = "128 tokens per DP rank, 512 tokens per train step, gradient accumulation steps 2, maximum context length 64";
        assert_eq!([size(in_sequences), size(in_tokens)], [(Some(512), Some(10)); 2]);
    }

    #[test]
    fn training_completed_is_not_the_end_after_a_stop_or_without_data() {
        let is_done = |before: &str| read(&[START, before, "\n- INFO - Training completed"]).done;
        assert!(is_done("Saving a model only checkpoint in torch.float32 at last step, step 10."));
        assert!(!is_done("trainctl: leaving after step 7") && !is_done("Ran out of data; last step was canceled."));
    }

    #[test]
    fn each_dialect_gets_the_advice_that_its_line_allows() {
        let safe = "[checkpoint]\nenable = true\nkeep_latest_k = 0";
        assert_eq!(advice("--job.config_file my-run.toml", safe), "");
        assert_eq!(advice("--module qwen3 --config q --checkpoint.enable --checkpoint.keep-latest-k=0", ""), "");
        assert!(
            advice("--job.config-file=my-run.toml --checkpoint.no-enable", safe)
                .starts_with("the job would never save")
        );
        assert!(advice("--job.config_file my-run.toml", "").starts_with("the job would never save"));
        assert!(advice("--module my.recipes --config q", "").starts_with("unless its recipe"));
        assert!(advice("--checkpoint.enable", "").starts_with("torchtitan's own purge (keep_latest_k, here 10"));
    }
}
