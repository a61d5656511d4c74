//! Tests `data.dedupe`, `data.holdout`, and the count of documents that are in both splits.

use std::collections::BTreeSet;

use super::prepare::blend;
use super::*;

/// Returns the documents of one split, in order.
fn documents(project: &Project, split: &str) -> Vec<String> {
    let entries = project.manifest().into_iter().filter(|entry| entry["split"] == split);
    let text: String = entries.map(|entry| project.text_of(entry["prefix"].as_str().unwrap())).collect();
    text.split_terminator('$').map(str::to_owned).collect()
}

fn write_numbers(project: &Project, file: &str, numbers: impl Iterator<Item = u32>) {
    let texts: Vec<String> = numbers.map(|number| format!("number {number}")).collect();
    project.write_rows(file, &texts.iter().map(|text| (text.as_str(), "web")).collect::<Vec<_>>());
}

/// Has 1,000 different documents in two files, of which the second repeats the first's last 500.
fn with_numbers(holdout: &str) -> Project {
    let project = with_data(Process);
    write_numbers(&project, "numbers/a.jsonl", 0..700);
    write_numbers(&project, "numbers/b.jsonl", 200..1000);
    project.set(&format!("[data]\nsources = ['numbers']\nvalidation = []\nmix.code = 0\nholdout = {holdout}"));
    project
}

#[test]
fn documents_in_both_splits_are_counted_and_dedupe_drops_them_with_all_copies() {
    let project = with_data(Process);
    assert_eq!(project.ok("prepare --json").json()["documents_in_both"], 0);
    let rows = [("held", "web"), ("web one", "web"), ("web one ", "web"), ("web two", "code"), ("held", "web")];
    project.write_rows("corpus/c.jsonl", &rows);
    for _ in 0..2 {
        let report = project.ok("prepare --json").says("shares 2 documents with the training data").json();
        assert!(report["documents_in_both"] == 2 && documents(&project, "train").len() == 9);
    }

    let printed = project.set("data.dedupe = true").ok("prepare --json").says("2 documents dropped as copies");
    let report = printed.says("2 documents dropped for being in the validation data").json();
    assert!(report["converted_files"] == 0 && report["duplicate_documents"] == 2);
    let expected = [
        "train code code$ 0.250",
        "train web web one$web two$ 0.387",
        "train web web 3$ 0.145",
        "train web web one $ 0.218",
    ];
    assert_eq!(blend(&project), [&expected[..], &["valid - held$out$ 1.000"]].concat());
}

#[test]
fn datasets_of_another_tool_are_compared_and_filtered_and_left_as_they_are() {
    let project = with_data(Process);
    index(&project, "theirs/train", &["one", "", "web 3", "two", "one", "", "out"]);
    index(&project, "theirs/valid", &["two", "code"]);
    let before = project.files_in("theirs");
    project.set(
        "[data]\nprefixes = [{ path = 'theirs/train_text_document', category = 'code' }]\n\
         validation = ['heldout.jsonl', 'theirs/valid_text_document']",
    );
    project.ok("prepare").says("shares 3 documents");
    project.ok("prepare --set data.dedupe=true").says("of the category `code`, has no documents left");
    assert_eq!(documents(&project, "train"), ["web one", "web two", "web 3", "one"]);
    assert!(project.files_in("theirs") == before);

    // The tool writes other tokens under the same name, and with the same `.idx`.
    index(&project, "theirs/train", &["uno", "", "web 4", "dos", "one", "", "out"]);
    project.ok("prepare --set data.dedupe=true");
    assert_eq!(documents(&project, "train")[3..], ["uno", "web 4", "dos", "one"]);
}

