//! Tests a change of the mix against the batches that real jobs read.
//!
//! Each category is written in an alphabet of its own, and in random letters. So a sample shows its category, and two
//! samples are equal only if the job has read the same tokens twice.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::at_step::{self, Batches};
use super::*;

type Sample = Vec<u64>;

const WEB: RangeInclusive<u8> = b'a'..=b'z';
const MATH: RangeInclusive<u8> = b'0'..=b'9';
const CODE: RangeInclusive<u8> = b'A'..=b'Z';
const SEQUENCE_LENGTH: usize = 32;

/// Writes documents that make up exactly `samples` samples, with two tokens to spare.
fn write_source(project: &Project, file: &str, category: &str, alphabet: RangeInclusive<u8>, samples: usize) {
    let mut random = fastrand::Rng::with_seed(file.bytes().map(u64::from).sum());
    let mut text = |tokens: usize| (1..tokens).map(|_| char::from(random.u8(alphabet.clone()))).collect::<String>();
    let mut texts: Vec<String> = (0..samples / 5).flat_map(|_| [text(70), text(90)]).collect();
    texts.push(text(2));
    project.write_rows(file, &texts.iter().map(|text| (text.as_str(), category)).collect::<Vec<_>>());
}

/// Makes a job of 40 steps of 4 samples, which saves every 10 steps and reads 70% web and 30% math.
fn mixing(project: Project) -> Project {
    let project = if project.read("trainctl.toml").contains("megatron_lm_job.py") {
        let config = project.read("trainctl.toml").replace("megatron_lm_job.py", "record_batches.py");
        let mut config: toml::Table = config.parse().unwrap();
        let args = config["job"]["args"].as_array_mut().unwrap();
        args.insert(0, "megatron_lm_job".into());
        args.push("--save-interval=10".into());
        project.configure(config);
        project
    } else {
        let project = at_step::recording(project);
        let config = project.read("trainctl.toml").replace("train_iters=12", "train_iters=40");
        project.write("trainctl.toml", config.replace("save_interval=1000", "save_interval=10"));
        project
    };
    write_source(&project, "corpus/web.jsonl", "web", WEB, 150);
    write_source(&project, "corpus/math.jsonl", "math", MATH, 120);
    project.set("prewarm = []\ndata.sources = ['corpus']").restart_at_once();
    project
}

/// Returns the batches that have been read since the last call. A step that was repeated must have had the same.
fn take_batches(project: &Project) -> Batches {
    let mut batches = Batches::new();
    for file in ["batches.0", "batches.1"] {
        let mut of_rank = Batches::new();
        for line in project.lines(file) {
            let line: Value = serde_json::from_str(&line).unwrap();
            let samples: Vec<Sample> = serde_json::from_value(line["samples"].clone()).unwrap();
            assert_eq!(*of_rank.entry(line["step"].as_u64().unwrap()).or_insert(samples.clone()), samples, "{line}");
        }
        of_rank.into_iter().for_each(|(step, samples)| batches.entry(step).or_default().extend(samples));
        project.remove(file);
    }
    batches
}

/// The batches of a run that has followed `earlier` up to the first step of `later`.
fn joined(earlier: &Batches, later: &Batches) -> Batches {
    let first = later.keys().next().unwrap();
    earlier.range(..first).chain(later).map(|(step, samples)| (*step, samples.clone())).collect()
}

/// The samples of one category, in the order in which they were read.
fn of_category(batches: &Batches, alphabet: RangeInclusive<u8>) -> Vec<Sample> {
    let has_letter =
        |sample: &&Sample| sample.iter().any(|id| u8::try_from(*id).is_ok_and(|id| alphabet.contains(&id)));
    batches.values().flatten().filter(has_letter).cloned().collect()
}

fn repeats(samples: &[Sample]) -> usize {
    samples.len() - BTreeSet::from_iter(samples).len()
}

