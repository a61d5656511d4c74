//! Tests how `data at-step` finds rows, chooses attempts and reports what it cannot know.
//!
//! The scripted trainer reads no data, so these tests write the probe's record and Megatron's index files themselves.
//! Every sequence has five tokens, and is one sample. `real/at_step.rs` tests the probe's record of real jobs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::tokenize::{gzip, parquet};
use super::*;

/// Creates a project that tokenizes the folder `corpus`, and skips bad rows.
fn with_corpus() -> Project {
    let project = Project::scripted(Process, &["--steps=3"]);
    project.write_byte_tokenizer();
    project.set("[data]\nsources = ['corpus']\ntokenizer = 'tokenizer'\nskip_bad_rows = true");
    project
}

/// Writes an array of int64 that has `values` from position `start` on. The part before that takes no space.
fn write_array(project: &Project, name: &str, start: u64, values: impl IntoIterator<Item = u64>) {
    let bytes: Vec<u8> = values.into_iter().flat_map(u64::to_le_bytes).collect();
    let length = start + bytes.len() as u64 / 8;
    let header = format!("{:117}\n", format!("{{'descr': '<i8', 'fortran_order': False, 'shape': ({length},), }}"));
    project.write(name, [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes()].concat());
    File::options().write(true).open(project.dir.join(name)).unwrap().write_all_at(&bytes, 128 + 8 * start).unwrap();
}

/// Indexes a dataset so that its sequences are its samples, in order, and describes it as the probe does.
fn dataset(project: &Project, prefix: &str) -> Value {
    let prefix = project.dir.join(prefix);
    let sizes = ["bin", "idx"].map(|end| fs::metadata(format!("{}.{end}", prefix.display())).unwrap().len());
    let (index, samples) = (format!("cache/{}", prefix.file_name().unwrap().display()), sizes[0] / 10);
    write_array(project, &format!("{index}-document_index.npy"), 0, (0..samples).chain([0]));
    write_array(project, &format!("{index}-sample_index.npy"), 0, (0..=samples).flat_map(|sample| [sample, 0]));
    write_array(project, &format!("{index}-shuffle_index.npy"), 0, 0..samples);
    json!({ "prefix": prefix, "sizes": sizes, "index": project.dir.join(index) })
}

/// Returns the probe's record of a job that reads one dataset, in 1,000 steps of `size` samples.
fn record_of(project: &Project, prefix: &str, first_step: u64, size: u64) -> Value {
    let data = json!({
        "datasets": [dataset(project, prefix)], "blend": null, "first_sample": (first_step - 1) * size,
        "batches": [{ "steps": 1000, "size": size }], "sequence_length": 5, "extra_tokens": 0, "tokenizer": null,
    });
    json!({ "format": 1, "first_step": first_step, "order": { "data": data } })
}

fn record_file(project: &Project, attempt: u32) -> PathBuf {
    project.glob(&format!(".runtime/trainctl/attempts/{attempt}-*/node0/job.log"))[0].with_file_name("datasets.jsonl")
}

fn write_record(project: &Project, attempt: u32, record: &Value) {
    fs::write(record_file(project, attempt), format!("{record}\n")).unwrap();
}

/// Makes the first attempt's first step read the whole of the manifest's dataset at `position`.
fn read_whole_shard(project: &Project, position: usize) {
    let shard = &project.manifest()[position];
    let samples = shard["tokens"].as_u64().unwrap() / 5;
    write_record(project, 1, &record_of(project, shard["prefix"].as_str().unwrap(), 1, samples));
}

/// Runs the command, and returns these fields of each entry as one string, with paths relative to the project.
fn listed(project: &Project, arguments: &str, fields: &[&str]) -> Vec<String> {
    let entries = project.ok(&format!("data at-step --json {arguments}")).json();
    let word = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let line = |entry: &Value| fields.iter().map(|field| word(&entry[field])).collect::<Vec<_>>().join(" ");
    let shorten = |line: String| line.replace(&format!("{}/", project.dir.display()), "").replace("<|end|>", "$");
    entries.as_array().unwrap().iter().map(line).map(shorten).collect()
}

