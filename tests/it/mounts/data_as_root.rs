//! Tests preparing data on a mount that fails, gives wrong answers, or has locks that apply to one host only.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;

use crate::harness::Runtime::Process;
use crate::harness::*;

const TOKENIZE: &str = "data tokenize --tokenizer-model tokenizer --append-eod --input corpus --output-prefix out/x";

/// Creates a project with three source files of one document each. One of the files is in a subfolder.
fn with_data(habits: Habits) -> Project {
    let project =
        Project::scripted_on(Process, OnMount::Everything, habits, &["--steps=2", "--tag={{data.blend_file}}"]);
    project.write_byte_tokenizer();
    for name in ["a", "b", "sub/c"] {
        project.write_rows(&format!("corpus/{name}.jsonl"), &[(name, "web")]);
    }
    project.set("[data]\nsources = ['corpus']\ntokenizer = 'tokenizer'");
    project
}

/// Returns the contents and inode of each visible prepared file. The inode shows whether the file was replaced.
fn output(project: &Project) -> BTreeMap<PathBuf, (Vec<u8>, u64)> {
    use std::os::unix::fs::MetadataExt;
    let files = project.files_in(project.on_disk("prepared").to_str().unwrap()).into_iter();
    files.map(|(file, bytes)| (file.clone(), (bytes, file.metadata().unwrap().ino()))).collect()
}

/// Asserts that under each rule the command fails without blaming the data, and leaves the output unchanged.
#[track_caller]
fn fails_and_changes_nothing(project: &Project, line: &str, rules: &[String]) {
    let before = output(project);
    for rule in rules {
        project.mount().set(&[rule]);
        let Outcome { code, stderr, .. } = project.run(line);
        project.mount().heal();
        assert!(code == Some(1) && output(project) == before, "with `{rule}` it gave {code:?}: {stderr}");
        let blames = ["again with", "fetch it again", "Delete its", "correct the path"];
        assert!(!blames.iter().any(|blame| stderr.contains(blame)), "with `{rule}`: {stderr}");
    }
}

fn with_each_error(targets: &[(&str, &str)]) -> Vec<String> {
    let rules = |(calls, path): &(&str, &str)| {
        ["ENOENT", "EIO", "ESTALE", "EACCES"].map(|errno| format!("{calls} {errno} {path}"))
    };
    targets.iter().flat_map(rules).collect()
}

#[test]
fn fuse_with_the_habits_of_beegfs_takes_shards_datasets_and_downloads() {
    let mut project = with_data(Habits::BeeGfs);
    project.ok("prepare").says("converted 3 files");
    project.ok(TOKENIZE);
    project.ok(TOKENIZE);
    assert_eq!(project.text_of("out/x_text_document"), "a$b$sub/c$");
    let server = Server::start(|request| Server::file(request, "1", b"text"));
    project.env.push(("NO_PROXY".to_owned(), "127.0.0.1".to_owned()));
    project.ok(&format!("data download {}/file -o fetched", server.address));
    assert_eq!(project.read("fetched/file"), "text");
}

#[test]
fn fuse_faults_in_a_source_never_shrink_the_blend() {
    let project = with_data(Habits::Plain);
    let targets = [("getattr", "*/b.jsonl"), ("getattr", "*/sub"), ("opendir", "*/sub"), ("getattr", "*/sub/c.jsonl")];
    let mut rules = with_each_error(&targets);
    rules.extend(["readdir EIO */sub", "readdir empty */sub", "getattr zeros */b.jsonl"].map(str::to_owned));
    for sources in ["'corpus'", "'corpus/**/*.jsonl'", "'corpus/*.jsonl', 'corpus/*/c*'", "'corpus/*'"] {
        project.set(&format!("data.sources = [{sources}]")).ok("prepare");
        assert_eq!(project.manifest().len(), 3);
        // Skip the combination in which the pattern matches nothing, since that is an error in any case.
        let is_in_doubt = |rule: &&String| !(sources.contains("c*") && rule.contains("empty"));
        fails_and_changes_nothing(
            &project,
            "prepare --clean",
            &rules.iter().filter(is_in_doubt).cloned().collect::<Vec<_>>(),
        );
    }
}

