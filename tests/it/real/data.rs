//! Tests data preparation against real tokenizers, Megatron's own builder and index cache, and Hugging Face `datasets`.

use super::*;

on_each_runtime!(slow_two_ranks_load_a_prewarmed_dataset_without_converting);

fn tokenizers() -> String {
    format!("{}-tokenizers", python_env())
}

#[track_caller]
fn run_python(project: &Project, arguments: &[&str]) -> Outcome {
    let mut command = project.shell(python());
    command.args(arguments);
    Running::spawn(command).finish().exits(0)
}

fn same_bytes_as_megatrons_builder(names: &[&str]) {
    let project = Project::empty(Process, "run");
    project.copy_in("tests/rig");
    run_python(&project, &["reference_data.py", "documents", "."]);
    run_python(&project, &[&["reference_data.py", "build", "edge.jsonl,lists.jsonl", &tokenizers()], names].concat());
    let others = fs::read_dir(project.dir.join("same"))
        .unwrap()
        .map(|file| format!("same/{}", file.unwrap().file_name().display()));
    let mut cases: Vec<(&str, String, &str)> = others.map(|file| (names[0], file, "edge")).collect();
    for name in names {
        cases.extend(
            [("edge.jsonl", "edge"), ("lists.jsonl", "lists"), ("lists.parquet", "lists")]
                .map(|(file, rows)| (*name, file.to_owned(), rows)),
        );
    }
    assert_eq!(cases.len(), 9 + 3 * names.len());
    for (name, file, rows) in cases {
        // The end tokens of these two are only defaults of their Python classes, so they have to be named here.
        let eod = match name {
            "wordpiece" => " --eod-token [SEP]",
            "roberta" => " --eod-token </s>",
            _ => "",
        };
        let tokenizer = format!("--tokenizer-type HuggingFaceTokenizer --tokenizer-model {}/{name}{eod}", tokenizers());
        project.ok(&format!(
            "data tokenize --input {file} --output-prefix ours {tokenizer} --json-keys text --append-eod --workers 2"
        ));
        for extension in ["bin", "idx"] {
            let read =
                |prefix: &str| fs::read(project.dir.join(format!("{prefix}_text_document.{extension}"))).unwrap();
            assert!(read("ours") == read(&format!("{rows}-{name}")), "the .{extension} of {file} differs with {name}");
        }
    }
}

#[test]
fn slow_the_bytes_are_those_of_megatrons_builder() {
    same_bytes_as_megatrons_builder(&["gpt2", "bos", "large"]);
}

#[test]
fn slow_the_bytes_are_the_same_with_nfc_and_with_wordpiece() {
    same_bytes_as_megatrons_builder(&["large-nfc", "wordpiece"]);
}

#[test]
fn slow_the_bytes_are_the_same_with_roberta_and_with_metaspace_on_the_fast_path() {
    let names = ["roberta", "metaspace-first", "metaspace-always"];
    same_bytes_as_megatrons_builder(&names);
    let project = Project::empty(Process, "run");
    project.write_rows("rows.jsonl", &[("some text", "")]);
    let tokenize = |name: &str, options: &str| {
        project.run(&format!(
            "data tokenize --input rows.jsonl --output-prefix x --tokenizer {}/{name} {options}",
            tokenizers()
        ))
    };
    for name in names {
        assert_eq!(tokenize(name, "--json").json()["engine"], "fastokens", "{name}");
    }
    assert_eq!(tokenize("wordpiece", "--json").says("many times slower").json()["engine"], "tokenizers");
    tokenize("roberta", "--append-eod").exits(1).says("it has </s>");
}