#[test]
fn rows_are_the_files_own_despite_bad_blank_and_empty_ones() {
    let project = with_corpus();
    let lines = "{\"text\": \"one.\"}\n\n{\"text\": null}\n{\"text\": \"\"}\n{\"text\": [\"list \", \"end.\"]}\r\n\
                 not json\n{\"text\": \"last\"}";
    project.write("corpus/a.jsonl", lines);
    project.write("corpus/b.jsonl.gz", gzip(("\n".repeat(3 << 20) + "{\"text\": \"gzip\"}").as_bytes()));
    project.write("corpus/c.jsonl.zst", zstd::encode_all(&b"{}\n{\"text\": \"zstd\"}"[..], 0).unwrap());
    project.write("corpus/d.parquet", parquet(&[Some("pq 1"), None, Some(""), Some("pq 4")]));
    project.ok("start --foreground");
    let rows = |position| {
        read_whole_shard(&project, position);
        listed(&project, "1", &["source", "row", "document", "offset", "text", "excerpt"])
    };
    let expected = [
        "corpus/a.jsonl 1 0 0 one.$ one.$",
        "corpus/a.jsonl 5 2 0 list end.$ list ",
        "corpus/a.jsonl 5 2 5 list end.$ end.$",
        "corpus/a.jsonl 7 3 0 last$ last$",
        "corpus/b.jsonl.gz 3145729 0 0 gzip$ gzip$",
        "corpus/c.jsonl.zst 2 0 0 zstd$ zstd$",
        "corpus/d.parquet 1 0 0 pq 1$ pq 1$",
        "corpus/d.parquet 4 2 0 pq 4$ pq 4$",
    ];
    assert_eq!((0..4).flat_map(rows).collect::<Vec<_>>(), expected);
}

#[test]
fn a_shard_of_several_files_and_one_category_names_each_documents_file() {
    let project = with_corpus();
    for file in 0..130 {
        let (code, web) = (format!("c{file:03}"), format!("w{file:03}"));
        project.write_rows(&format!("corpus/{file:03}.jsonl"), &[(&code, "code"), (&web, "web")]);
    }
    project.set("data.category_column = 'category'").ok("start --foreground");
    read_whole_shard(&project, 3);
    let expected = [3, 4, 5].map(|file| format!("web corpus/00{file}.jsonl 2 w00{file}$"));
    assert_eq!(listed(&project, "1", &["category", "source", "row", "text"]), expected);
}

#[test]
fn an_edited_source_is_called_out_until_it_is_prepared_again() {
    let project = with_corpus();
    project.write_rows("corpus/a.jsonl", &[("text", "")]);
    project.ok("start --foreground");
    read_whole_shard(&project, 0);
    assert_eq!(project.ok("data at-step 1").stderr, "");
    // The tokens stay the same, and so does the shard.
    project.write("corpus/a.jsonl", format!("\n\n{}", project.read("corpus/a.jsonl")));
    project.ok("data at-step 1").says("a.jsonl has changed since it was tokenized").says("corpus/a.jsonl:1 ");
    project.ok("prepare");
    assert_eq!(project.ok("data at-step 1").says("corpus/a.jsonl:3 ").stderr, "");

    project.write_rows("corpus/a.jsonl", &[("else", "")]);
    project.ok("prepare --clean");
    assert_eq!(project.files_in("prepared/.trainctl/rows").len(), 1);
    project.run("data at-step 1").exits(1).says("has been deleted or moved since the job read it");
}

