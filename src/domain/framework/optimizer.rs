//! Says what Megatron will do on a resume when the job's optimizer, schedule or model differs from the checkpoint's.
//!
//! Megatron restores some settings from the checkpoint whatever the recipe says, and refuses to load if others differ.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::parse::{self, setting};
use crate::config::{self, Config, FrameworkName};

/// The bounds of the learning rate. The optimizer's state holds them, and so does the schedule's.
const RATES: [&str; 2] = ["lr", "min_lr"];
/// Only the optimizer's state holds these, and it replaces the recipe's values.
const ADAM: [&str; 3] = ["adam_beta1", "adam_beta2", "adam_eps"];
/// The schedule compares these with the checkpoint's, unless it is told which to use.
const SCHEDULE: [&str; 8] = [
    "lr_decay_style",
    "lr_decay_iters",
    "lr_warmup_iters",
    "lr_warmup_fraction",
    "start_weight_decay",
    "end_weight_decay",
    "weight_decay_incr_style",
    SCHEDULE_LENGTH,
];
/// The number of steps times the global batch size.
const SCHEDULE_LENGTH: &str = "wd_incr_steps";
/// These decide the shapes of the weights.
const MODEL: [&str; 4] = ["num_layers", "hidden_size", "ffn_hidden_size", "num_moe_experts"];
const OVERRIDE: &str = "override_opt_param_scheduler";
const USE_CHECKPOINT: &str = "use_checkpoint_opt_param_scheduler";
const LOAD_OPTIM: &str = "load_optim";
/// Not a setting. The dry run reports what this version of Megatron does with a new rate.
const NEW_RATE: &str = "new_rate";
/// The tables of Bridge's `run_config.yaml` that hold the settings.
const SECTIONS: [&str; 3] = ["model", "optimizer", "scheduler"];

/// The settings that matter on a resume, by their names without a table. One that is missing is unknown.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct ResumeSettings(BTreeMap<String, Value>);

/// One way in which a resume will not simply continue.
#[derive(Debug, PartialEq)]
pub struct Difference {
    /// What will happen, and what to do instead.
    pub message: String,
    /// The job will fail, or will train at a rate that the user has not chosen.
    pub is_serious: bool,
}

fn names() -> impl Iterator<Item = &'static str> {
    RATES.into_iter().chain(ADAM).chain(SCHEDULE).chain(MODEL).chain([OVERRIDE, USE_CHECKPOINT])
}

impl ResumeSettings {
    /// The names that the dry run should report, separated by spaces.
    pub fn names() -> String {
        names().collect::<Vec<_>>().join(" ")
    }

    /// The settings that a command line gives, as `optimizer.lr=1e-4`, `--lr 1e-4` or `--no-load-optim`.
    pub fn of_arguments(arguments: &[String]) -> Self {
        let mut config = Config::default();
        config.job.args = arguments.iter().cloned().map(config::Scalar).collect();
        let mut settings = Self::default();
        for name in names().chain([LOAD_OPTIM]) {
            let flag = format!("--{}", name.replace('_', "-"));
            if [OVERRIDE, USE_CHECKPOINT].contains(&name) && arguments.contains(&flag) {
                settings.set(name, "true");
            } else if let Some(value) = setting(&config, name) {
                settings.set(name, value);
            }
        }
        if arguments.iter().any(|word| word == "--no-load-optim") {
            settings.set(LOAD_OPTIM, "false");
        }
        settings
    }

    /// The settings in Bridge's `run_config.yaml`.
    pub fn of_run_config(run_config: &Value) -> Self {
        let find = |name: &str| SECTIONS.iter().map(|table| &run_config[table][name]).find(|value| !value.is_null());
        Self(names().filter_map(|name| Some((name.to_owned(), find(name)?.clone()))).collect())
    }

    /// Reads a line of the settings that a job prints: `lr: 0.01` in Bridge, and `lr .... 0.01` in Megatron-LM.
    pub fn read_line(&mut self, line: &str) {
        let words: Vec<&str> = super::megatron::without_prefix(line).split_whitespace().take(4).collect();
        let (name, value) = match words[..] {
            [name, value] => (name.strip_suffix(':').unwrap_or_default(), value),
            [name, dots, value] if dots.starts_with("..") => (name, value),
            _ => return,
        };
        if names().any(|known| known == name) {
            self.set(name, value);
        }
    }

    fn set(&mut self, name: &str, text: &str) {
        let value = match text.trim_matches(['\'', '"']) {
            "None" | "null" => return,
            "True" | "true" => true.into(),
            "False" | "false" => false.into(),
            text => parse::finite(text).map_or_else(|| text.into(), Value::from),
        };
        self.0.insert(name.to_owned(), value);
    }