#[test]
fn fuse_faults_in_a_source_that_is_being_read_leave_it_to_be_done() {
    let project = with_data(Habits::Plain);
    project.ok("prepare");
    project.write_rows("corpus/new.jsonl", &[("new", "web")]);
    let mut rules = with_each_error(&[("open", "*/new.jsonl"), ("read", "*/new.jsonl")]);
    rules.push("read empty */new.jsonl".to_owned());
    fails_and_changes_nothing(&project, "prepare --clean", &rules);
    project.ok("prepare");
    assert_eq!(project.manifest().len(), 4);
}

#[test]
fn fuse_faults_in_the_output_or_the_tokenizer_delete_and_replace_nothing() {
    let project = with_data(Habits::Plain);
    project.ok("prepare --set name=other --set data.append_eod=false");
    project.ok("prepare");
    let users = project.glob("prepared/.trainctl/users/*");
    let other = users.iter().find(|file| fs::read_to_string(file).unwrap().starts_with("# other")).unwrap();
    let other = format!("*/{}", other.file_name().unwrap().display());
    let mut rules = with_each_error(&[
        ("open", "*/tokenizer_config.json"),
        ("opendir", "*/done"),
        ("open", "*/done/*"),
        ("getattr", "*/shards/*.bin"),
        ("open", "*/shards/*.idx"),
        ("read", "*/shards/*.idx"),
        ("open", "*/manifest.json"),
        ("opendir", "*/users"),
        ("open", &other),
    ]);
    for lie in ["zeros", "empty"] {
        rules.extend(
            ["*/tokenizer_config.json", "*/done/*", "*/shards/*.idx", &other]
                .map(|pattern| format!("read {lie} {pattern}")),
        );
    }
    rules.push("readdir empty */users".to_owned());
    fails_and_changes_nothing(&project, "prepare --clean", &rules);
}