#[test]
fn data_without_rows_gives_the_prefix_and_the_document() {
    let project = with_corpus();
    project.write_rows("corpus/a.jsonl", &[("old1", "web"), ("old2", "web")]);
    index(&project, "theirs", &["ours"]);
    project.set("[data]\ncategory_column = 'category'\nprefixes = [{ path = 'theirs_text_document', category = 'x' }]");
    project.ok("start --foreground");
    // Without this folder, the output is what trainctl 0.1.0 wrote.
    fs::remove_dir_all(project.dir.join("prepared/.trainctl/rows")).unwrap();
    assert_eq!(project.ok("prepare --json").json()["converted_files"], 0);
    let entries = |position| {
        read_whole_shard(&project, position);
        listed(&project, "1", &["category", "document", "source", "row", "text"])
    };
    let mut entries: Vec<String> = (0..2).flat_map(entries).collect();
    entries.sort();
    assert_eq!(entries, ["web 0 null null old1$", "web 1 null null old2$", "x 0 null null ours$"]);
    project.ok("data at-step 1").says("_text_document document 0");

    let shards = project.files_in("prepared/shards");
    fs::remove_dir_all(project.dir.join("prepared/.trainctl/done")).unwrap();
    project.ok("prepare");
    read_whole_shard(&project, project.manifest().iter().position(|shard| shard["category"] == "web").unwrap());
    assert!(listed(&project, "1", &["row"]) == ["1", "2"] && project.files_in("prepared/shards") == shards);
}

#[test]
fn text_cannot_act_on_the_terminal_and_is_exact_in_json() {
    let project = with_corpus();
    let texts = ["\x1b[2J", "\u{9b}2J", "a\r\nb"];
    project.write_rows("corpus/a.jsonl", &texts.map(|text| (text, "")));
    project.ok("start --foreground");
    read_whole_shard(&project, 0);
    let table = "STEP  TOKENS  CATEGORY  SOURCE            TEXT\n\
                 1     5 of 5  -         corpus/a.jsonl:1  \u{fffd}[2J<|end|>\n\
                 1     5 of 5  -         corpus/a.jsonl:2  \u{fffd}2J<|end|>\n\
                 1     5 of 5  -         corpus/a.jsonl:3  a b<|end|>\n";
    assert_eq!(project.ok("data at-step 1").stdout, table);
    assert!(!project.ok("data at-step 1 --json").stdout.replace('\n', "").contains(char::is_control));
    assert_eq!(listed(&project, "1", &["text"]), texts.map(|text| format!("{text}$")));
}

/// Creates a project with no `[data]` table and two datasets, `a_text_document` and `b_text_document`.
fn with_two_datasets(options: &[&str]) -> Project {
    let project = Project::scripted(Process, options);
    project.write_byte_tokenizer();
    for name in ["a", "b"] {
        let texts: Vec<String> = (1..=9).map(|number| format!("{name} #{number}")).collect();
        index(&project, name, &texts.iter().map(String::as_str).collect::<Vec<_>>());
    }
    project
}

#[test]
fn a_step_that_was_trained_twice_belongs_to_the_attempt_that_was_kept() {
    let project = with_two_datasets(&["--steps=6", "--save-interval=2"]);
    project.ok("start --foreground");
    write_record(&project, 1, &record_of(&project, "a_text_document", 1, 1));
    project.ok("rollback --to 2");
    project.ok("start --foreground -- --steps=3");
    write_record(&project, 2, &record_of(&project, "b_text_document", 3, 1));

    let steps = |steps| listed(&project, &format!("{steps} --tokenizer tokenizer"), &["attempt", "trained", "text"]);
    assert_eq!(steps("2-4"), ["1 true a #2$", "2 true b #3$", "1 true a #4$"]);
    assert_eq!([steps("7"), steps("3 --attempt 1")], [["2 false b #7$"], ["1 true a #3$"]]);
    project
        .ok("data at-step 1-8")
        .says("attempt 1 trained steps 4-6, but the run did not keep that")
        .says("attempt 2 has not logged steps 7-8")
        .says("add --tokenizer");
    project.run("data at-step 2 --attempt 2").exits(2).says("began after step 2");
    project.run("data at-step 2 --attempt 9").exits(2).says("no attempt 9");
    project.ok("rollback --undo");
    assert_eq!(steps("3"), ["1 true a #3$"]);
}

