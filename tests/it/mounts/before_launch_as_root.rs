//! Tests what `check` finds out about each file system, and prewarming the page cache on one that behaves like BeeGFS.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::harness::Runtime::Process;
use crate::harness::*;

const SIZE: u64 = 3 << 20;

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names
}

fn findings(report: &Value, list: &str) -> Vec<String> {
    serde_json::from_value(report[list].clone()).unwrap()
}

#[test]
fn fuse_that_is_missing_is_reported_once_and_nothing_is_created_below_it() {
    let project = Project::scripted_on(Process, OnMount::Checkpoints, Habits::Plain, &["--tag={{data.blend_file}}"]);
    let (point, config) = (project.mount().point.display().to_string(), project.read("trainctl.toml"));
    let data = "[data]\ntokenizer = 'tokenizer'\nsources = ['corpus']";
    project.write_byte_tokenizer();
    project.write_rows("corpus/a.jsonl", &[("a", "web")]);
    project.set(&format!("{data}\noutput = '{point}/prepared'")).ok("prepare");
    project.mount().unmount();
    for keys in [
        format!("checkpoints = {{ dir = '{point}/run/ckpt', state_dir = '{point}/state' }}"),
        format!("checkpoints.state_dir = '{point}/state'"),
        format!("data.output = '{point}/prepared'"),
        format!("data.sources = ['{point}/corpus/*']"),
        format!("download = [{{ url = 'http://127.0.0.1:1/file', output = '{point}/fetched' }}]"),
        format!("docker = {{ image = 'none', mounts = ['{point}:/data'] }}"),
        format!("runtime_dir = '{point}/runtime'"),
        format!("workdir = '{point}/run'"),
    ] {
        project.write("trainctl.toml", &config);
        project.set(&format!("checkpoints.dir = 'local'\n{data}")).set(&keys);
        for line in ["check", "start", "prepare", "prewarm --set prewarm=[{kind='page-cache'}]"] {
            let Outcome { stdout, stderr, .. } = project.run(line).exits(1);
            let said = stdout + &stderr;
            assert_eq!(said.matches(&format!("{point} is not mounted")).count(), 1, "{line} with {keys}: {said}");
            assert!(names_in(Path::new(&point)).is_empty() && !project.exists("local"), "{line} with {keys}");
        }
    }
}

#[test]
fn a_new_nested_folder_is_made_with_a_warning_only_below_an_empty_one() {
    // The warning applies only to the root file system, so the folder has to be there.
    let (project, disk) = (Project::scripted(Process, &[]), tempfile::tempdir_in("/").unwrap());
    let warns = |below: &str| {
        let dir = disk.path().join(below);
        let said = project.ok(&format!("check --set checkpoints.dir={}", dir.display())).stdout;
        assert!(dir.is_dir());
        said.contains("looks like an empty mount point")
    };
    assert_eq!([warns("a/ckpt"), warns("b/ckpt"), warns("b/ckpt/below")], [true, false, false]);
}

#[test]
fn fuse_that_lacks_what_a_run_needs_fails_the_check() {
    let project = Project::scripted_on(Process, OnMount::Checkpoints, Habits::Plain, &[]);
    project.ok("check");
    let before = names_in(&project.on_disk("ckpt").with_file_name(""));
    assert_eq!(before, ["ckpt"]);
    for (rule, what) in [
        ("mkdir EIO *", "create a folder"),
        ("create EOPNOTSUPP */first", "create a file"),
        ("write EIO */first", "write to a file"),
        ("fsync EINVAL */first", "sync a file"),
        ("read zeros */first", "read a file back"),
        ("rename EOPNOTSUPP */second", "rename a file over another"),
        ("rename EXDEV */inner/file", "move a file to another folder"),
        ("rename EXDEV */moved", "rename a folder"),
        ("readdir once:empty */moved", "list a folder"),
        ("unlink once:EPERM */file", "remove a file"),
    ] {
        project.mount().set(&[rule]);
        project.run("check").exits(1).says(&format!("cannot {what} in")).says("move checkpoints.dir");
        assert_eq!(names_in(&project.on_disk("ckpt").with_file_name("")), before, "{rule}");
    }
    project.mount().set(&["rename EOPNOTSUPP *"]);
    project.run("start").exits(1).says("cannot rename");
    assert!(!project.exists("launches"));
}

#[test]
fn fuse_that_lacks_what_a_run_can_do_without_passes_the_check() {
    let project = Project::scripted_on(Process, OnMount::Checkpoints, Habits::Plain, &[]);
    project.mount().set(&["flock ENOLCK *", "statfs EIO *", "link,symlink,mknod EPERM *", "rename_flags EINVAL *"]);
    let warnings = findings(&project.ok("check --json").json(), "warnings").concat();
    assert!(warnings.contains("has no locks") && warnings.contains("does not report its free space"), "{warnings}");
    let project = Project::scripted_on(Process, OnMount::Everything, Habits::BeeGfs, &[]);
    assert!(!project.ok("check").stdout.contains("file system"));
}

#[test]
fn a_runtime_dir_that_runs_no_program_fails_the_check() {
    let project = Project::scripted(Process, &[]);
    let _disk = SmallDisk::mount(project.dir.join(".runtime"), "size=100m,noexec");
    project.run("check").exits(1).says("`noexec`").says("move runtime_dir").says("Found 1 problem.");
}

