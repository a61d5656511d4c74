//! Any other trainer, read with the user's patterns.

use regex::Regex;

use super::{CheckpointLayout, DeclaredSettings, Framework, HandlerClaim, Progress, Sample};
use crate::config::Patterns;

/// `step-100`, `checkpoint_100`, `ckpt100.pt` and their kin.
const USUAL_CHECKPOINT: &str = r"(?:global_)?(?:step|iter|checkpoint|ckpt)[-_]?([0-9]+)(?:\.pt|\.pth|\.ckpt)?";

pub struct Generic {
    step: Option<Regex>,
    loss: Option<Regex>,
    validation_loss: Option<Regex>,
    checkpoint: Regex,
    checkpoint_files: Vec<String>,
}

impl Generic {
    pub fn new(patterns: &Patterns) -> Result<Self, regex::Error> {
        Ok(Self {
            step: patterns.step.as_deref().map(Regex::new).transpose()?,
            loss: patterns.loss.as_deref().map(Regex::new).transpose()?,
            validation_loss: patterns.validation_loss.as_deref().map(Regex::new).transpose()?,
            checkpoint: Regex::new(&format!("^(?:{})$", patterns.checkpoint.as_deref().unwrap_or(USUAL_CHECKPOINT)))?,
            checkpoint_files: patterns.checkpoint_files.clone(),
        })
    }
}

fn whole_number(found: Option<regex::Match<'_>>) -> Option<u64> {
    found?.as_str().trim().replace([',', '_'], "").parse().ok()
}

impl Framework for Generic {
    fn read_line(&self, line: &str, progress: &mut Progress) {
        for groups in self.step.iter().flat_map(|step| step.captures_iter(line)) {
            // Ranks that all print can be out of step, and "saved step 5" can come late.
            if let Some(step) = whole_number(groups.get(1)).filter(|step| Some(*step) >= progress.step) {
                progress.step_line(step);
                progress.target = whole_number(groups.get(2)).or(progress.target);
            }
        }
        let number = |pattern: &Option<Regex>| {
            let found = pattern.as_ref()?.captures(line)?.get(1)?;
            Some(found.as_str().parse().ok().filter(|loss: &f64| loss.is_finite()))
        };
        if let Some(loss) = number(&self.validation_loss) {
            progress.validation = progress.step.zip(loss).or(progress.validation);
        }
        if let Some(loss) = number(&self.loss) {
            (progress.loss, progress.loss_line) = (loss, progress.step.map(|step| (step, loss)));
        }
    }

    fn handler_claim(&self, _: &DeclaredSettings) -> HandlerClaim {
        HandlerClaim::Unknown
    }

    fn checkpoint_step(&self, name: &str) -> Option<u64> {
        whole_number(self.checkpoint.captures(name)?.get(1))
    }

    fn layout(&self) -> CheckpointLayout {
        CheckpointLayout { files: self.checkpoint_files.clone(), ..CheckpointLayout::default() }
    }

    fn sample(&self) -> Result<Sample, &'static str> {
        Ok(Sample {
            args: r#""--checkpoints", "{{checkpoints.dir}}","#,
            rest: r#"
[job.patterns]
step = 'step (\d+)/(\d+)'       # the step, and the last step if the log has it
loss = 'loss ([0-9.eE+-]+)'
checkpoint = 'step-(\d+)'       # a checkpoint's name
# checkpoint_files = ["done"]   # files that a complete checkpoint has
"#,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_give_step_target_loss_and_checkpoints() {
        let patterns = Patterns {
            step: Some(r"step ([\d,]+)/(\d+)".into()),
            loss: Some(r"loss=(\S+)".into()),
            ..Patterns::default()
        };
        let generic = Generic::new(&patterns).unwrap();
        let mut progress = Progress::default();
        for line in ["step 998/2000", "step 999/2000 loss=3", "step 1,000/2000 loss=2.5e-1", "step 999/2000"] {
            generic.read_line(line, &mut progress);
        }
        assert_eq!((progress.step, progress.target, progress.loss), (Some(1000), Some(2000), Some(0.25)));
        assert!(progress.logs_every_step());
        assert_eq!(
            ["step-7", "ckpt_7.pt", "step-7.tmp"].map(|name| generic.checkpoint_step(name)),
            [Some(7), Some(7), None]
        );
    }
}