#[test]
fn a_holdout_takes_that_many_documents_and_leaves_no_copy_of_them_in_training() {
    let project = with_numbers("50");
    let report = project.ok("prepare --json").says("50 documents held out").json();
    let [train, valid] = ["train", "valid"].map(|split| documents(&project, split));
    let [different, held_out] = [&train, &valid].map(BTreeSet::from_iter);
    assert!(report["held_out_documents"] == 50 && (valid.len(), held_out.len(), different.len()) == (50, 50, 950));
    assert!(different.is_disjoint(&held_out) && train.len() > 1400);

    // Another machine has other paths, files and threads.
    let elsewhere = with_numbers("'50'");
    elsewhere.remove("numbers/b.jsonl");
    write_numbers(&elsewhere, "numbers/a.jsonl", (0..1000).rev());
    elsewhere.ok("prepare --workers 1");
    assert_eq!(BTreeSet::from_iter(&documents(&elsewhere, "valid")), held_out);
}

#[test]
fn with_a_percentage_a_new_source_or_mix_changes_no_earlier_training_shard() {
    let project = with_numbers("'10%'");
    project.ok("prepare --set data.dedupe=true");
    let (valid, shards) = (documents(&project, "valid"), project.manifest());
    assert!((70..130).contains(&valid.len()) && valid.len() + documents(&project, "train").len() == 1000);
    // This pins the hash, since every later version must hold out the same documents.
    assert_eq!(valid[..3], ["number 29", "number 36", "number 45"]);

    let code: Vec<String> = (0..100).map(|number| format!("code {number}")).collect();
    project.write_rows("numbers/c.jsonl", &code.iter().map(|text| (text.as_str(), "code")).collect::<Vec<_>>());
    let prefixes = |manifest: &[serde_json::Value]| [0, 1].map(|position| manifest[position]["prefix"].clone());
    project.ok("prepare --set data.dedupe=true");
    assert!(prefixes(&project.manifest()) == prefixes(&shards) && documents(&project, "valid") == valid);
    project.ok("prepare --set data.dedupe=true --set data.mix.code=1");
    let with_code = documents(&project, "valid");
    assert!(prefixes(&project.manifest()) == prefixes(&shards) && with_code.starts_with(&valid) && with_code != valid);
}

#[test]
fn the_job_gets_the_filtered_data_and_cleaning_keeps_what_saves_work() {
    let project = with_numbers("'5%'");
    project.ok("check");
    assert!(!project.exists("prepared"));
    project.ok("start --foreground");
    let command = project.ok("start --dry-run --fresh").stdout;
    assert!(project.manifest().iter().all(|entry| command.contains(entry["prefix"].as_str().unwrap())), "{command}");

    project.set("data.holdout = 10").ok("prepare --clean");
    let (files, expected) = (project.files_in("prepared"), blend(&project));
    // Two originals, what is left of them, and the held-out documents.
    assert_eq!(
        (project.glob("prepared/shards/*.bin").len(), project.glob("prepared/.trainctl/filter/*").len()),
        (5, 3)
    );
    assert_eq!(project.ok("prepare --clean --json").json()["converted_files"], 0);
    assert!(project.files_in("prepared") == files);

    std::fs::remove_file(format!("{}.bin", project.manifest()[0]["prefix"].as_str().unwrap())).unwrap();
    let fingerprints =
        project.glob("prepared/.trainctl/filter/*").into_iter().max_by_key(|file| file.metadata().unwrap().len());
    let fingerprints = fingerprints.unwrap();
    std::fs::write(&fingerprints, vec![0; 16 * 800]).unwrap();
    project.run("prepare").exits(1).says("reads as zeros");
    std::fs::write(&fingerprints, "cut short").unwrap();
    project.ok("prepare");
    assert_eq!(blend(&project), expected);
}

#[test]
fn a_holdout_that_makes_no_sense_is_refused() {
    let project = with_numbers("1000");
    project.run("prepare").exits(1).says("would take all 1000 different documents");
    project.run("prepare --set data.holdout=0.00001%").exits(1).says("too small");
    for value in ["0", "-5", "'0%'", "'90%'", "'nan%'", "'0.7'", "'1T'", "true"] {
        project.set(&format!("data.holdout = {value}")).run("prepare").exits(2).says("is not a holdout");
    }
    project.set("data.holdout = 0.001").run("prepare").exits(2).says("holdout = 0.001");
    project.set("data.holdout = 5\njob.args = ['--tag={{data.blend}}']");
    project.run("check").exits(1).says("data.holdout is never passed to the job");
}