#[test]
fn fuse_is_no_place_for_trainctl_itself() {
    let project = Project::scripted_on(Process, OnMount::Checkpoints, Habits::BeeGfs, &[]);
    fs::copy(project.binary(), project.mount().disk.join("trainctl")).unwrap();
    let mut check = project.shell(project.mount().point.join("trainctl"));
    check.arg("check");
    Running::spawn(check).finish().exits(0).says("warning: trainctl itself");
}

/// Creates a project with a dataset of `SIZE` bytes, and a prewarm for that dataset.
fn with_a_dataset() -> Project {
    let project = Project::scripted_on(Process, OnMount::Everything, Habits::BeeGfs, &["--tag={{data.blend_file}}"]);
    project.write_byte_tokenizer();
    project.write_rows("rows.jsonl", &vec![("x".repeat(1023).as_str(), ""); usize::try_from(SIZE / 2048).unwrap()]);
    project.ok("data tokenize --tokenizer-model tokenizer --append-eod --input rows.jsonl --output-prefix x");
    project.set("prewarm = [{ kind = 'page-cache' }]\n[data]\nprefixes = ['x_text_document']\ntokenizer = 'tokenizer'");
    project.mount().unmount();
    project.mount().mount();
    project
}

fn cached(project: &Project, extension: &str) -> u64 {
    let mut fincore = project.shell("fincore");
    fincore.args(["--bytes", "--noheadings", "--output=RES", &format!("x_text_document.{extension}")]);
    Running::spawn(fincore).finish().exits(0).json().as_u64().unwrap()
}

#[test]
fn fuse_like_beegfs_is_really_cached_and_a_check_leaves_it_so() {
    let project = with_a_dataset();
    let stays_cached = || {
        let report = project.ok("prewarm --json").json()[0].clone();
        assert_eq!(report["unmeasured_bytes"], 0);
        let before = [cached(&project, "bin"), cached(&project, "idx")];
        project.ok("check");
        project.ok("prepare");
        let is_whole = before[0] == SIZE && before[1] > 0 && report["resident_bytes"] == report["bytes"];
        is_whole && [cached(&project, "bin"), cached(&project, "idx")] == before
    };
    // A kernel may reclaim pages at any moment, whereas a plain read would drop them in every round.
    assert!((0..5).any(|_| stays_cached()));
}

#[test]
fn fuse_that_fails_under_a_mapping_gives_an_error_and_no_crash() {
    let project = with_a_dataset();
    project.mount().set(&["read EIO *.bin"]);
    for line in ["prewarm", "check", "data inspect x_text_document"] {
        project.run(line).exits(1).says("cannot read").says("x_text_document.bin");
    }
}

#[test]
fn fuse_like_beegfs_is_cached_and_measured_by_the_script_for_other_hosts() {
    let project = with_a_dataset();
    let script = include_str!("../../../src/prelaunch/page_cache.py");
    // An invalid `madvise` advice simulates a kernel older than 5.14.
    for script in [script.to_owned(), script.replace("= 2, 22", "= 2, 999")] {
        let run = || {
            let mut python: Command = project.shell(PLAIN_PYTHON);
            python.args(["-c", &script, "0", "x_text_document.bin"]);
            Running::spawn(python).finish()
        };
        project.mount().set(&["read EIO *.bin"]);
        run().exits(1).says("cannot read x_text_document.bin: Input/output error");
        project.mount().heal();
        run().exits(0).says(&format!("\"resident\": {SIZE}, \"unmeasured\": 0"));
        assert_eq!(cached(&project, "bin"), SIZE);
        project.mount().unmount();
        project.mount().mount();
    }
}

#[test]
fn a_file_that_the_kernel_says_nothing_about_is_not_reported_as_measured() {
    let project = Project::scripted(Process, &[]).owned_by_non_root();
    project.set("prewarm = [{ kind = 'page-cache', paths = ['theirs.bin'], max_size = '1MiB' }]");
    fs::write(project.dir.join("theirs.bin"), vec![1; 2 << 20]).unwrap();
    let report = project.ok("prewarm --json").says("cannot be measured").json()[0].clone();
    assert_eq!([&report["resident_bytes"], &report["unmeasured_bytes"]], [1 << 20, 1 << 20]);
}

#[test]
fn a_folder_of_code_that_cannot_be_read_is_not_left_unfrozen() {
    let project = Project::scripted_on(Process, OnMount::Everything, Habits::Plain, &["--steps=1"]);
    project.write("library/layers.py", "");
    project.set("job = { freeze_code = true, code = ['trainer.py', 'library'] }");
    project.mount().set(&["getattr EIO */library"]);
    project.run("start").exits(1).says("library");
    assert!(!project.exists("launches"));
}

#[test]
fn a_trial_of_the_recipe_has_no_result_until_its_log_can_be_read() {
    let project = Project::scripted_on(Process, OnMount::RuntimeDir, Habits::Plain, &[]);
    let recipe = "open('began', 'w')\nwhile not os.path.exists('go'): __import__('time').sleep(0.02)";
    project.set("job.script = 'recipe.py'").write_a_recipe(recipe);
    let check = project.spawn("check --recipe");
    eventually("the recipe", || project.exists("began").then_some(()));
    project.mount().set_until_fired(&["open,read EIO */tasks/*/job.log trainctl"]);
    project.write("go", "");
    let_the_fault_last(2);
    project.mount().heal();
    check.finish().exits(0).says("The recipe reached pretrain()");
}
