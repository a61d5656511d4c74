//! Tests which files of a folder are taken as data.

use super::formats::{arrow_stream, texts};
use super::prepare::blend;
use super::tokenize::{gzip, parquet, tokenize};
use super::*;

fn with_a_hub_folder() -> Project {
    let project = with_data(Process);
    for split in ["train", "validation", "test"] {
        project.write(&format!("hub/data/{split}-00000-of-00001.parquet"), parquet(&[Some(split)]));
    }
    project.write("hub/README.md", "A dataset");
    project.set("[data]\nsources = [{ path = 'hub', category = 'web' }, 'corpus/a.jsonl']\nvalidation = []");
    project
}

/// The texts of the Hub folder's splits that are trained on.
fn trained_on(project: &Project) -> Vec<String> {
    let texts = blend(project)
        .into_iter()
        .filter_map(|line| Some(line.strip_prefix("train web ")?.split_once('$')?.0.to_owned()));
    texts.filter(|text| !text.starts_with("web")).collect()
}

#[test]
fn test_and_validation_splits_are_trained_on_only_when_they_are_named() {
    let project = with_a_hub_folder();
    project.ok("prepare").says("left out 2 files").says("test-00000").says("as test or validation data");
    assert_eq!(trained_on(&project), ["train"]);
    for input in ["hub", "hub/data/*.parquet"] {
        tokenize(&project, input).exits(0).says("left out 2 files");
        assert_eq!(project.text_of("out/x_text_document"), "train$");
    }

    project.set("data.validation = ['hub/data/validation-*']");
    let both = "{ path = 'hub', category = 'web' }, { path = 'hub/*/test*', category = 'web' }";
    project.set(&format!("data.sources = [{both}, 'corpus/a.jsonl']"));
    assert!(!project.ok("prepare").stderr.contains("left out"));
    assert_eq!(trained_on(&project), ["train", "test"]);
    // Having named them once does not keep them in the data.
    project.set("data.sources = [{ path = 'hub', category = 'web' }, 'corpus/a.jsonl']").ok("prepare");
    assert_eq!(trained_on(&project), ["train"]);
}

#[test]
fn a_folder_that_the_first_release_prepared_keeps_its_files_and_is_warned() {
    let project = with_a_hub_folder();
    let each =
        ["test", "train", "validation"].map(|split| format!("{{ path = 'hub/data/{split}*', category = 'web' }}"));
    project.set(&format!("data.sources = [{}, 'corpus/a.jsonl']", each.join(", "))).ok("prepare");
    for path in project.glob("prepared/.trainctl/done/*.json") {
        let mut record: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        for field in ["oddities", "is_from_first_release"] {
            record.as_object_mut().unwrap().remove(field).unwrap();
        }
        std::fs::write(path, record.to_string()).unwrap();
    }
    let before = project.manifest();

    project.write("hub/data/more.arrow", arrow_stream(&[texts(&["more"])]));
    project.write("hub/data/test-new.parquet", parquet(&[Some("new")]));
    project.set("data.sources = [{ path = 'hub', category = 'web' }, 'corpus/a.jsonl']");
    project.ok("prepare").says("includes test or validation data: 2 files").says("more.arrow").says("test-new");
    assert_eq!(project.manifest(), before);

    // Tokenizing again replaces the records.
    std::fs::remove_dir_all(project.dir.join("prepared/shards")).unwrap();
    project.ok("prepare");
    project.ok("prepare").says("includes test or validation data: 2 files");
    assert_eq!(project.manifest(), before);
}

#[test]
fn lost_records_never_drop_test_files_from_the_data_of_the_first_release() {
    let project = with_a_hub_folder();
    let each =
        ["test", "train", "validation"].map(|split| format!("{{ path = 'hub/data/{split}*', category = 'web' }}"));
    let lose_records = || std::fs::remove_dir_all(project.dir.join("prepared/.trainctl/done")).unwrap();
    // Like a manifest of that release, this one has skipped no file.
    project.set(&format!("data.sources = [{}, 'corpus/a.jsonl']", each.join(", "))).ok("prepare");
    let before = project.manifest();
    lose_records();
    project.set("data.sources = [{ path = 'hub', category = 'web' }, 'corpus/a.jsonl']");
    project.run("prepare").exits(1).says("unknown whether the run trains on 2 files");
    assert_eq!(project.manifest(), before);

    project.remove("prepared/manifest.json");
    project.ok("prepare");
    lose_records();
    project.ok("prepare").says("as test or validation data");
}

#[test]
fn a_folders_data_is_its_surest_kind_of_file_and_all_others_are_named() {
    let project = with_tokenizer();
    let files = [("d.txt", "d"), ("c.csv", "text\nc"), ("b.json", r#"{"text": "b"}"#), ("a.jsonl", r#"{"text": "a"}"#)];
    project.write("in/README.txt", "About");
    project.write("in/all.zip", "PK");
    tokenize(&project, "in").exits(1).says("only 2 files (in/README.txt, in/all.zip)");
    for (others, (name, content)) in files.into_iter().enumerate() {
        project.write(&format!("in/{name}"), content);
        tokenize(&project, "in").exits(0).says(&format!("left out {} files", others + 2)).says("all.zip");
        assert_eq!(project.text_of("out/x_text_document"), format!("{}$", &name[..1]));
    }
}

#[test]
fn notes_and_copies_beside_the_data_are_not_taken_for_it() {
    let project = with_data(Process);
    project.write("corpus/urls.txt.gz", gzip(b"a list"));
    project.write("corpus/a.jsonl.xz", "a packed copy");
    project.write("corpus/saved/data.arrow", arrow_stream(&[texts(&["a copy"])]));
    index(&project, "valid/x", &["indexed"]);
    project.write("valid/notes.txt", "a note");
    project.set("data.validation = ['valid']").ok("prepare").says("left out 3 files");
    let texts = ["train code code$ 0.250", "train web web one$web two$ 0.545", "train web web 3$ 0.205"];
    assert_eq!(blend(&project), [&texts[..], &["valid - indexed$ 1.000"]].concat());
}