#[test]
fn fuse_faults_in_indexed_data_never_shrink_the_blend() {
    let project = with_data(Habits::Plain);
    project.ok(TOKENIZE);
    project.ok(&TOKENIZE.replace("out/x", "out/sub/y"));
    for extension in ["bin", "idx"] {
        let file = |name: &str| project.on_disk(&format!("out/sub/{name}.{extension}"));
        fs::rename(file("y_text_document"), file("y")).unwrap();
    }
    project.write("list.json", r#"["out/x_text_document", "out/sub/y"]"#);
    for data in ["prefixes = ['out']", "prefixes = []\nmanifest = 'list.json'"] {
        project.set(&format!("[data]\nsources = []\n{data}")).ok("prepare");
        assert_eq!(project.manifest().len(), 2);
        fails_and_changes_nothing(
            &project,
            "prepare",
            &with_each_error(&[("getattr", "*/y.idx"), ("getattr", "*/out/sub")]),
        );
    }
}

#[test]
fn fuse_faults_do_not_run_a_finished_step_again() {
    let project = with_data(Habits::Plain);
    project.write("model/in", "");
    project.set(
        "prepare = [{ name = 'it', command = ['sh', '-c', 'echo >>made'], inputs = ['model'], outputs = ['made'] }]",
    );
    project.ok("prepare");
    let targets = [("getattr", "*/made"), ("getattr", "*/model/in"), ("open", "*/.runtime/*/done/*")];
    fails_and_changes_nothing(&project, "prepare", &with_each_error(&targets));
    project.ok("prepare");
    assert_eq!(project.lines("made").len(), 1);
}

#[test]
fn fuse_that_is_unavailable_behind_a_link_among_the_sources_is_missed() {
    let project = Project::scripted_on(Process, OnMount::Checkpoints, Habits::Plain, &[]);
    project.write_byte_tokenizer();
    project.write_rows("corpus/a.jsonl", &[("a", "web")]);
    project.write_rows("ckpt-data/b.jsonl", &[("b", "web")]);
    symlink(project.path("ckpt-data"), project.dir.join("corpus/more")).unwrap();
    symlink(&project.mount().point, project.dir.join("corpus/whole")).unwrap();
    project.set("checkpoints.dir = 'local'\n[data]\nsources = ['corpus']\ntokenizer = 'tokenizer'").ok("prepare");
    project.mount().unmount();
    project.run("prepare --clean").exits(1).says("is not mounted");
    project.remove_host_records();
    project.run("prepare --clean").exits(1).says("corpus/more: it is a link to nothing");
    assert_eq!((project.manifest().len(), project.files_in("prepared/shards").len()), (2, 4));
}

/// Starts preparing a share of the data through a second mount, and hangs it while its first shard is still in its work
/// folder.
fn share_at_work(project: &Project) -> (FaultyMount, Running) {
    let host = FaultyMount::new(&project.mount().disk, &project.root().join("other"), Habits::BeeGfs);
    host.set(&["fsync hang */work/*"]);
    let mut command = project.command("prepare --shard 0/2");
    command.current_dir(host.point.join("run"));
    let share = Running::spawn(command);
    eventually("the share's first shard", || (host.fired() > 0).then_some(()));
    (host, share)
}

#[test]
fn fuse_whose_locks_fall_short_keeps_the_work_of_a_share_beside_a_plain_prepare() {
    for locks in ["granted", "ENOLCK", "ENOSYS"] {
        let project = with_data(Habits::Plain);
        project.mount().set(&[&format!("flock {locks} *")]);
        let (host, share) = share_at_work(&project);
        project.ok("prepare").says("its work is left alone");
        project.run("prepare --clean").exits(1).says(&format!("pid {} on", share.pid()));
        host.heal();
        share.finish().exits(0);
        project.ok("prepare --clean");
        assert!(project.manifest().len() == 3 && !project.exists("prepared/.trainctl/work"));
    }
}

#[test]
fn fuse_is_cleared_of_what_a_killed_share_has_left() {
    let project = with_data(Habits::BeeGfs);
    let (host, share) = share_at_work(&project);
    project.ok("prepare");
    send(share.pid(), Signal::SIGKILL);
    host.heal();
    share.finish();
    assert!(project.exists("prepared/.trainctl/work"));
    project.ok("prepare");
    assert!(!project.exists("prepared/.trainctl/work"));
}

#[test]
fn fuse_without_locks_lets_no_two_write_one_dataset_or_one_download() {
    let mut project = with_data(Habits::Plain);
    project.mount().set(&["flock granted *", "fsync hang */.x_text_document.part/*"]);
    let first = project.spawn(TOKENIZE);
    eventually("its files", || glob::glob(project.on_disk("out/.*/*/.trainctl-part-*").to_str()?).ok()?.next()?.ok());
    project.run(TOKENIZE).exits(1).says(&format!("pid {} on", first.pid()));
    project.mount().set(&["flock granted *"]);
    first.finish().exits(0);

    let answers = Arc::new(AtomicBool::new(false));
    let may_answer = answers.clone();
    let server = Server::start(move |request| {
        eventually("its turn", || may_answer.load(Ordering::SeqCst).then_some(()));
        Server::file(request, "1", b"text")
    });
    project.env.push(("NO_PROXY".to_owned(), "127.0.0.1".to_owned()));
    let line = format!("data download {}/file -o fetched", server.address);
    let first = project.spawn(&line);
    eventually("its request", || project.exists("fetched/.file.part").then_some(()));
    let second = project.spawn(&line);
    second.until_it_says(&format!("waiting for pid {} on", first.pid()));
    answers.store(true, Ordering::SeqCst);
    [first, second].into_iter().for_each(|running| _ = running.finish().exits(0));
    assert_eq!(project.read("fetched/file"), "text");
}

#[test]
fn fuse_without_locks_has_a_second_prepare_wait_for_a_step_and_not_end_it() {
    let project = with_data(Habits::Plain);
    project.set(
        "prepare = [{ name = 'it', command = ['sh', '-c', 'touch began; until test -e go; do sleep 0.1; done'] }]",
    );
    project.mount().set(&["flock ENOLCK */tasks/????????????????/lock"]);
    let first = project.spawn("prepare --steps-only");
    eventually("the step", || project.exists("began").then_some(()));
    let second = project.spawn("start --foreground");
    second.until_it_says(&format!("waiting for pid {} on", first.pid()));
    project.write("go", "");
    first.finish().exits(0);
    second.finish();
}

#[test]
fn a_teammate_can_prepare_in_a_shared_folder_and_cannot_open_its_locks() {
    let project = Project::scripted(Process, &[]);
    project.write_byte_tokenizer();
    project.write_rows("corpus/a.jsonl", &[("a", "web")]);
    project.set("[data]\nsources = ['corpus']\ntokenizer = 'tokenizer'").ok("prepare");
    let project = project.owned_by_non_root();
    for lock in project.glob("prepared/.trainctl/*.lock") {
        std::os::unix::fs::chown(&lock, Some(0), Some(0)).unwrap();
        assert_eq!(lock.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    project.write_rows("corpus/b.jsonl", &[("b", "web")]);
    project.ok("prepare --clean").says("converted 2 files");
}
