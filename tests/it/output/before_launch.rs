//! The commands that set a run up.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn init() {
    let project = Project::anonymous();
    let mut transcript = Transcript::of(&project);
    transcript.run("init");
    transcript.show_file("trainctl.toml");
    transcript.run("init");
    transcript.run("init -c docker.toml --name moe-2b --framework megatron-lm --image nvcr.io/nvidia/nemo:25.11");
    transcript.show_file("docker.toml");
    transcript.assert_snapshot("init");
}

#[test]
fn the_readme_shows_what_init_writes() {
    let readme = include_str!("../../../README.md");
    let command = readme.lines().find_map(|line| line.strip_prefix("trainctl init ")).unwrap();
    let shown = readme.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let project = Project::anonymous();
    // The README runs it in a folder of this name.
    project.ok(&format!("init {command} --name my-project"));
    assert_eq!(project.read("trainctl.toml"), shown);
}

#[test]
fn check_that_passes() {
    let project = scripted(&[]);
    let mut transcript = Transcript::of(&project);
    transcript.run("check");
    transcript.run("check --json");
    transcript.assert_snapshot("check_that_passes");
}

#[test]
fn check_with_several_findings() {
    let project = scripted(&[]);
    project.set("[job]\nscript = 'missing.py'\npython = 'no-such-python'\npass_env = ['NO_SUCH_VARIABLE']");
    project.write("ckpt", "a file where the folder should be");
    let mut transcript = Transcript::of(&project);
    transcript.run("check");
    transcript.run("check --json");
    transcript.run("start");
    transcript.assert_snapshot("check_with_several_findings");
}

#[test]
fn mistakes_in_the_config() {
    let project = Project::anonymous();
    let config = "name = \"my-run\"\n\n[job]\nscript = \"pretrain.py\"\n\n[checkpoints]\ndir = \"ckpt\"\n";
    project.write("trainctl.toml", config);
    project.write("mistyped.toml", format!("{config}keep_lats = 3\n"));
    project.write("no-unit.toml", format!("{config}\n[stop]\ntimeout = 30\n"));
    let mut transcript = Transcript::of(&project);
    transcript.run("check -c mistyped.toml");
    transcript.run("check -c no-unit.toml");
    transcript.run("check --set job.nproc_per_nod=2");
    transcript.assert_snapshot("mistakes_in_the_config");
}

#[test]
fn start_dry_run() {
    let project = scripted(&[]);
    project.set("job.env.HF_TOKEN = 'must not be shown'");
    let mut transcript = Transcript::of(&project);
    transcript.run("start --dry-run");
    transcript.run("start --dry-run --scratch -- --steps=5");
    transcript.assert_snapshot("start_dry_run");
}

#[test]
fn plan() {
    let project = Project::anonymous();
    project.write("70b.toml", "layers = 80\nhidden = 8192\nffn = 28672\nheads = 64\nkv_heads = 8\nvocab = 128256\n");
    let plan = "plan 70b.toml --hardware H100 --devices 64 --global-batch 256 --sequence-length 8192";
    let mut transcript = Transcript::of(&project);
    transcript.run(&format!("{plan} --tokens 1T --top 3"));
    transcript.run(&format!("{plan} --layout tp=2,pp=2"));
    transcript.assert_snapshot("plan");
}

#[test]
fn data_tokenize_and_inspect() {
    let project = Project::anonymous();
    project.write_byte_tokenizer();
    project.write_rows("rows.jsonl", &[("first", "web"), ("the second", "web"), ("third", "code")]);
    project.write("bad.jsonl", "{\"text\": \"good\"}\n{\"body\": \"no text\"}\n");
    let tokenize = "data tokenize --tokenizer-model tokenizer --append-eod --workers 1";
    let mut transcript = Transcript::of(&project);
    transcript.run(&format!("{tokenize} --input rows.jsonl --output-prefix out/rows"));
    transcript.run("data inspect out/rows_text_document --document 1 --tokenizer tokenizer");
    transcript.run(&format!("{tokenize} --input bad.jsonl --output-prefix out/bad"));
    project.write("out/rows_text_document.bin", "cut");
    transcript.run("data inspect out/rows_text_document");
    transcript.assert_snapshot("data_tokenize_and_inspect");
}

#[test]
fn prepare() {
    let project = scripted(&["--tag={{data.blend_per_split}}"]);
    project.write_byte_tokenizer();
    project.write_rows("corpus/a.jsonl", &[("web one", "web"), ("code", "code"), ("web two", "web")]);
    project.write_rows("corpus/b.jsonl", &[("web three", "web")]);
    project.write_rows("heldout.jsonl", &[("held", "web"), ("out", "code")]);
    project.set(
        "[data]\nsources = ['corpus']\nvalidation = ['heldout.jsonl']\ntokenizer = 'tokenizer'\n\
         category_column = 'category'\nmix = { web = 75, code = 25 }\ntrain_tokens = '100'\nworkers = 1",
    );
    let mut transcript = Transcript::of(&project);
    transcript.run("prepare");
    transcript.run("prepare");
    transcript.assert_snapshot("prepare");
}

#[test]
fn install() {
    let project = scripted(&[]);
    // `install` prints trainctl's own path, and warns unless only root can write there. Make both the same everywhere.
    let (built, copy) = (project.binary(), project.dir.with_file_name("trainctl"));
    if fs::hard_link(&built, &copy).is_err() {
        fs::copy(&built, &copy).unwrap();
    }
    fs::set_permissions(copy.parent().unwrap(), fs::Permissions::from_mode(0o775)).unwrap();

    let mut transcript = Transcript::of(&project);
    transcript.run("install --root staged");
    let drop_in = project.glob("staged/etc/systemd/system/*.d/10-run.conf").remove(0);
    transcript.show_file(drop_in.to_str().unwrap());
    transcript.assert_snapshot("install");
}