#[test]
fn slow_docker_a_tokenizer_that_transformers_changes_is_pointed_out() {
    let project = bridge_on_parquet(bridge(Docker, "run"));
    project.write_rows("numbers.jsonl", &[("no digits", "web"), ("in  2024,  or 1 2   3", "math")]);
    let prepare = |tokenizer: &str| {
        project.set(&format!("data.sources = ['numbers.jsonl']\ndata.tokenizer = '{tokenizer}'")).ok("prepare")
    };
    let is_silent = |outcome: Outcome| {
        let printed = outcome.says("converted").stderr;
        !printed.contains("other token ids") && !printed.contains("not compared")
    };
    assert!(is_silent(prepare(&format!("{}/gpt2", tokenizers()))));
    let smollm2 = format!("{}/smollm2", tokenizers());
    prepare(&smollm2).says("other token ids for 1 of 11 sampled documents, such as numbers.jsonl, line 2");
    assert!(!project.exists(".runtime") && !project.exists("ckpt"));

    // The warning's remedy.
    let save =
        format!("import transformers as t; t.AutoTokenizer.from_pretrained('{smollm2}').save_pretrained('saved')");
    run_python(&project, &["-c", &save]);
    assert!(is_silent(prepare("saved")));
}

#[test]
fn slow_what_datasets_pandas_and_pyarrow_save_is_read_and_a_changed_page_is_refused() {
    let project = Project::empty(Process, "run");
    project.write_byte_tokenizer();
    let script = r#"import datasets, pandas, pyarrow as pa, pyarrow.feather, pyarrow.parquet as pq
rows = {"text": ["one", 'a,"b"\nc', "中"], "meta": [{"lang": "en"}] * 3}
splits = {"train": datasets.Dataset.from_dict(rows), "test": datasets.Dataset.from_dict(rows).select([0])}
datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2, "test": 1})
datasets.load_from_disk("saved")["train"].map(lambda row: {"n": 1})
pandas.DataFrame(rows).to_csv("pandas.csv")
pyarrow.feather.write_feather(pa.table(rows), "lz4.feather")
pq.write_to_dataset(pa.table({"text": rows["text"], "lang": ["en/us"] * 3}), "hive", partition_cols=["lang"])
pq.write_table(pa.table(rows), "good.parquet", compression="none", write_page_checksum=True)
open("changed.parquet", "wb").write(open("good.parquet", "rb").read().replace(b"one", b"onf", 1))"#;
    run_python(&project, &["-c", script]);
    assert_eq!(project.glob("saved/train/cache-*.arrow").len(), 1);
    let tokenize = |input| {
        project.run(&format!("data tokenize --tokenizer tokenizer --append-eod --output-prefix x --input {input}"))
    };
    for input in ["saved", "pandas.csv", "lz4.feather", "hive", "good.parquet"] {
        assert!(!tokenize(input).exits(0).stderr.contains(".json"));
        assert_eq!(project.text_of("x_text_document"), "one$a,\"b\"\nc$中$", "{input}");
    }
    tokenize("changed.parquet").exits(1).says("checksum");
    let data = "sources = ['hive']\ntokenizer = 'tokenizer'\ncategory_column = 'lang'";
    project.write("trainctl.toml", format!("name = 'hive'\njob.script = 'a.py'\n[data]\n{data}"));
    assert_eq!(project.ok("prepare --json").json()["categories"][0]["category"], "en/us");
}

#[test]
fn slow_data_of_another_tokenizer_is_noticed() {
    let project = Project::empty(Process, "run");
    project.write_rows("rows.jsonl", &[(include_str!("data.rs"), "")]);
    let inspect = |made_with: &str, read_with: &str| {
        project.ok(&format!(
            "data tokenize --input rows.jsonl --output-prefix x --tokenizer-model {}/{made_with}",
            tokenizers()
        ));
        project.run(&format!("data inspect x_text_document --tokenizer {}/{read_with}", tokenizers()))
    };
    assert!(!inspect("large", "large").exits(0).stderr.contains("warning"));
    inspect("large", "gpt2").exits(1).says("the tokenizer has 50257");
    inspect("gpt2", "large").exits(1).says("too narrow");
    inspect("wordpiece", "gpt2").exits(0).says("seems to come from another tokenizer");
}