#[test]
fn a_blend_of_billions_is_read_only_where_needed_and_a_huge_range_is_refused() {
    const START: u64 = 5_000_000_000;
    let project = with_two_datasets(&["--steps=3"]);
    project.ok("start --foreground");
    write_array(&project, "cache/blend-dataset_index.npy", START, [1, 0]);
    write_array(&project, "cache/blend-dataset_sample_index.npy", START, [8, 4]);
    let mut record = record_of(&project, "a_text_document", 1, 1);
    let data = &mut record["order"]["data"];
    data["datasets"].as_array_mut().unwrap().push(dataset(&project, "b_text_document"));
    data["blend"] = json!({ "stored": { "index": project.dir.join("cache/blend") } });
    data["batches"] = json!([{ "steps": START / 1000, "size": 1000 }, { "steps": 1, "size": 2 }]);
    data["tokenizer"] = json!(project.dir.join("tokenizer"));
    write_record(&project, 1, &record);
    assert_eq!(listed(&project, "5000001", &["sample", "text"]), ["5000000000 b #9$", "5000000001 a #5$"]);
    project.run("data at-step 5000002").exits(3).says("ends at step 5000001");
    project.run(&format!("data at-step 7-{}", u64::MAX)).exits(2).says("over 100,000 samples; ask for 7-106");
}

#[test]
fn what_cannot_be_known_is_refused_with_the_reason() {
    let project = with_two_datasets(&["--steps=3"]);
    for (steps, fix) in [("0", "count from 1"), ("5-3", "write 3-5"), ("3-", "such as"), ("1e3", "such as")] {
        project.run(&format!("data at-step {steps}")).exits(2).says(fix);
    }
    project.run("data at-step 1").exits(3).says("`trainctl start`");
    project.ok("start --foreground");
    project.run("data at-step 1").exits(3).says("its data was not recorded");

    // A later line holds from its own step on, and one that is still being written is ignored.
    let known = record_of(&project, "a_text_document", 1, 1);
    let unknown = json!({ "format": 1, "first_step": 3, "order": { "untraceable": "the probe's reason" } });
    fs::write(record_file(&project, 1), format!("{known}\n{unknown}\n{{\"form")).unwrap();
    assert_eq!(listed(&project, "1-2", &["document"]), ["0", "1"]);
    assert_eq!(project.run("data at-step 1-3").exits(3).says("step 3 in attempt 1: the probe's reason").stdout, "");
    for (record, problem) in [(json!({ "format": 2 }), "from a newer trainctl"), (json!([]), "is damaged")] {
        write_record(&project, 1, &record);
        project.run("data at-step 1").exits(1).says(problem);
    }

    project.ok("start --foreground --set job.probe=false -- --steps=4");
    project.run("data at-step 4").exits(3).says("job.probe was off");
    let other = Project::scripted(Process, &[]);
    other.set("job = { framework = 'generic', command = ['true'] }").ok("start --foreground");
    other.run("data at-step 1").exits(3).says("job.framework is neither");
}

#[test]
fn a_damaged_or_missing_file_is_named_and_never_causes_a_panic() {
    let (project, mut random) = (with_corpus(), fastrand::Rng::with_seed(1));
    project.write_rows("corpus/a.jsonl", &[("text", ""); 3]);
    project.ok("start --foreground");
    read_whole_shard(&project, 0);
    project.remove("tokenizer/tokenizer.json");
    project.ok("data at-step 1").says("there is no text without --tokenizer").says("corpus/a.jsonl:3");
    let files = ["cache/*.npy", "prepared/shards/*.idx", "prepared/.trainctl/rows/*"].map(|files| project.glob(files));
    for file in files.concat() {
        let whole = fs::read(&file).unwrap();
        fs::write(&file, &whole[..whole.len() - 1]).unwrap();
        project.run("data at-step 1").exits(1).says(file.to_str().unwrap());
        for _ in 0..8 {
            let mut damaged = whole.clone();
            damaged[whole.len() - random.usize(1..=whole.len().min(70))] = random.u8(..);
            fs::write(&file, damaged).unwrap();
            assert!(matches!(project.run("data at-step 1").code, Some(0 | 1)));
        }
        fs::write(&file, whole).unwrap();
    }
    fs::remove_dir_all(project.dir.join("cache")).unwrap();
    project.run("data at-step 1").exits(1).says("document_index.npy is gone");
}

