//! VeRL. Its loop runs in a Ray actor, whose output reaches the driver's log, and no signal makes it save.

use super::words::{self, finite, number_after};
use super::{CheckpointLayout, DeclaredSettings, Framework, HandlerClaim, Progress, ReadFile, Sample};
use crate::config::Config;

const SAVE_ANNOUNCEMENTS: [&str; 2] = ["local_global_step_folder: ", "Saving checkpoint to "];
const OWN_RETENTION: [&str; 2] = ["max_actor_ckpt_to_keep", "max_critic_ckpt_to_keep"];

pub struct Verl;

impl Framework for Verl {
    fn read_line(&self, line: &str, progress: &mut Progress) {
        let line = &*words::without_colours(line);
        if read_metrics(line, progress).is_some() {
            return;
        }
        progress.target = number_after(line, "Total training steps:").or(progress.target);
        let is_from_scratch = line.contains("Training from scratch") || line.contains("'resume_mode': 'disable'");
        let began = number_after(line, "etting global step to").or(is_from_scratch.then_some(0));
        progress.first_step = progress.first_step.or(began);
        let folder = SAVE_ANNOUNCEMENTS.iter().find_map(|marker| line.split_once(marker)?.1.trim().rsplit_once('/'));
        if let Some(step) = folder.and_then(|(_, name)| self.checkpoint_step(name)) {
            (progress.saving, progress.last_save, progress.step) =
                (Some(step), Some(step), progress.step.max(Some(step)));
        }
        progress.tracker_confirms_saves = true;
        progress.done |= line.contains("Final validation metrics");
        if !progress.training_began() {
            read_setting(line, &mut progress.declared);
        }
    }

    fn handler_claim(&self, _: &DeclaredSettings) -> HandlerClaim {
        HandlerClaim::Never("no signal makes VeRL save".to_owned())
    }

    fn checkpoint_step(&self, name: &str) -> Option<u64> {
        words::step_in(name, "global_step_")
    }

    fn layout(&self) -> CheckpointLayout {
        CheckpointLayout {
            files: vec!["actor".to_owned()],
            tracked: true,
            missing_part: Some(missing_rank),
            ..CheckpointLayout::default()
        }
    }

    fn how_to_save(&self) -> &'static str {
        "pass trainer.save_freq=N"
    }

    fn advise(&self, config: &Config, read: ReadFile<'_>) -> Vec<String> {
        let line: Vec<&str> = words::of_the_line(config).map(|word| word.trim_start_matches('+')).collect();
        let argument = |name: &str| line.windows(2).rfind(|pair| pair[0] == name).map(|pair| pair[1]);
        let file = argument("--config-path").zip(argument("--config-name"));
        let yaml = file.and_then(|(folder, name)| read(&format!("{folder}/{}.yaml", name.trim_end_matches(".yaml"))));
        let yaml = yaml.and_then(|yaml| crate::config::yaml(&yaml).ok()).unwrap_or_default();
        let number = |key: &str| {
            argument(&format!("trainer.{key}"))
                .map_or_else(|| yaml["trainer"][key].as_i64(), |value| value.parse().ok())
        };
        let never_saves = match number("save_freq") {
            Some(1..) => None,
            Some(_) => Some("the job would never save, so a stop would be refused"),
            None => Some("unless its own config says otherwise, the job would never save"),
        };
        let husks = OWN_RETENTION.iter().filter(|key| number(key) > Some(0)).map(|key| {
            format!(
                "trainer.{key} leaves half-deleted checkpoints, and minds no pin; use checkpoints.keep_last instead"
            )
        });
        let text = |key: &str| argument(&format!("trainer.{key}")).or(yaml["trainer"][key].as_str());
        let is_placed = text("default_local_dir").is_some_and(|dir| dir.starts_with(['/', '{', '\'']));
        let others = [
            (
                !is_placed,
                "a stop would not find the job's checkpoints; pass trainer.default_local_dir={{checkpoints.dir}}",
            ),
            (
                text("resume_mode") == Some("disable"),
                "the job would not resume, and be killed for that; pass trainer.resume_mode=auto",
            ),
        ];
        let others = others.into_iter().filter(|(holds, _)| *holds).map(|(_, warning)| warning.to_owned());
        never_saves.map(|why| format!("{why}; {}", self.how_to_save())).into_iter().chain(husks).chain(others).collect()
    }

    fn sample(&self) -> Result<Sample, &'static str> {
        Err("VeRL runs on Ray; begin with a copy of configs/verl-ray-mthreads.toml")
    }
}