    /// Takes whatever `better`, a more reliable source, knows.
    pub fn update(&mut self, better: Self) {
        self.0.extend(better.0.into_iter().filter(|(_, value)| !value.is_null()));
    }

    /// Only the settings that the optimizer's state holds, and so passes on from one checkpoint to the next.
    pub fn of_the_optimizer(mut self) -> Self {
        self.0.retain(|name, _| RATES.contains(&name.as_str()) || ADAM.contains(&name.as_str()));
        self
    }

    pub fn has_a_rate(&self) -> bool {
        self.0.contains_key("lr")
    }

    pub fn drops_state(&self) -> bool {
        self.flag(LOAD_OPTIM) == Some(false)
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.0.get(name)?.as_bool()
    }

    fn number(&self, name: &str) -> Option<f64> {
        self.0.get(name)?.as_f64()
    }

    /// Describes those of `names` that are known to differ from `saved`. `None` if none does.
    fn changes_from(&self, saved: &Self, names: &[&str]) -> Option<String> {
        let describe = |name: &&str| {
            let (old, new) = (saved.0.get(*name)?, self.0.get(*name)?);
            let (old, new) = match (old.as_f64(), new.as_f64()) {
                (Some(old), Some(new)) => (old.to_string(), new.to_string()),
                _ => (old.to_string(), new.to_string()),
            };
            let name = if *name == SCHEDULE_LENGTH { "the schedule's length in samples" } else { name };
            (old != new).then(|| format!("{name} has changed from {old} to {new}"))
        };
        let changes: Vec<String> = names.iter().filter_map(describe).collect();
        (!changes.is_empty()).then(|| changes.join(", and "))
    }
}

/// What will happen when a job with the settings `new` resumes from a checkpoint with the settings `saved`.
pub fn differences(framework: FrameworkName, saved: &ResumeSettings, new: &ResumeSettings) -> Vec<Difference> {
    let override_argument = match framework {
        FrameworkName::MegatronBridge => "scheduler.override_opt_param_scheduler=true",
        FrameworkName::MegatronLm => "--override-opt-param-scheduler",
        _ => return Vec::new(),
    };
    let mut found = Vec::new();
    let mut add = |is_serious, message| found.push(Difference { message, is_serious });
    if let Some(changes) = new.changes_from(saved, &MODEL) {
        add(true, format!("{changes}, so the checkpoint does not fit the model. Put that back, or start a new run"));
    }
    if new.drops_state() {
        return found;
    }

    let overrides = new.flag(OVERRIDE).or(saved.flag(OVERRIDE));
    let uses_checkpoint = new.flag(USE_CHECKPOINT).or(saved.flag(USE_CHECKPOINT)) == Some(true);
    let must_match = overrides == Some(false) && !uses_checkpoint;
    if let Some(changes) = new.changes_from(saved, &RATES) {
        let outcome = match new.0.get(NEW_RATE).and_then(Value::as_str) {
            Some("applied") if overrides == Some(true) => None,
            Some("fails") => Some("the job will fail to load the checkpoint"),
            _ if must_match => Some("the job will fail to load the checkpoint"),
            Some(_) => Some("the job will silently train at the old rate"),
            None => Some("the job will fail to load the checkpoint, or silently train at the old rate"),
        };
        match outcome {
            Some(outcome) => add(
                true,
                format!(
                    "{changes}. Megatron keeps the old rate in the checkpoint, so {outcome}. {}",
                    advice(saved, new)
                ),
            ),
            None => add(false, format!("{changes}, which applies from the first step after the checkpoint")),
        }
    }
    if let Some(changes) = new.changes_from(saved, &ADAM) {
        add(false, format!("{changes}, which has no effect: Megatron restores the old value from the checkpoint"));
    }
    if let Some(changes) = new.changes_from(saved, &SCHEDULE) {
        let fix = format!("Pass {override_argument} to use the new schedule");
        match overrides {
            Some(true) => add(false, format!("{changes}. The new schedule applies at once, so the rate may jump")),
            _ if uses_checkpoint => add(false, format!("{changes}, which has no effect: {USE_CHECKPOINT} is on")),
            Some(false) => add(true, format!("{changes}, so the job will fail to load the checkpoint. {fix}")),
            None => add(false, format!("{changes}, so the job may fail to load the checkpoint. {fix}")),
        }
    }
    found
}

