//! Tests a tokenizer that is named by its model's id, against a hub on loopback.

use super::prepare::blend;
use super::*;

/// Serves the project's tokenizer as the model `lab/bytes`, and removes it from the project.
fn move_tokenizer_to_a_hub(project: &mut Project) -> Server {
    let files = project.files_in("tokenizer");
    std::fs::remove_dir_all(project.dir.join("tokenizer")).unwrap();
    let hub = Server::start(move |request| {
        let name = request.path.strip_prefix("/lab/bytes/resolve/main/");
        match files.iter().find(|(file, _)| name.is_some_and(|name| file.ends_with(name))) {
            Some((_, content)) => Server::reply(200, "", content),
            None => Server::reply(if request.path.starts_with("/lab/gated") { 401 } else { 404 }, "", b""),
        }
    });
    let cache = project.dir.join("hf").display().to_string();
    for (name, value) in [("HF_ENDPOINT", &*hub.address), ("HF_HUB_CACHE", &cache), ("no_proxy", "127.0.0.1")] {
        project.env.push((name.to_owned(), value.to_owned()));
    }
    project.set("data.tokenizer = 'lab/bytes'");
    hub
}

#[test]
fn it_is_fetched_once_and_not_by_a_check() {
    let mut project = with_data(Process);
    let hub = move_tokenizer_to_a_hub(&mut project);
    project.ok("check").says("`lab/bytes` is not a folder here");
    assert!(hub.requests().is_empty());
    project.ok("start --foreground").says("fetched the tokenizer of lab/bytes");
    assert!(blend(&project).concat().contains("web one$web two$"));
    let asked = hub.requests().len();
    project.write_rows("corpus/c.jsonl", &[("more", "web")]);
    project.ok("prepare --clean").says("converted 1 file");
    assert_eq!(hub.requests().len(), asked);

    project.ok("data tokenize --tokenizer-model lab/bytes --append-eod --input corpus/c.jsonl --output-prefix x");
    assert_eq!(project.text_of("x_text_document"), "more$");
}

#[test]
fn the_cache_of_transformers_spares_the_hub() {
    let mut project = with_data(Process);
    for (file, content) in project.files_in("tokenizer") {
        project.write(&format!("hf/models--lab--bytes/snapshots/abc/{}", file.file_name().unwrap().display()), content);
    }
    project.write("hf/models--lab--bytes/refs/main", "abc");
    let hub = move_tokenizer_to_a_hub(&mut project);
    project.ok("prepare");
    assert!(hub.requests().is_empty() && blend(&project).concat().contains("web 3$"));
}

#[test]
fn a_wrong_id_names_its_cause_and_a_local_path_is_never_sent() {
    let mut project = with_data(Process);
    let hub = move_tokenizer_to_a_hub(&mut project);
    let prepare = |tokenizer: &str| project.run(&format!("prepare --set data.tokenizer={tokenizer}")).exits(1);
    for path in ["corpus/bytes", "./lab/bytes", "lab/bytes/v2", "lab/tokenizer.json", "bytes"] {
        prepare(path).says("does not exist");
    }
    assert!(hub.requests().is_empty());
    prepare("lab/bites").says("`lab/bites` is not a folder here").says("no such model");
    prepare("lab/gated").says("HF_TOKEN");
    assert!(!project.exists("prepared/hub-tokenizers"));
}