/// `step:3 - actor/pg_loss:np.float64(0.25) - training/global_step:3`, which comes after that step's save.
fn read_metrics(line: &str, progress: &mut Progress) -> Option<()> {
    let (head, fields) = line.split_once(" - ")?;
    let step: u64 = head.rsplit([' ', '\r']).next()?.strip_prefix("step:")?.parse().ok()?;
    let metrics = || {
        let unwrapped = |value| str::rsplit(value, '(').next().unwrap_or(value).trim_end_matches([')', ' ']);
        fields
            .split(" - ")
            .filter_map(|field| field.rsplit_once(':'))
            .map(move |(key, value)| (key, finite(unwrapped(value))))
    };
    // Its first core metric is a score, where more is better.
    let score = metrics().find(|(key, _)| key.starts_with("val-core/")).and_then(|(_, score)| score);
    progress.validation = score.map(|score| (step, -score)).or(progress.validation);
    // The validation before training has such a line too.
    if metrics().all(|(key, _)| key.starts_with("val")) {
        return Some(());
    }
    progress.first_step.get_or_insert(step.saturating_sub(1));
    progress.step_line(step);
    progress.tokens = number_after(fields, "perf/total_num_tokens:");
    progress.saving.take_if(|saving| *saving <= step);
    if let Some((_, loss)) = metrics().find(|(key, _)| *key == "actor/pg_loss") {
        // A policy's loss swings about zero, so it is watched for NaNs and not for spikes.
        (progress.loss, progress.loss_line) = (loss, Some((step, loss.and(Some(0.0)))));
    }
    Some(())
}

/// From the config that it prints: `'save_freq': -1,`.
fn read_setting(line: &str, declared: &mut DeclaredSettings) {
    let value = |key: &str| Some(line.split_once(&format!("'{key}': "))?.1.trim_end_matches([',', '}', ' ']));
    if let Some(interval) = value("save_freq").and_then(|value| value.parse::<i64>().ok()) {
        (declared.save_interval, declared.saves_nothing) =
            (interval.try_into().ok().filter(|steps| *steps > 0), interval <= 0);
    }
    declared.evaluates_unannounced |=
        value("test_freq").is_some_and(|steps| steps.parse::<u64>().is_ok_and(|steps| steps > 0));
    if let Some(dir) = value("default_local_dir").filter(|dir| dir.starts_with('\'') && dir.ends_with('\'')) {
        declared.save_dir = Some(dir.trim_matches('\'').to_owned());
    }
    for key in OWN_RETENTION {
        if let Some(count) = value(key).filter(|count| count.parse::<u64>().is_ok_and(|count| count > 0)) {
            declared.own_retention = Some(format!("{key} = {count}"));
        }
    }
}

