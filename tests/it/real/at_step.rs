//! Tests `data at-step` against the batches that real jobs read.

use serde_json::Value;

use super::*;

/// The tokens of each step's samples, in the order of the global batch.
pub type Batches = BTreeMap<u64, Vec<Vec<u64>>>;

/// Makes a Bridge project train 12 steps, and record its batches.
pub fn recording(project: Project) -> Project {
    let mut config: toml::Table = project.read("trainctl.toml").parse().unwrap();
    let args = config["job"]["args"].as_array_mut().unwrap();
    args.insert(0, "bridge_job".into());
    args.retain(|word| !word.as_str().unwrap().starts_with("train.train_iters="));
    args.push("train.train_iters=12".into());
    project.configure(config).set("prewarm = []\njob = { script = 'record_batches.py', env = { STEP_SLEEP = '0' } }");
    project
}

/// Returns the batches that the model has been given since the last call.
fn take_batches(project: &Project) -> Batches {
    let parse = |line: &String| serde_json::from_str::<Value>(line).unwrap();
    let [first, second] = ["batches.0", "batches.1"].map(|file| {
        let lines: Vec<Value> = project.lines(file).iter().map(parse).collect();
        project.remove(file);
        lines
    });
    let mut batches = Batches::new();
    // The two ranks take turns, one micro-batch at a time.
    for line in first.iter().zip(&second).flat_map(|(first, second)| [first, second]) {
        let samples: Vec<Vec<u64>> = serde_json::from_value(line["samples"].clone()).unwrap();
        batches.entry(line["step"].as_u64().unwrap()).or_default().extend(samples);
    }
    batches
}

/// Rebuilds the batches from the command's output. `tokens_of` returns all tokens of an entry's document.
fn rebuild(entries: &Value, tokens_of: impl Fn(&Value) -> Vec<u64>) -> Batches {
    let mut batches = Batches::new();
    for sample in entries.as_array().unwrap().chunk_by(|a, b| a["sample"] == b["sample"]) {
        let part = |entry: &Value| {
            let document = tokens_of(entry);
            assert_eq!(entry["document_tokens"], document.len());
            document[number(entry, "offset")..][..number(entry, "tokens")].to_vec()
        };
        batches.entry(sample[0]["step"].as_u64().unwrap()).or_default().push(sample.iter().flat_map(part).collect());
    }
    batches
}

fn number(entry: &Value, field: &str) -> usize {
    entry[field].as_u64().unwrap().try_into().unwrap()
}

/// Reads an entry's document from one of the rig's datasets, which have one sequence of uint16 for each document.
fn from_the_dataset(entry: &Value) -> Vec<u64> {
    let read = |extension| fs::read(format!("{}.{extension}", entry["prefix"].as_str().unwrap())).unwrap();
    let (idx, bin) = (read("idx"), read("bin"));
    let length = |bytes: &[u8]| usize::try_from(u32::from_le_bytes(bytes.try_into().unwrap())).unwrap();
    let lengths: Vec<usize> = idx[34..].chunks(4).take(number(entry, "document") + 1).map(length).collect();
    let (own, earlier) = lengths.split_last().unwrap();
    bin.chunks(2).skip(earlier.iter().sum()).take(*own).map(|id| u16::from_le_bytes([id[0], id[1]]).into()).collect()
}

pub fn traced(project: &Project, arguments: &str) -> Batches {
    rebuild(&project.ok(&format!("data at-step --json {arguments}")).json(), from_the_dataset)
}

fn sizes(batches: &Batches) -> Vec<usize> {
    batches.values().map(Vec::len).collect()
}

#[test]
fn slow_docker_the_source_rows_of_each_step_are_what_the_model_read() {
    let project = recording(data::bridge_on_parquet(bridge(Docker, "训练 run")));
    // The job sees its index cache at another path than the host does.
    project.write("indexes/.keep", "");
    project.set(&format!("docker.mounts = ['/usr:ro', '{}:ro', 'indexes:/indexes']", python_env()));
    project.ok("start --foreground -- dataset.path_to_cache=/indexes");

    let from_the_source = |entry: &Value| {
        let n = number(entry, "row") - 1;
        let text = format!("{n} and {} make {}. ", n + 1, 2 * n + 1).repeat(3);
        assert_eq!(entry["source"], project.dir.join("corpus.parquet").to_str().unwrap());
        assert_eq!(entry["category"], ["web", "math"][n % 2]);
        assert_eq!(entry["text"], format!("{text}<|end|>"));
        text.bytes().map(u64::from).chain([256]).collect()
    };
    let read = take_batches(&project);
    assert_eq!(sizes(&read), [4; 12]);
    assert_eq!(rebuild(&project.ok("data at-step 1-12 --json").json(), from_the_source), read);
    // Without `[data]`, the text would come from this tokenizer.
    let record = fs::read(&project.glob(".runtime/trainctl/attempts/*/node0/datasets.jsonl")[0]).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    assert_eq!(record["order"]["data"]["tokenizer"], project.dir.join("tokenizer").to_str().unwrap());
    project.run("data at-step 13").exits(3).says("ends at step 12");
}