fn learning_rates(project: &Project) -> Losses {
    let line = regex::Regex::new(r"iteration +(\d+)/ *\d+ \| (consumed samples: +\d+).*?(learning rate: \S+)").unwrap();
    let log = project.ok("logs").stdout;
    line.captures_iter(&log).map(|found| (found[1].parse().unwrap(), format!("{} {}", &found[2], &found[3]))).collect()
}

/// Checks that `status` gives each category the tokens that the job has really read.
#[track_caller]
fn assert_status_counts(project: &Project, config: &str, batches: &Batches) {
    let status = project.ok(&format!("status --json -c {config}")).json();
    for (name, alphabet, size) in [("web", WEB, 150.0), ("math", MATH, 120.0)] {
        let category = status["categories"].as_array().unwrap().iter().find(|entry| entry["category"] == name).unwrap();
        let read = of_category(batches, alphabet).len() as f64;
        let samples = category["tokens"].as_f64().unwrap() / SEQUENCE_LENGTH as f64;
        let epochs = category["epochs"].as_f64().unwrap();
        assert!((samples - read).abs() <= 1.0 && (epochs - read / size).abs() < 0.01, "{read} of {category}");
    }
}

/// Trains to the end, goes back to step 10, and continues with another mix and a small new category. Returns the
/// batches of the run that results.
fn goes_on_with_unread_data(project: &Project, original: &Batches) -> Batches {
    let rates = learning_rates(project);
    project.ok("rollback --to 10");
    write_source(project, "corpus/code.jsonl", "code", CODE, 10);
    project.set("data = { on_change = 'continue', mix = { web = 20, math = 60, code = 20 } }");
    project.ok("start --foreground").says("each category will go on").says("finished at step 40");
    let continued = take_batches(project);
    assert_eq!(at_step::traced(project, "11-40"), continued);
    let last_rates = learning_rates(project);
    assert!(last_rates.len() >= 20 && last_rates.iter().all(|(step, rate)| rates[step] == *rate));

    let run = joined(original, &continued);
    let [web, math, code] = [WEB, MATH, CODE].map(|alphabet| of_category(&run, alphabet));
    assert_eq!([web.len(), math.len(), code.len()], [28 + 24, 12 + 72, 24]);
    assert!(of_category(original, WEB).starts_with(&web) && math.starts_with(&of_category(original, MATH)));
    // The small category is repeated only once all of it has been read.
    assert_eq!([repeats(&web), repeats(&math), repeats(&code[..10]), repeats(&code)], [0, 0, 0, 14]);
    assert_status_counts(project, "trainctl.toml", &run);
    run
}

fn trained(project: Project) -> (Project, Batches) {
    let project = mixing(project);
    project.ok("start --foreground");
    let batches = take_batches(&project);
    (project, batches)
}

#[test]
fn slow_docker_a_new_mix_goes_on_with_unread_data_across_a_crash_and_two_forks() {
    let (project, original) = trained(data::bridge_on_parquet(bridge(Docker, "训练 run")));
    let project = with_env(project, "NAN_ONCE_AT", "25");
    let run = goes_on_with_unread_data(&project, &original);
    assert_eq!(project.status()["attempt"], 3);
    project.until_at_rest();

    // Math has 60 unread samples at step 30, and the fork reads 40 of them.
    project.ok("fork --from 30 --name anneal --set data.mix.web=0 --set data.mix.code=0");
    project.ok("start --foreground -c anneal.toml");
    let anneal = joined(&run, &take_batches(&project));
    let math = of_category(&anneal, MATH);
    assert!(math.len() == 100 && repeats(&math) == 0 && math.starts_with(&of_category(&run, MATH)));
    assert_status_counts(&project, "anneal.toml", &anneal);

    // A stage counts its steps from 0. Its 160 samples take web through the end of its first epoch.
    project.ok("fork --from 40 --name stage --weights-only --set data.mix.math=0 --set data.mix.code=0");
    project.ok("start --foreground -c stage.toml");
    let web = [of_category(&run, WEB), of_category(&take_batches(&project), WEB)].concat();
    assert_eq!([web.len(), repeats(&web[..150]), repeats(&web)], [212, 0, 62]);
}