/// FSDP's files say how many of them there are: `actor/model_world_size_8_rank_0.pt`.
fn missing_rank(names: &[&str]) -> Option<String> {
    let of_megatron = names.iter().filter(|name| name.ends_with(".distcp")).filter_map(|name| name.rsplit_once('/'));
    if let Some(mark) =
        of_megatron.map(|(folder, _)| format!("{folder}/.metadata")).find(|mark| !names.contains(&&**mark))
    {
        return Some(mark);
    }
    let mut sets = std::collections::BTreeMap::<(&str, u64), Vec<u64>>::new();
    for (start, rank) in names.iter().filter_map(|name| name.strip_suffix(".pt")?.rsplit_once("_rank_")) {
        if let Some((size, rank)) = number_after(start, "_world_size_").zip(rank.parse().ok()) {
            sets.entry((start, size)).or_default().push(rank);
        }
    }
    sets.into_iter().find_map(|((start, size), mut ranks)| {
        ranks.sort_unstable();
        (0..size).find(|rank| ranks.binary_search(rank).is_err()).map(|rank| format!("{start}_rank_{rank}.pt"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &[&str]) -> Progress {
        let mut progress = Progress::default();
        for line in lines {
            Verl.read_line(&format!("\x1b[36m(TaskRunner pid=426)\x1b[0m {line}"), &mut progress);
        }
        progress
    }

    #[test]
    fn a_step_line_ends_its_save_and_a_validation_is_no_step() {
        let start = ["Total training steps: 9", "Setting global step to 2", "step:2 - val-core/gsm8k/acc/mean@1:0.25"];
        let progress = read(&start);
        assert_eq!((progress.first_step, progress.step, progress.target), (Some(2), None, Some(9)));
        let saving = [&start[..], &["local_global_step_folder: /c/global_step_3"]].concat();
        assert_eq!(read(&saving).saving, Some(3));
        let step =
            "step:3 - actor/pg_loss:np.float64(-0.25) - val-core/openai/gsm8k/acc/mean@1:0.5 - actor/lr:1e-06 - x:nan";
        let progress = read(&[&saving[..], &[step]].concat());
        assert_eq!(
            (progress.step, progress.saving, progress.loss, progress.validation),
            (Some(3), None, Some(-0.25), Some((3, -0.5)))
        );
        assert_eq!(read(&["step:4 - actor/pg_loss:np.float64(nan)"]).loss_line, Some((4, None)));
    }

    #[test]
    fn its_printed_config_says_whether_and_where_it_saves() {
        assert!(read(&["    'save_freq': -1,"]).declared.saves_nothing);
        assert!(read(&["    'test_freq': 5,"]).declared.evaluates_unannounced);
        assert_eq!(read(&["    'resume_mode': 'disable',"]).began_at(12), Some(0));
        let declared =
            read(&["  'default_local_dir': '/c d',", "  'max_actor_ckpt_to_keep': 2,", "  'save_freq': 20,"]).declared;
        assert_eq!(
            (declared.save_dir.as_deref(), declared.save_interval, declared.saves_nothing),
            (Some("/c d"), Some(20), false)
        );
        assert!(declared.own_retention.is_some());
    }

    #[test]
    fn the_line_wins_over_the_yaml() {
        let advice = |args: &str| {
            let config =
                format!("name = 'n'\n[job]\nframework = 'verl'\ncommand = {:?}", args.split(' ').collect::<Vec<_>>());
            let read = |name: &str| {
                (name == "/c/demo.yaml").then(|| "trainer:\n  save_freq: 5\n  default_local_dir: /c".to_owned())
            };
            Verl.advise(&crate::config::parse(&config, &[]).unwrap(), &read).join("\n")
        };
        assert_eq!(advice("ppo --config-path=/c --config-name=demo.yaml"), "");
        assert!(
            advice("ppo --config-path=/c --config-name=demo trainer.save_freq=-1").starts_with("the job would never")
        );
        assert!(advice("ppo").starts_with("unless") && advice("ppo").contains("default_local_dir"));
        assert!(advice("ppo trainer.resume_mode=disable").contains("would not resume"));
    }

    #[test]
    fn every_rank_of_fsdp_must_have_written() {
        let names = [
            "actor/model_world_size_2_rank_0.pt",
            "actor/model_world_size_2_rank_1.pt",
            "actor/optim_world_size_2_rank_1.pt",
        ];
        assert_eq!(
            (missing_rank(&names[..2]), missing_rank(&names)),
            (None, Some("actor/optim_world_size_2_rank_0.pt".into()))
        );
        assert_eq!(missing_rank(&["actor/dist_ckpt/__0_0.distcp"]).unwrap(), "actor/dist_ckpt/.metadata");
    }
}
