//! Creates a release's archive, and unpacks one as if it had been created on this machine.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::Regex;
use serde_json::{Map, Value, json};

use super::STATE;
use crate::harness::Runtime::Process;
use crate::harness::*;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
const OF_THE_SHIM: [&str; 5] =
    ["src/shim/program", "src/shim/protocol.rs", "src/shim/roles.rs", "src/sys/procfs.rs", "src/sys/raw.rs"];
const CONFIG: &str = r#"
job.env.BLEND = "{{data.blend_file}}"
checkpoints = { keep_last = 2, keep_every = 5, keep_best = 1 }
data = { sources = ["corpus"], validation = ["heldout.jsonl"], tokenizer = "tokenizer", category_column = "category" }
"#;

pub struct Archive(PathBuf);

#[track_caller]
fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}

fn host() -> String {
    nix::unistd::gethostname().unwrap().into_string().unwrap()
}

/// Lists every command, option and config key.
pub fn interface(project: &Project) -> Vec<String> {
    let (mut names, mut commands) = (crate::shipped::keys(&project.ok("schema").json()), vec![String::new()]);
    let (option, command) =
        (Regex::new(r"(?m)^ {2,6}(?:(-\w), )?(--[\w-]+)").unwrap(), Regex::new(r"(?m)^  ([a-z-]+) ").unwrap());
    while let Some(words) = commands.pop() {
        let help = project.ok(&format!("{words}-h")).stdout;
        for found in option.captures_iter(&help) {
            names.extend(found.iter().skip(1).flatten().map(|name| format!("{words}{}", name.as_str())));
        }
        // The commands are listed under one heading or several, before the options.
        let listed = help.split_once("\nOptions:").map_or("", |(before, _)| before);
        let below = command.captures_iter(listed).filter(|found| &found[1] != "help");
        commands.extend(below.map(|found| format!("{words}{} ", &found[1])));
    }
    names
}

impl Archive {
    pub fn released() -> Vec<Self> {
        let mut files: Vec<_> =
            fs::read_dir(format!("{SOURCE}/tests/released")).unwrap().map(|file| file.unwrap().path()).collect();
        files.sort();
        assert!(!files.is_empty());
        files.into_iter().map(Self).collect()
    }

    /// Archives a run that had a crash, a stop, a pin and a rollback, and whose third attempt is held before its first
    /// step.
    pub fn make(folder: &Path) -> Self {
        let options = "--save-interval=5 --best-at=10 --step-time=0.05 --fail-at=8 --faulty-launches=1";
        let project = Project::scripted(Process, &options.split(' ').collect::<Vec<_>>());
        project.restart_at_once().set(CONFIG).write_byte_tokenizer();
        project.write_rows("corpus/a.jsonl", &[("a page", "web"), ("f(x)", "code")]);
        project.write_rows("heldout.jsonl", &[("held out", "web")]);
        let mut said = Map::from_iter([("--help".to_owned(), json!(interface(&project)))]);
        let mut ask = |command: &str| said.insert(command.to_owned(), project.ok(&format!("{command} --json")).json());

        project.ok("start");
        project.until_step(17);
        ask("graceful-stop");
        project.assert_nothing_left();
        ["checkpoints verify --deep", "checkpoints pin 5", "rollback --to 10"]
            .iter()
            .for_each(|line| drop(project.ok(line)));
        project.hold("step");
        project.ok("start");
        project.until_attempt(3);
        project.until_event("training_began", 3);
        ask("status");
        project.kill_supervisor();
        project.processes().into_iter().for_each(|pid| send(pid, nix::sys::signal::Signal::SIGSTOP));
        ["events", "checkpoints list", "prune --dry-run", "report", "explain", "prepare"]
            .into_iter()
            .for_each(|command| drop(ask(command)));

        project.write("release.json", json!({ "dir": project.dir, "host": host(), "said": said }).to_string());
        run(Command::new("cp").current_dir(SOURCE).args(["-r", "--parents"]).args(OF_THE_SHIM).arg(&project.dir));
        let file = folder.join(concat!(env!("CARGO_PKG_VERSION"), ".tar.gz"));
        // The POSIX format keeps nanosecond times, which tie the checksums to a particular save.
        let mut tar = project.shell("tar");
        tar.args(["--format=posix", "--owner=0", "--group=0", "--numeric-owner"]);
        let left_out = ["trainctl-shim", "control.sock", "cache.json", "__pycache__", "report.html"];
        run(tar.args(left_out.map(|name| format!("--exclude={name}"))).arg("-czf").arg(&file).arg("."));
        Self(file)
    }

    pub fn keep(&self) {
        let kept = Path::new(SOURCE).join("tests/released").join(self.0.file_name().unwrap());
        assert!(!kept.exists(), "{} is released; raise the version first", kept.display());
        fs::copy(&self.0, kept).unwrap();
    }

    /// Unpacks the project, and edits it to look as if it ran in this folder and on this host, before the last boot.
    pub fn unpack(&self) -> Project {
        let project = Project::empty(Process, "run");
        run(project.shell("tar").arg("--no-same-owner").arg("-xzf").arg(&self.0));
        let made: Value = serde_json::from_str(&project.read("release.json")).unwrap();
        let written = [".runtime/**/*", "ckpt.trainctl/**/*.json", "prepared/**/*.json", "release.json"];
        for file in written.iter().flat_map(|pattern| project.glob(pattern)) {
            // The metrics store is binary, and names no folder or host.
            let Ok(text) = String::from_utf8(fs::read(&file).unwrap()) else { continue };
            let text = text.replace(made["dir"].as_str().unwrap(), project.dir.to_str().unwrap());
            let text = text.replace(&made["host"].to_string(), &json!(host()).to_string());
            if !file.to_str().unwrap().contains("/iter_") {
                fs::write(&file, if file.ends_with("boot") { "an earlier one" } else { &text }).unwrap();
            }
        }
        // An archive cannot keep a file's ctime, which trainctl uses to recognize an unchanged source.
        for file in project.glob("prepared/.trainctl/done/*.json") {
            let mut record: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
            for input in record["inputs"].as_array_mut().unwrap() {
                let source = project.dir.join(input["path"].as_str().unwrap()).metadata().unwrap();
                (input["stamp"]["times"][2], input["stamp"]["times"][3]) =
                    (source.ctime().into(), source.ctime_nsec().into());
            }
            fs::write(file, record.to_string()).unwrap();
        }
        project
    }
}

/// Builds the release's shim, and uses it to rerun the unfinished attempt with the release's probe.
pub fn revive_the_shim(project: &Project) -> Running {
    let folder = project.glob(&format!("{STATE}/attempts/3-*/node0/spec"))[0].parent().unwrap().to_owned();
    let mut rustc = Command::new("rustc");
    rustc.arg(project.dir.join("src/shim/program/main.rs")).args(["--edition=2024", "--cap-lints=allow", "-o"]);
    run(rustc.arg(folder.join("trainctl-shim")));
    fs::remove_file(folder.join("claim")).unwrap();
    ["job.log", "shim.events", "probe.events"].iter().for_each(|name| fs::write(folder.join(name), "").unwrap());
    fs::write(folder.join("boot"), fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim()).unwrap();
    let mut shim = project.shell(folder.join("trainctl-shim"));
    shim.arg("run").arg(&folder).env("TRAINCTL_ATTEMPT_ID", folder.parent().unwrap().file_name().unwrap());
    Running::spawn(shim)
}
