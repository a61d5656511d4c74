//! The adapter for torchtitan.
//!
//! Its log lines about saves name no step, and a save may run in the background. So only the checkpoint folder shows
//! which checkpoints exist.

use super::parse::{self, finite, number_after};
use super::{
    CheckpointLayout, ConfigTemplate, DeclaredSettings, Framework, HandlerClaim, Progress, ReadFile, WeightsFormat,
};
use crate::config::Config;
use crate::text;

/// The loss that every pipeline stage but the last logs, since only the last stage computes one.
const PLACEHOLDER_LOSS: f64 = -1.0;
/// torchtitan's default for `checkpoint.keep_latest_k`.
const DEFAULT_KEEP_LATEST: &str = "10";

/// The [`Framework`] for torchtitan.
pub struct Torchtitan;

impl Framework for Torchtitan {
    fn read_line(&self, line: &str, progress: &mut Progress) {
        let line = &*text::without_colours(line);
        if let Some(step) = number_after(line, "validate step:") {
            if let Some(loss) = loss_text(line).and_then(finite)
                && loss != PLACEHOLDER_LOSS
            {
                progress.validation = Some((step, loss));
            }
        } else if let Some(step) = number_after(line, " step:")
            && line.contains("grad_norm:")
        {
            read_step(step, line, progress);
        } else {
            read_start_up(line, progress);
            read_save_and_exit(line, progress);
        }
    }

    fn handler_claim(&self, _: &DeclaredSettings) -> HandlerClaim {
        HandlerClaim::Never("torchtitan has no stop handler; job.save_on_signal = true gives it one".to_owned())
    }

    fn checkpoint_step(&self, name: &str) -> Option<u64> {
        parse::step_in_name(name, "step-")
    }

    fn layout(&self) -> CheckpointLayout {
        CheckpointLayout {
            weights: WeightsFormat::TorchDistributed { training_state_prefix: "train_state." },
            ..CheckpointLayout::default()
        }
    }

    fn how_to_save(&self) -> &'static str {
        "turn its checkpoints on, with --checkpoint.enable or in its recipe"
    }

    fn launch_warnings(&self, config: &Config, read_file: ReadFile<'_>) -> Vec<String> {
        let settings = CheckpointSettings::of(config, read_file);
        let enable = settings.get("enable");
        let is_disabled =
            settings.last_flag("no_enable") > settings.last_flag("enable") || enable.as_deref() == Some("false");
        let mut advice = Vec::new();
        if is_disabled || settings.is_complete && enable.is_none() {
            advice.push(format!("the job would never save, so a stop would be refused; {}", self.how_to_save()));
        } else if enable.is_none() {
            advice.push(format!("unless its recipe says otherwise, the job would never save; {}", self.how_to_save()));
        }
        match settings.get("keep_latest_k").as_deref().unwrap_or(DEFAULT_KEEP_LATEST) {
            "0" => {}
            count => advice.push(format!(
                "torchtitan's own purge (keep_latest_k, here {count} unless its recipe sets it) counts unfinished \
                 folders, and can delete every good checkpoint; set it to 0, and use checkpoints.keep_last"
            )),
        }
        advice
    }

    fn is_identified_by(&self, line: &str) -> bool {
        line.contains("[titan] ")
    }

    fn config_template(&self) -> Result<ConfigTemplate, &'static str> {
        Ok(ConfigTemplate {
            args: r#""--checkpoint.enable", "--checkpoint.folder", "{{checkpoints.dir}}", "--checkpoint.keep_latest_k", "0","#,
            rest: "save_on_signal = true   # or a stop waits for the next checkpoint\n",
        })
    }
}

/// The `checkpoint.*` settings of a job, from its command line and from the TOML file that `--job.config_file` names.
struct CheckpointSettings {
    /// The command line, with every `-` replaced by `_`, because torchtitan accepts both spellings.
    words: Vec<String>,
    config_file: Option<toml::Table>,
    /// No setting can come from anywhere else, such as a Python recipe, a wrapper script or an unreadable file.
    is_complete: bool,
}