/// Adds parquet data in two categories, a held-out file, and the index prewarm.
fn with_parquet(project: Project, args: &[&str]) -> Project {
    project.write_byte_tokenizer();
    let table =
        "{'text': [f'{n} and {n + 1} make {2 * n + 1}. ' * 3 for n in range(400)], 'category': ['web', 'math'] * 200}";
    run_python(
        &project,
        &[
            "-c",
            &format!("import pyarrow as a, pyarrow.parquet as q; q.write_table(a.table({table}), 'corpus.parquet')"),
        ],
    );
    project.write_rows("heldout.jsonl", &[("held out. ".repeat(40).as_str(), ""); 9]);
    let mut config: toml::Table = project.read("trainctl.toml").parse().unwrap();
    config["job"]["args"].as_array_mut().unwrap().extend(args.iter().map(|word| (*word).into()));
    project.configure(config).set(
        "job.env.STEP_SLEEP = '0'\nprewarm = [{ kind = 'megatron-index' }]\n[data]\nsources = ['corpus.parquet']\n\
         validation = ['heldout.jsonl']\ntokenizer = 'tokenizer'\ncategory_column = 'category'\nmix = { web = 70, math = 30 }",
    );
    project
}

pub fn bridge_on_parquet(project: Project) -> Project {
    let shipped: toml::Table = include_str!("../../../configs/moe-2b-8xh200.toml").parse().unwrap();
    let shipped = shipped["job"]["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    let own = [
        "tokenizer.tokenizer_type=HuggingFaceTokenizer",
        "tokenizer.tokenizer_model=tokenizer",
        "model.vocab_size=384",
        "train.eval_iters=2",
    ];
    with_parquet(project, &shipped.chain(own).collect::<Vec<_>>())
}

/// Lists the index cache with modification times, which reveal a rewrite even if the contents are the same.
fn index_files(project: &Project) -> Vec<(std::path::PathBuf, std::time::SystemTime)> {
    let modified = |file: std::path::PathBuf| (file.clone(), file.metadata().unwrap().modified().unwrap());
    project.files_in("prepared/index-cache").into_keys().map(modified).collect()
}

fn trains_with_the_ranks_building_no_index(project: &Project) {
    project.ok("start").says("converted 2 files").says("of them new");
    let prewarmed = index_files(project);
    assert!(prewarmed.len() >= 15 && losses(&project.ok("logs").stdout).is_empty(), "{prewarmed:?}");
    project.ok("wait");
    let log = project.ok("logs").stdout;
    let losses: Vec<f64> = losses(&log).values().map(|loss| loss.parse().unwrap()).collect();
    assert!(
        losses.len() as u64 == STEPS && losses[39] < 0.7 * losses[0] && log.contains("validation loss at"),
        "{losses:?}"
    );
    assert_eq!(index_files(project), prewarmed);
    project.ok("prewarm").says("up to date");
}

#[test]
fn slow_docker_one_start_trains_bridge_from_parquet() {
    trains_with_the_ranks_building_no_index(&bridge_on_parquet(bridge(Docker, "训练 run")));
}

#[test]
fn slow_the_same_on_bridge_0_5_1_as_processes() {
    trains_with_the_ranks_building_no_index(&bridge_on_parquet(old_bridge(bridge(Process, "run"))));
}

#[test]
fn slow_the_same_on_bridge_0_2() {
    let project = bridge_on_parquet(bridge_0_2::project(Process));
    let report = project.ok("check --recipe --json").json();
    assert!(report["bridge_version"].as_str().unwrap().starts_with("0.2."), "{report:#}");
    trains_with_the_ranks_building_no_index(&project);
}

pub fn megatron_lm_on_parquet() -> Project {
    let project = megatron_lm(Process, "torch_dist");
    let defaults = project
        .read("megatron_lm_job.py")
        .replace(" --split 90,10,0", "")
        .replace("\"--data-path\", *data_blend(work), ", "");
    project.write("megatron_lm_job.py", defaults);
    let args = [
        "--per-split-data-args-path",
        "{{data.blend_file}}",
        "--data-cache-path",
        "{{data.cache}}",
        "--vocab-size",
        "384",
    ];
    with_parquet(project, &args)
}

#[test]
fn slow_the_same_on_megatron_lm() {
    trains_with_the_ranks_building_no_index(&megatron_lm_on_parquet());
}

