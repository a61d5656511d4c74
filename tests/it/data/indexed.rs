//! Tests using datasets that another tool indexed, and `data inspect`.

use std::fs;

use super::*;

fn with_indexed(keys: &str) -> Project {
    let project = Project::scripted(Process, &["--tag={{data.blend_per_split}}"]);
    project.write_byte_tokenizer();
    [("v1/a", "aaaaaaa"), ("v1/b", "b"), ("v1/held", "h")]
        .into_iter()
        .for_each(|(name, text)| index(&project, name, &[text]));
    project.set(&format!("[data]\n{keys}"));
    project
}

fn weights(report: &serde_json::Value) -> Vec<f64> {
    report["prefixes"].as_array().unwrap().iter().map(|entry| entry["weight"].as_f64().unwrap()).collect()
}

#[test]
fn prefixes_are_weighed_by_their_tokens_however_they_are_named() {
    for prefixes in ["'v1/a_text_document', 'v1/b_text_document.bin'", "'v1'", "'v1/*.idx'"] {
        let project = with_indexed(&format!("prefixes = [{prefixes}]\nvalidation = ['v1/held_text_document']"));
        assert_eq!(weights(&project.ok("prepare --json").json()), [0.8, 0.2, 1.0], "{prefixes}");
        project.ok("check");
    }
}

#[test]
fn the_users_own_lists_are_read_and_left_alone() {
    let keys =
        "manifest = 'v1/manifest.json'\ncategory_stats = 'v1/prefix_category_stats.json'\nmix = { web = 1, zh = 3 }";
    let project = with_indexed(&format!("{keys}\noutput = 'v1'"));
    let manifest = r#"{"shards": [{"prefix": "/in/their/container/a_text_document", "tokens": 8}, {"prefix": "b", "tokens": 90}],
                       "validation_prefix": "held_text_document"}"#;
    project.write("v1/manifest.json", manifest);
    project.write(
        "v1/prefix_category_stats.json",
        r#"{"a_text_document": {"web": 7, "zh": 1}, "b_text_document": {"zh": 2}}"#,
    );
    let outcome = project.ok("prepare --json").says("lists 3 of the prefixes").says("listed with 90");
    assert_eq!(
        (format!("{:.3?}", weights(&outcome.json())).as_str(), project.read("v1/manifest.json").as_str()),
        ("[0.286, 0.714, 1.000]", manifest)
    );
    project.ok("prepare --set data.mix.zh=0").says("no weights meet data.mix");
    let weighed = project.ok("prepare --json --set data.prefixes=['v1']").json();
    assert_eq!(weighed["prefixes"][2]["split"], "valid");
    project.write("v1/half_text_document.bin", "x");
    project.ok("prepare --set data.prefixes=['v1']").says("half_text_document.bin has no .idx");
    project.write(
        "v1/prefix_category_stats.json",
        r#"{"a_text_document": {"web": 0, "code": 0}, "b_text_document": {"zh": 2, "web": 1}}"#,
    );
    assert!(matches!(project.run("prepare").code, Some(0 | 1)), "counts of zero make it panic");

    project.write("v1/prefix_category_stats.json", r#"{"web": 0.4}"#);
    project.run("prepare").exits(1).says("no prefix was found").says(r#""category": "web""#);
}

#[test]
fn its_own_manifest_serves_once_the_sources_are_gone() {
    let project = with_data(Process);
    let before = project.ok("prepare --json").json()["prefixes"].clone();
    fs::remove_dir_all(project.dir.join("corpus")).unwrap();
    project.set("[data]\nsources = []\nvalidation = []\nmanifest = 'prepared/manifest.json'");
    assert_eq!(project.ok("prepare --json").json()["prefixes"], before);
}

#[test]
fn inspect_summarises_and_decodes() {
    let project = with_tokenizer();
    index(&project, "x", &["one", "", "三\x1b[2J"]);
    let report = project.ok("data inspect x_text_document.idx --json --document 2 --tokenizer tokenizer").json();
    let counts = ["documents", "sequences", "tokens", "empty_documents"].map(|field| report[field].as_u64().unwrap());
    assert_eq!((counts, report["document"]["text"].as_str()), ([3, 2, 12, 1], Some("三\x1b[2J<|end|>")));
    assert!(!project.ok("data inspect x_text_document --document 2 --tokenizer tokenizer").stdout.contains('\x1b'));
    project.ok("data inspect x_text_document").says("[111, 110, 101, 256]");
    project.run("data inspect x_text_document --document 3").exits(1).says("3 documents");
    project.run("data inspect x").exits(1).says("Did you mean ./x_text_document?");
}

#[test]
fn no_changed_byte_of_an_index_goes_unnoticed() {
    let project = with_tokenizer();
    index(&project, "x", &["one", "two and"]);
    let whole = fs::read(project.dir.join("x_text_document.idx")).unwrap();
    for place in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[place] ^= 0x90;
        for bytes in [&damaged[..], &whole[..place]] {
            project.write("x_text_document.idx", bytes);
            project.run("data inspect x_text_document").exits(1).says("cannot be trained on");
        }
    }
}

#[test]
fn check_finds_every_fault_of_the_data_in_one_pass() {
    let project =
        with_indexed("prefixes = ['v1/a', 'v1/b_text_document', 'v1/held_text_document']\ntokenizer = 'tokenizer'");
    project.write("v1/b_text_document.bin", "abc");
    project.write("v1/held_text_document.bin", [0xff, 0xfe, 0, 1]);
    project.set("job.args = ['{{checkpoints.dir}}', '{{data.blend}}']\ndata.validation = ['nothing.jsonl']");
    let outcome = project.run("check").exits(1).says("Found 5 problems");
    let outcome = outcome.says("v1/a_text_document?").says("its .bin has 3 bytes, and its .idx describes 4");
    outcome
        .says("token id 65279, and the tokenizer has 257")
        .says("nothing.jsonl does not exist")
        .says("never passed to the job");
    project.run("start").exits(1).says("5 problems were found");
    assert!(!project.exists("launches"));
}