#[test]
fn slow_each_step_is_traced_in_the_blend_of_the_attempt_that_was_kept() {
    let project = recording(bridge(Process, "run"));
    project.ok("start --foreground -- checkpoint.save_interval=6 logger.log_interval=5");
    let first = take_batches(&project);
    project.ok("rollback --to 6");
    // This blend has no weights, and shares the cache folder with the first.
    let second_blend = "dataset.data_path=[data/b_text_document,data/a_text_document]";
    project.ok(&format!("start --foreground -- {second_blend}"));
    let second = take_batches(&project);
    assert!(second.len() == 6 && second[&7] != first[&7]);
    assert_eq!(traced(&project, "1-12 --attempt 1"), first);
    assert_eq!(traced(&project, "1-12"), first.clone().into_iter().chain(second).collect());
}

#[test]
fn slow_on_bridge_0_2_with_a_ramp_and_a_blend_index_that_is_not_stored() {
    let project = recording(bridge_0_2::project(Process));
    let ramp = "train.global_batch_size=12 train.rampup_batch_size=[4,4,36] logger.log_interval=5";
    project.ok(&format!("start --foreground -- {ramp} dataset.path_to_cache=null"));
    let read = take_batches(&project);
    assert_eq!(sizes(&read), [4, 4, 4, 4, 4, 8, 8, 12, 12, 12, 12, 12]);
    assert!(!project.exists("cache"));
    assert_eq!(traced(&project, "1-12"), read);
}

#[test]
fn slow_on_bridge_0_5_1_with_one_prefix_a_live_job_reads_what_was_foretold() {
    let project = recording(old_bridge(bridge(Process, "run")));
    let overrides = "dataset.data_path=[data/a_text_document] train.iterations_to_skip=[9]";
    project.ok(&format!("start --set job.env.STEP_SLEEP=1 -- {overrides}"));
    project.until_step(1);
    let ahead = project.ok("data at-step 1-12 --json").says("has not logged").json();
    let entries = ahead.as_array().unwrap();
    assert!(entries[0]["trained"] == true && entries.last().unwrap()["trained"] == false);
    project.ok("wait");
    let mut foretold = rebuild(&ahead, from_the_dataset);
    foretold.remove(&9);
    assert_eq!(foretold, take_batches(&project));
}

#[test]
fn slow_on_megatron_lm_across_a_change_of_batch_size() {
    let project = recording(megatron_lm(Process, "torch_dist"));
    project.write("megatron_lm_job.py", project.read("megatron_lm_job.py").replace("--global-batch-size 4", ""));
    // Megatron-LM sizes a blend for the first batch size only. A single prefix has a whole epoch, which is enough.
    project.configure(toml! {
        [job]
        args = [
            "megatron_lm_job", ".", "--save=ckpt", "--load=ckpt", "--save-interval=1000", "--log-interval=5",
            "--exit-signal-handler", "--exit-signal=SIGINT", "--train-iters=12", "--data-path=data/a_text_document",
            "--step-batch-size-schedule=0:4 640:8",
        ]
    });
    // The schedule counts tokens. The job saves and exits where the size changes.
    project.run("start --foreground");
    assert_eq!(project.status()["checkpoint_step"], 5);
    let mut read = take_batches(&project);
    let foretold = traced(&project, "1-12");
    project.ok("start --foreground");
    read.extend(take_batches(&project));
    assert_eq!(sizes(&read), [4, 4, 4, 4, 4, 8, 8, 8, 8, 8, 8, 8]);
    assert_eq!(traced(&project, "1-12"), read);
    assert_eq!(foretold, read);
}

#[test]
fn slow_the_cyclic_loader_and_mock_data_are_refused_and_train_as_usual() {
    let mock = "dataset.data_path=null dataset.blend=null";
    for (overrides, reason) in [("dataset.dataloader_type=cyclic", "is `cyclic`"), (mock, "mock data")] {
        let project = recording(bridge(Process, "run"));
        project.ok(&format!("start --foreground -- {overrides}")).says("finished at step 12");
        project.run("data at-step 3").exits(3).says(reason);
    }
}