/// The job is a stub of the parts of Bridge that the probe hooks. Its third step reads one sample too many.
#[test]
fn the_probe_admits_a_job_that_it_cannot_follow_and_lets_it_run() {
    let project = with_two_datasets(&[]);
    dataset(&project, "a_text_document");
    for name in ["document", "sample", "shuffle"] {
        let cache = project.dir.join("cache");
        let (written, wanted) =
            (format!("a_text_document-{name}_index.npy"), format!("0-GPTDataset-train-{name}_index.npy"));
        fs::rename(cache.join(written), cache.join(wanted)).unwrap();
    }
    let job = "
import os, sys
from types import SimpleNamespace as Table
from megatron.bridge.training import pretrain
class GPTDataset:
    dataset_path, unique_description_hash, index_split = 'a_text_document', '0', Table(name='train')
    config = Table(path_to_cache='cache', sequence_length=5, add_extra_token_to_sequence=False, tokenizer=None)
    def __len__(self): return 9
class MegatronPretrainingSampler:
    consumed_samples = 0
loader = Table(dataset=GPTDataset(), batch_sampler=MegatronPretrainingSampler())
calculator = Table(update=lambda *_, **__: None, get_current_running_global_batch_size=lambda: 1)
sys.modules.update({
    'numpy': Table(save=None),
    'torch.distributed': Table(get_rank=lambda: int(os.environ['RANK'])),
    'megatron.core.num_microbatches_calculator': Table(_GLOBAL_NUM_MICROBATCHES_CALCULATOR=calculator),
    'megatron.bridge.data.loaders': Table(build_train_valid_test_data_loaders=lambda cfg, train_state: [loader]),
    'megatron.bridge.training.train': Table(update_num_microbatches=lambda consumed_samples: 'updated'),
})
if 'later-version' in sys.argv:
    del GPTDataset.unique_description_hash
pretrain.pretrain(Table(train=Table(train_iters=20)), Table(step=0, consumed_train_samples=0))
";
    let pretrain = "
import sys
def setup(): pass
def pretrain(cfg, state):
    sys.modules['megatron.bridge.data.loaders'].build_train_valid_test_data_loaders(cfg=cfg, train_state=state)
    for consumed in (0, 0, 1, 1, 2, 4, 5):
        assert sys.modules['megatron.bridge.training.train'].update_num_microbatches(consumed) == 'updated'
";
    project.write("trainer.py", job);
    project.write("megatron/bridge/training/pretrain.py", pretrain);
    project.run("start --foreground");
    assert_eq!(project.status()["exit_code"], 0);
    let record = fs::read_to_string(record_file(&project, 1)).unwrap();
    assert_eq!(record.lines().count(), 2, "only one rank may write");
    assert_eq!(listed(&project, "1-2", &["document"]), ["0", "1"]);
    project.run("data at-step 3").exits(3).says("left the batch size's schedule at step 3");
    // The data runs out before the job's last step.
    assert!(record.contains(r#""batches": [{"steps": 9, "size": 1}]"#), "{record}");

    project.run("start --foreground -- later-version");
    assert_eq!(project.status()["exit_code"], 0);
    project.run("data at-step 1 --attempt 2").exits(3).says("does not understand this version of Megatron");
}