#[test]
fn slow_an_index_that_was_cut_short_is_mended_and_a_rebuild_replaces_all() {
    let project = bridge_on_parquet(bridge(Process, "run"));
    project.ok("prewarm");
    let (whole, before) = (project.files_in("prepared/index-cache"), index_files(&project));
    let (file, bytes) = whole.iter().find(|(file, _)| file.extension().unwrap() == "npy").unwrap();
    fs::write(file, &bytes[..bytes.len() - 1]).unwrap();
    project.ok("prewarm");
    assert!(project.files_in("prepared/index-cache") == whole);
    project.ok("prewarm --rebuild");
    assert!(
        project.files_in("prepared/index-cache") == whole
            && index_files(&project).iter().all(|file| !before.contains(file))
    );
}

#[test]
fn slow_the_dry_run_shows_what_the_recipe_would_do() {
    let project = bridge_on_parquet(bridge(Process, "run"));
    let report = project.run("check --recipe --json -- train.exit_signal=15 checkpoint.load=null").exits(1).json();
    let (recipe, problems) = (&report["recipe"], report["problems"].to_string());
    assert!(
        problems.contains("stops on") && problems.contains("loads from no folder") && report["problems"][2].is_null(),
        "{report:#}"
    );
    assert!(
        recipe["handler"] == true
            && recipe["save"] == project.dir.join("ckpt").to_str().unwrap()
            && recipe["data"][1]["split"] == "valid"
    );
    assert!(report["bridge_version"] == "0.8.0" && !project.exists("prepared") && project.files_in("ckpt").is_empty());
}

#[test]
fn slow_docker_the_dry_run_is_safe_beside_a_live_run() {
    let project = with_env(bridge(Docker, "run"), "STEP_SLEEP", "30");
    project.ok("start");
    let ranks = rank_pids(&project.until("training", |status| status["state"] == "training"));
    project.write(
        "bridge_job.py",
        project.read("bridge_job.py").replace("import cpu_shim", "import cpu_shim\nos.system('touch ckpt/x')"),
    );
    project.ok("check --recipe").says("stop handler  SIGINT").says("a_text_document (weight 0.7)");
    let missing = "check --recipe -- dataset.data_path=[data/a]";
    project.run(missing).exits(1).says("a_text_document?");
    assert!(rank_pids(&project.status()) == ranks && project.files_in("ckpt").is_empty());
}

fn slow_two_ranks_load_a_prewarmed_dataset_without_converting(runtime: Runtime) {
    let project = bridge(runtime, "run");
    project.write_rows("c4/a.jsonl", &[("text", ""); 50]);
    project.write("load.py", "import datasets\nprint('rows', len(datasets.load_dataset('c4', split='train')))");
    project.set("job = { framework = 'generic', script = 'load.py', args = [], env = { HF_HUB_OFFLINE = '1' } }");
    project.set("prewarm = [{ kind = 'hf-datasets', paths = ['c4'], options = { split = 'train' } }]");
    if runtime == Process {
        project.set(&format!("job.env.HF_DATASETS_CACHE = '{}/.cache'", project.dir.display()));
    }
    let summary = project.ok("prewarm").says("c4 has 50 rows").stdout;
    let cache = summary.trim().rsplit_once(" in ").unwrap().1;
    let converted = || fs::metadata(format!("{cache}/dataset_info.json")).unwrap().modified().unwrap();
    let first = converted();
    project.ok("start --foreground");
    let log = project.ok("logs").stdout;
    assert!(log.matches("rows 50").count() == 2 && !log.contains("Generating") && converted() == first, "{log}");

    // Another conversion holds the lock, and a killed one has left files behind.
    let lock = fs::File::open(format!("{cache}_builder.lock")).unwrap();
    lock.lock().unwrap();
    project.write(&format!("{cache}.incomplete/stray.arrow"), "");
    let rebuild = project.spawn("prewarm --rebuild");
    rebuild.until_it_says(&format!("(pid {}", std::process::id()));
    assert!(project.exists(&format!("{cache}.incomplete/stray.arrow")));
    lock.unlock().unwrap();
    rebuild.finish().exits(0);
    assert!(converted() > first && !project.exists(&format!("{cache}/stray.arrow")));
}