impl CheckpointSettings {
    fn of(config: &Config, read_file: ReadFile<'_>) -> Self {
        let words: Vec<String> = parse::command_line_words(config).map(|word| word.replace('-', "_")).collect();
        let path =
            parse::command_line_words(config).skip_while(|word| word.replace('-', "_") != "__job.config_file").nth(1);
        let config_file = path.and_then(|path| read_file(path)?.parse::<toml::Table>().ok());
        let uses_a_recipe = words.iter().any(|word| word == "__config");
        let is_complete = config.job.command.is_none() && !uses_a_recipe && path.is_some() == config_file.is_some();
        Self { words, config_file, is_complete }
    }

    /// The position of the last `--checkpoint.KEY` on the command line.
    fn last_flag(&self, key: &str) -> Option<usize> {
        let flag = format!("__checkpoint.{key}");
        self.words.iter().rposition(|word| *word == flag)
    }

    /// The word after the flag, or else the value in the file.
    fn get(&self, key: &str) -> Option<String> {
        match self.last_flag(key) {
            Some(index) => Some(self.words.get(index + 1).cloned().unwrap_or_default()),
            None => Some(self.config_file.as_ref()?.get("checkpoint")?.get(key)?.to_string()),
        }
    }
}

fn loss_text(line: &str) -> Option<&str> {
    let (_, rest) = line.split_once(" loss:")?;
    rest.split_whitespace().next()
}

fn read_step(step: u64, line: &str, progress: &mut Progress) {
    // Every rank may log the step, and some do so late.
    if Some(step) < progress.step {
        return;
    }
    progress.record_logged_step(step);
    if let Some(loss) = loss_text(line).map(finite)
        && loss != Some(PLACEHOLDER_LOSS)
    {
        progress.loss = loss;
        progress.loss_line = Some((step, loss));
    }
}

fn read_start_up(line: &str, progress: &mut Progress) {
    if let Some((_, dir)) = line.split_once("Checkpoints will be loaded from and saved to ") {
        progress.declared.save_dir = Some(dir.trim().to_owned());
        progress.declared.saves_nothing = false;
    }
    if line.contains("Trainer is initialized with") {
        progress.target = number_after(line, "total steps");
        progress.batch = number_after(line, "global batch size");
        progress.declared.sequence_length = number_after(line, "sequence length");
        // Later versions give the tokens in a step, instead of the batch size and the sequence length.
        progress.tokens =
            line.split_once(" tokens per train step").and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
        progress.declared.initialized = true;
    }
    if let Some(next_step) = number_after(line, "Training starts at step") {
        let resumed_from = next_step.saturating_sub(1);
        progress.first_step.get_or_insert(resumed_from);
        // The step goes back if torchrun or a script has restarted the ranks.
        progress.step = progress.step.min(Some(resumed_from));
        progress.declared.saves_nothing = progress.declared.save_dir.is_none();
    }
    progress.declared.evaluates_unannounced |= line.contains("validation dataset from");
}

/// The lines that begin with `trainctl:` come from the handler that `job.save_on_signal` installs.
fn read_save_and_exit(line: &str, progress: &mut Progress) {
    let saving = number_after(line, "trainctl: saving step");
    progress.step = progress.step.max(number_after(line, "at last step, step")).max(saving);
    if let Some(step) = saving
        && !progress.exit_announced
    {
        progress.record_save_start(step);
    }
    if number_after(line, "trainctl: leaving after step").is_some() {
        progress.saving = None;
        progress.exit_announced = true;
    }
    progress.exit_announced |= line.contains("Ran out of data; last step was canceled");
    // torchtitan prints this after an early exit too.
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
        for line in log.concat().lines() {
            Torchtitan.read_line(line, &mut progress);
        }
        progress
    }

    fn advice(args: &str, file: &str) -> String {
        let config = format!(
            "name = 'n'\n[job]\nframework = 'torchtitan'\nscript = 't'\nargs = {:?}",
            args.split(' ').collect::<Vec<_>>()
        );
        let config = crate::config::parse(&config, &[]).unwrap();
        Torchtitan.launch_warnings(&config, &|name| (name == "my-run.toml").then(|| file.to_owned())).join("\n")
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
    fn warnings_follow_the_flags_the_config_file_or_the_recipe() {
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