/// How to get the new rate and keep the optimizer's state.
fn advice(saved: &ResumeSettings, new: &ResumeSettings) -> String {
    let has_changed = |name: &&str| new.changes_from(saved, &[name]).is_some();
    let old_values = RATES.into_iter().filter(has_changed).filter_map(|name| Some((name, saved.number(name)?)));
    let restore = old_values.map(|(name, old)| format!("{name} back to {old}")).collect::<Vec<_>>().join(" and ");
    let scale = new.number("lr").zip(saved.number("lr")).map(|(new, old)| new / old);
    match scale.filter(|scale| has_changed(&"lr") && scale.is_normal() && *scale > 0.0) {
        Some(scale) => {
            // Rounding to six digits drops the noise of the division.
            let scale = format!("{scale:.5e}").parse().unwrap_or(scale);
            format!("Set {restore}, and run `trainctl lr --scale {scale}`, which scales the whole schedule, min_lr too")
        }
        None => format!("Set {restore}; `trainctl lr --scale X` scales the whole schedule"),
    }
}

/// Warns if the command line drops the optimizer's state, since it would do so again at every restart.
pub fn dropped_state_warning(config: &Config) -> Option<String> {
    let argument = match config.job.framework {
        FrameworkName::MegatronBridge => "checkpoint.load_optim=false",
        FrameworkName::MegatronLm => "--no-load-optim",
        _ => return None,
    };
    let drops_state = setting(config, LOAD_OPTIM).is_some_and(|value| value.eq_ignore_ascii_case("false"))
        || parse::command_line_words(config).any(|word| word == "--no-load-optim");
    drops_state.then(|| {
        format!(
            "with {argument}, every restart loses the optimizer's state. Remove it once the job trains. To change the \
             learning rate and keep that state, use `trainctl lr --scale`"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(arguments: &str) -> ResumeSettings {
        ResumeSettings::of_arguments(&arguments.split(' ').map(str::to_owned).collect::<Vec<_>>())
    }

    fn only_difference(saved: &str, new: &str) -> Option<Difference> {
        let mut found = differences(FrameworkName::MegatronBridge, &settings(saved), &settings(new));
        assert!(found.len() <= 1, "{found:?}");
        found.pop()
    }

    #[test]
    fn each_setting_has_its_own_consequence() {
        let strict = "s.lr_decay_style=cosine s.override_opt_param_scheduler=false";
        let cases = [
            ("o.lr=1e-2", "o.lr=3e-3", true, "Set lr back to 0.01, and run `trainctl lr --scale 0.3`"),
            ("--lr 3e-4 --min-lr 2e-5", "--lr=1e-4 --min-lr 0", true, "min_lr back to 0.00002, and run"),
            ("--lr 3e-4", "--lr 1e-4", true, "--scale 0.333333`"),
            ("o.lr=1 o.min_lr=0", "o.lr=1 o.min_lr=0.1", true, "Set min_lr back to 0; "),
            ("o.adam_beta2=0.95", "o.adam_beta2=0.99", false, "has no effect"),
            (strict, "s.lr_decay_style=linear", true, "will fail to load"),
            (strict, "--lr-decay-style linear --override-opt-param-scheduler", false, "applies at once"),
            (strict, "--lr-decay-style linear --use-checkpoint-opt-param-scheduler", false, "has no effect"),
            ("m.num_layers=2", "m.num_layers=3 c.load_optim=false", true, "does not fit"),
        ];
        for (saved, new, is_serious, says) in cases {
            let found = only_difference(saved, new).unwrap();
            assert!(found.is_serious == is_serious && found.message.contains(says), "{found:?}");
        }
    }

    #[test]
    fn what_is_equal_unknown_or_not_loaded_is_no_difference() {
        for (saved, new) in [
            ("o.lr=1e-3", "o.lr=0.001"),
            ("o.lr=1e-3", "o.min_lr=0"),
            ("o.lr=1e-3", "o.lr=1e-4 checkpoint.load_optim=False"),
            ("--lr 1e-3", "--no-load-optim --lr 1e-4"),
        ] {
            assert_eq!(only_difference(saved, new), None, "{new}");
        }
        assert_eq!(differences(FrameworkName::Torchtitan, &settings("--lr 1"), &settings("--lr 2")), []);
    }

    #[test]
    fn a_log_and_a_checkpoint_give_the_same_settings_as_arguments() {
        let mut logged = ResumeSettings::default();
        for line in ["[default0]:  lr: 0.01", "  lr_decay_style ...... 'cosine'", "  min_lr: None", "lr: is high now"] {
            logged.read_line(line);
        }
        let yaml = "optimizer:\n  lr: 1.0e-02\n  min_lr: null\nscheduler:\n  lr_decay_style: cosine\n";
        assert_eq!(logged, settings("--lr 0.01 --lr-decay-style cosine"));
        assert_eq!(logged, ResumeSettings::of_run_config(&config::parse_yaml(yaml).unwrap()));
    }
}
