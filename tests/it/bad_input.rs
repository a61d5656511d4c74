//! Tests that unusual or bad input either works, or gives an error with the cause and the fix and leaves nothing
//! running.

use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

#[test]
fn a_typo_is_shown_with_its_line_and_the_nearest_key() {
    let project = Project::empty(Process, "run");
    project.write("trainctl.toml", "name = \"a\"\n[job]\nscript = \"a.py\"\n[checkpoint]\ndir = \"c\"\n");
    project.run("start").exits(2).says("trainctl.toml: line 4").says("Did you mean `checkpoints`?");
    project.run("start --set nonsense").exits(2).says("key=value");
    project.run("start -c missing/a.toml").exits(2).says("does not exist");
    project.write("trainctl.toml", "name = “a”");
    project.run("start").exits(2).says("retype its quotes");
    project.write("trainctl.toml", [0xd1, 0xb5, 0, 0xff]);
    project.run("start").exits(2).says("UTF-8");
    assert!(!project.exists(".runtime"));
}

#[test]
fn a_config_saved_on_windows_runs() {
    let project = Project::scripted(Process, &["--steps=2"]);
    project.write("trainctl.toml", format!("\u{feff}{}", project.read("trainctl.toml").replace('\n', "\r\n")));
    project.ok("start --foreground").says("finished at step 2");
    project.write("trainctl.toml", project.read("trainctl.toml").replace('\n', ""));
    project.ok("start --dry-run").says("--steps=2");
}

#[test]
fn all_that_is_missing_is_named_in_one_report() {
    let mut project = Project::scripted(Process, &[]);
    project.env.push(("DOCKER_HOST".to_owned(), format!("unix://{}/no.sock", project.dir.display())));
    project.configure(toml! {
        [job]
        script = "typo.py"
        [docker]
        image = "any"
        mounts = ["/no/such/folder"]
    });
    project
        .run("start")
        .exits(1)
        .says("typo.py does not exist")
        .says("/no/such/folder")
        .says("cannot reach Docker")
        .says("systemctl start docker");
    assert!(!project.exists(".runtime") && project.status()["state"] == "new");
}

#[test]
fn a_log_with_a_100_mb_line_of_invalid_utf8_is_read_and_kept() {
    let project = Project::scripted(Process, &["--garbage=100000000"]);
    project.hold("step");
    project.ok("start");
    project.until_event("training_began", 1);
    // Limit the data segment instead of measuring RSS, which is mostly code and varies with what the kernel maps.
    let supervisor = project.status()["supervisor_pid"].clone();
    let limit_its_data = |bytes: &str| {
        let limit = [format!("--pid={supervisor}"), format!("--data={bytes}:")];
        assert!(project.shell("prlimit").args(limit).status().unwrap().success(), "the supervisor has died");
    };
    let status = std::fs::read_to_string(format!("/proc/{supervisor}/status")).unwrap();
    let data_kb: u64 = status.split("VmData:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    limit_its_data(&((data_kb + 16_000) * 1024).to_string());
    project.release("step");
    project.until_step(3);
    project.hold("save");
    let stop = project.spawn("graceful-stop --json");
    project.until_event("signalled", 1);
    assert_eq!(project.status()["supervisor_pid"], supervisor, "it ran out of memory");
    limit_its_data("unlimited");
    project.release("save");
    assert_eq!(saved_step(&project, &stop.finish().exits(0).json()), project.trained());
    let log = project.command("logs").output().unwrap().stdout;
    assert_eq!(memchr::memchr_iter(0xff, &log).count(), 100_000_000);
}

#[test]
fn a_lost_tracker_never_means_a_silent_start_from_zero() {
    let project = Project::scripted(Process, &["--steps=3"]);
    project.ok("start --foreground");
    project.remove("ckpt/latest_checkpointed_iteration.txt");
    project.remove("ckpt/latest_train_state.pt");
    project.ok("start --foreground -- --steps=5").says("pointed the tracker files at step 3");
    assert_eq!(project.lines("launches"), ["0", "3"]);
    project.assert_nothing_left();
}

#[test]
fn damaged_state_does_not_keep_a_job_from_being_stopped() {
    let project = Project::scripted(Process, &[]);
    project.start_training();
    project.kill_supervisor();
    let journal = ".runtime/trainctl/journal.jsonl";
    project.write(journal, project.read(journal) + "\0\0\0\n{\"at\":\"2026-");
    project.write(".runtime/trainctl/cache.json", "{");
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
}

#[test]
fn a_journal_that_cannot_grow_does_not_keep_a_job_from_being_stopped() {
    let project = Project::scripted(Process, &[]);
    project.start_training();
    project.kill_supervisor();
    // A file size limit simulates a full disk for this supervisor only.
    let mut limited = project.shell("bash");
    limited
        .args(["-c", "(trap '' XFSZ; ulimit -f 1; exec \"$0\" start --foreground) 2>&1 | cat"])
        .arg(project.binary());
    let limited = Running::spawn(limited);
    limited.until_it_says("cannot write the journal");
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
    let journal = project.read(".runtime/trainctl/journal.jsonl");
    assert!(journal.contains("launched") && !journal.contains("stop_requested"));
    assert_eq!(project.status()["state"], "stopped");
}

#[test]
fn a_huge_file_where_a_small_one_belongs_is_refused_unread() {
    let project = Project::scripted(Process, &[]);
    std::fs::File::create(project.dir.join("huge")).and_then(|file| file.set_len(1 << 40)).unwrap();
    let cases = [
        ("start -c huge", 4),
        ("start --set docker.image=any --set docker.hostfile=huge", 4),
        ("plan huge --hardware H200 --devices 8", 4),
        ("prepare --set data.manifest=huge", 256),
    ];
    for (line, limit) in cases {
        let refused = project.run(line).says("huge").says(&format!("over the limit of {limit} MiB"));
        assert_ne!(refused.code, Some(0));
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let project = Project::scripted(Process, &["--steps=3"]);
    project.ok("start --foreground");
    for command in ["logs", "events", "status"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert!(
            project.command(command).stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success()
        );
    }
}