#[test]
fn slow_without_the_key_the_warning_has_the_tokens_that_are_really_repeated_and_skipped() {
    let (project, original) = trained(data::bridge_on_parquet(bridge(Process, "run")));
    project.ok("rollback --to 10");
    let started = project.set("data.mix = { web = 30, math = 70 }").ok("start --foreground");
    let run = joined(&original, &take_batches(&project));
    let math = of_category(&run, MATH);
    let skipped = of_category(&original, MATH).into_iter().filter(|sample| !math.contains(sample)).count();
    let [repeated, skipped] = [repeats(&of_category(&run, WEB)), skipped].map(|samples| samples * SEQUENCE_LENGTH);
    assert!(repeated > 0 && skipped > 0);
    started.says(&format!("repeat about {repeated} tokens and skip about {skipped}."));
    assert_status_counts(&project, "trainctl.toml", &run);
}

#[test]
fn slow_a_restart_with_a_new_source_and_then_a_longer_run_repeat_nothing() {
    let project = mixing(data::bridge_on_parquet(bridge(Process, "run")));
    project.set("data = { on_change = 'continue', holdout = '2%' }\njob.env.STEP_SLEEP = '1.5'");
    project.ok("start");
    project.until_step(4);
    write_source(&project, "corpus/web-2.jsonl", "web", WEB, 50);
    project.set("job.env.STEP_SLEEP = '0'").ok("restart").says("each category will go on");
    project.ok("wait");
    // Megatron would now shuffle the first web file for two epochs.
    project.set("data.mix = { web = 60, math = 40 }").ok("start --foreground -- train.train_iters=70");
    let run = take_batches(&project);
    let [web, math] = [WEB, MATH].map(|alphabet| of_category(&run, alphabet));
    assert_eq!([web.len() + math.len(), repeats(&web), repeats(&math)], [280, 0, 0]);
    let traced = project.ok("data at-step 41-70 --json").json();
    for entry in traced.as_array().unwrap().iter().filter(|entry| entry["text"].as_str().unwrap().len() > 60) {
        let row =
            &project.lines(entry["source"].as_str().unwrap())[entry["row"].to_string().parse::<usize>().unwrap() - 1];
        assert!(row.contains(&entry["text"].as_str().unwrap()[..60]), "{entry}");
    }
}

#[test]
fn slow_the_same_on_bridge_0_5_1() {
    let (project, original) = trained(data::bridge_on_parquet(old_bridge(bridge(Process, "run"))));
    goes_on_with_unread_data(&project, &original);
}

#[test]
fn slow_the_same_on_bridge_0_2() {
    let (project, original) = trained(data::bridge_on_parquet(bridge_0_2::project(Process)));
    goes_on_with_unread_data(&project, &original);
}

#[test]
fn slow_the_same_on_megatron_lm() {
    let (project, original) = trained(data::megatron_lm_on_parquet());
    goes_on_with_unread_data(&project, &original);
}

#[test]
fn slow_the_same_on_two_docker_hosts_as_root() {
    let (project, original) = trained(data::bridge_on_parquet(bridge(Runtime::Hosts, "run")));
    goes_on_with_unread_data(&project, &original);
}

#[test]
fn slow_the_same_when_torchrun_restarts_the_ranks_and_the_run_then_goes_back() {
    let (project, original) = trained(data::bridge_on_parquet(bridge(Process, "run")));
    project.set("job = { torchrun_args = ['--max-restarts=1'], env = { NAN_ONCE_AT = '35' } }");
    // Restarted ranks can hang on the keys that the first ones left in torchrun's own store.
    project.set("job.env.TORCH_DISABLE_SHARE_RDZV_TCP_STORE = '1'");
    let run = goes_on_with_unread_data(&project, &original);
    assert_eq!(project.status()["attempt"], 2);
    project.ok("rollback --to 20");
    project.ok("start --foreground");
    assert_eq!(take_batches(&project), run.clone().split_off(&21));
}
