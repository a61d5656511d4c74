//! Tests `data download` and `[[download]]`, against servers on loopback.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use super::*;

fn body(path: &str) -> Vec<u8> {
    format!("{{\"text\": \"{}\"}}\n", path.rsplit('/').next().unwrap()).repeat(500).into_bytes()
}

fn project() -> Project {
    let mut project = Project::scripted(Process, &["--steps=2", "--tag={{data.blend_file}}"]);
    project.env.extend(
        [("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1"), ("HF_TOKEN", "hunter2")]
            .map(|(name, value)| (name.into(), value.into())),
    );
    project
}

#[track_caller]
fn assert_has(project: &Project, folder: &str, names: &[&str]) {
    let expected = names.iter().map(|name| (project.dir.join(folder).join(name), body(name)));
    assert!(project.files_in(folder) == expected.collect(), "{:?}", project.files_in(folder).keys());
}

#[test]
fn a_range_of_shards_arrives_four_at_a_time() {
    let (project, four, open, most) = (project(), Barrier::new(4), AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    let server = Server::start(move |request| {
        seen.fetch_max(open.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        four.wait();
        open.fetch_sub(1, Ordering::SeqCst);
        Server::file(request, "1", &body(&request.path))
    });
    let line = format!("data download {}/en/c4.{{000..099}}.gz --shards 8-15 -o c4 --json", server.address);
    assert_eq!(
        [project.ok(&line).json()["downloaded"].clone(), project.ok(&line).json()["downloaded"].clone()],
        [8, 0]
    );
    assert_has(
        &project,
        "c4",
        &["008", "009", "010", "011", "012", "013", "014", "015"]
            .map(|n| format!("c4.{n}.gz"))
            .each_ref()
            .map(String::as_str),
    );
    assert!(
        most.load(Ordering::SeqCst) == 4
            && server.requests().iter().all(|request| request.header("authorization").is_none())
    );
}

#[test]
fn what_breaks_is_retried_from_where_it_broke() {
    let project = project();
    let server = Server::start(|request| {
        let whole = body(&request.path);
        let cut = |reply: Vec<u8>| reply[..reply.len().min(1000)].to_vec();
        match (request.path.as_str(), request.tries) {
            ("/0", _) => cut(Server::file(request, "1", &whole)),
            ("/1", 0) => Server::reply(503, "Retry-After: 1\r\n", b""),
            ("/2", 0) => cut(Server::file(request, "old", &whole.to_ascii_uppercase())),
            ("/3", 0) => cut(Server::reply(200, "", &whole)),
            ("/3", _) => Server::reply(200, "", &whole),
            _ => Server::file(request, "1", &whole),
        }
    });
    project.write("out/4", &body("4")[..100]);
    project.ok(&format!("data download {}/{{0..4}} -o out", server.address));
    assert_has(&project, "out", &["0", "1", "2", "3", "4"]);
    assert!(
        server.requests().iter().any(|request| request.path == "/4" && request.header("range") == Some("bytes=100-"))
    );
}

#[test]
fn what_cannot_arrive_is_named_and_the_rest_is_kept() {
    let project = project();
    let server = Server::start(|request| match request.path.split('?').next().unwrap() {
        "/1" => Server::reply(404, "", b""),
        "/gated" => Server::reply(401, "", b""),
        "/down" => Server::reply(500, "Retry-After: 0\r\n", b""),
        path => Server::file(request, "1", &body(path)),
    });
    let download = |path: &str| project.run(&format!("data download {}/{path} -o out", server.address)).exits(1);
    download("{0..2}").says("1 of 3 files").says("404");
    assert_has(&project, "out", &["0", "2"]);
    download("gated").says("HF_TOKEN");
    assert!(!download("down?signature=hunter2").says("6 times in a row").stderr.contains("hunter2"));
    download("%2e%2e%2fescape").says("not a valid file name");
    for other in [[body("0"), body("0")].concat(), body("2"), body("2")[..99].to_vec()] {
        project.write("out/0", other);
        download("0").says("move it away");
    }
}

#[test]
fn a_datasets_files_are_listed_and_only_the_hub_gets_the_token() {
    let mut project = project();
    let store = Server::start(|request| Server::file(request, "1", &body(&request.path)));
    let store_address = store.address.clone();
    let hub = Server::start(move |request| {
        let entry = |path: &str| serde_json::json!({ "type": "file", "path": path, "size": body(path).len() + usize::from(path == "zh/short") });
        let page = |paths: &[&str], link| {
            Server::reply(
                200,
                link,
                serde_json::Value::from_iter(paths.iter().map(|path| entry(path))).to_string().as_bytes(),
            )
        };
        match request.path.strip_prefix("/api/datasets/a/b/tree/main") {
            _ if request.header("authorization") != Some("Bearer hunter2") => Server::reply(401, "", b""),
            Some("/en?recursive=true") => {
                page(&["en/2.gz", "en/notes.md"], "Link: <http://127.0.0.1:1/x?cursor=2>; rel=\"next\"\r\n")
            }
            Some("/en?cursor=2") => page(&["en/1.gz", "en/3.gz"], ""),
            Some("/zh?recursive=true") => page(&["zh/short"], ""),
            Some(_) => page(&["../escape"], ""),
            None => Server::reply(302, &format!("Location: {store_address}{}\r\n", request.path), b""),
        }
    });
    project.env.push(("HF_ENDPOINT".to_owned(), format!("{}/", hub.address)));
    project.ok("data download a/b --include en/*.gz --shards 0-1 -o out");
    project.ok("data download hf://datasets/a/b/en/{07..07}.gz -o out");
    assert_has(&project, "out", &["en/07.gz", "en/1.gz", "en/2.gz"]);
    assert!(store.requests().iter().all(|request| request.path.starts_with("/datasets/a/b/resolve/main/en/")
        && request.header("authorization").is_none()));
    project.run("data download a/b -o out").exits(1).says("not a valid file name");
    project.run("data download a/b --include zh/* -o out").exits(1).says("listed with 9001 bytes and served with 9000");
    assert!(!project.exists("out/zh/short"));
}

#[test]
fn start_downloads_once_and_then_needs_no_server() {
    let (project, server) = (project(), Server::start(|request| Server::file(request, "1", &body(&request.path))));
    project.write_byte_tokenizer();
    project.set(&format!(
        "download = [{{ url = '{}/{{shard:02}}.jsonl', shards = '1-2', output = 'raw' }}]",
        server.address
    ));
    project.set("[data]\nsources = ['raw']\ntokenizer = 'tokenizer'");
    project.ok("check");
    project.ok("start --foreground").says("downloaded 2 files").says("converted 2 files");
    project.ok("start --foreground -- --steps=4");
    assert_eq!((server.requests().len(), project.manifest()[1]["documents"].as_u64()), (2, Some(500)));
}

#[test]
fn the_hubs_rate_limit_says_how_long_to_wait() {
    let first = std::sync::OnceLock::new();
    let server = Server::start(move |request| match first.get_or_init(std::time::Instant::now).elapsed().as_secs() {
        0 => Server::reply(429, "RateLimit: \"api\";r=0;t=2\r\n", b""),
        _ => Server::file(request, "1", &body(&request.path)),
    });
    let project = project();
    project.ok(&format!("data download {}/a.gz -o c4", server.address));
    assert_has(&project, "c4", &["a.gz"]);
    assert_eq!(server.requests().len(), 2);
}
