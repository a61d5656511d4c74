//! Tests `[[copy]]`, `checkpoints copy`, `checkpoints fetch` and `checkpoints verify PATH`, on a folder and on S3.

use std::fs;
use std::os::unix::fs::FileExt;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::Runtime::Process;
use crate::harness::*;

/// A file of this size is sent in six parts.
const LARGE: &str = "--shard-size=45000000";
const PART: u64 = 8 << 20;

fn finished(options: &[&str]) -> Project {
    let project = Project::scripted_in(Process, "训练 run", options);
    project.ok("start --foreground");
    project.until_at_rest();
    project
}

/// The files of a checkpoint or of a copy, by name.
fn contents(project: &Project, folder: &str) -> Vec<(String, Vec<u8>)> {
    let files = fs::read_dir(project.dir.join(folder)).unwrap().flatten();
    let mut files: Vec<_> =
        files.map(|file| (file.file_name().display().to_string(), fs::read(file.path()).unwrap())).collect();
    files.retain(|(name, _)| name != "trainctl-copy.json");
    files.sort();
    files
}

fn lose_the_run(project: &Project) {
    project.until_at_rest();
    for folder in ["ckpt", "ckpt.trainctl", ".runtime"] {
        fs::remove_dir_all(project.dir.join(folder)).unwrap();
    }
}

fn a_lost_run_is_told_of_its_copy_and_resumes_from_it(project: &Project, to: &str) {
    project.set(&format!(
        "checkpoints.keep_last = 1\n[[copy]]\nto = '{to}'\nevery = 20\n\
         [[on_checkpoint]]\nname = 'eval'\ncommand = ['sh', '-c', 'sleep 0.5; echo \"$0\"', '{{\"acc\": 0.25}}']"
    ));
    project.ok("start");
    project.ok("wait");
    let place = to.replace("{{name}}", "scripted");
    let copies = project.ok(&format!("checkpoints verify {place} --json")).json();
    assert_eq!(copies.as_array().unwrap().iter().map(|copy| &copy["step"]).collect::<Vec<_>>(), [20, 40]);
    let saved = contents(project, "ckpt/iter_0000040");
    let origin = project.ok("checkpoints show 40 --json").json();
    assert!(origin["copies"][0].as_str().unwrap().ends_with(&format!("{place}/iter_0000040")), "{origin}");

    lose_the_run(project);
    project.run("start").exits(1).says("trainctl checkpoints fetch 40");
    project.run("checkpoints fetch 30").exits(1).says("it has").says("20");
    project.ok("checkpoints fetch 40");
    assert!(contents(project, "ckpt/iter_0000040") == saved);
    project.ok("checkpoints verify --deep");
    assert_eq!(project.checkpoint(40)["results"], json!({ "acc": 0.25 }));
    assert_eq!(project.ok("checkpoints show 40 --json").json()["config"], origin["config"]);
    project.ok("start -- --steps=60").says("resuming from step 40");
    project.ok("wait");
    project.ok(&format!("checkpoints verify {place}/iter_0000060"));
    assert_eq!((project.launches(), project.checkpoint(60)["results"].clone()), (vec![0, 40], json!({ "acc": 0.25 })));
}

#[test]
fn a_lost_run_comes_back_from_a_folder() {
    let project = Project::scripted(Process, &["--save-interval=10", "--steps=40"]);
    a_lost_run_is_told_of_its_copy_and_resumes_from_it(&project, "副本/{{name}}");
}

#[test]
fn a_lost_run_comes_back_from_minio_and_the_login_is_never_stored() {
    let mut project = Project::scripted(Process, &["--save-interval=20", "--steps=40", "--shard-size=9000000"]);
    let mut minio = Minio::of(&mut project);
    a_lost_run_is_told_of_its_copy_and_resumes_from_it(&project, "s3://bucket/副本+1/{{name}}");
    project.run("start --fresh").exits(1).says("would overwrite");
    minio.kill();
    project.run("start --fresh").exits(1).says("cannot be reached");
    project.until_at_rest();
    let mut grep = project.shell("grep");
    grep.args(["-r", Minio::PASSWORD, "."]);
    Running::spawn(grep).finish().exits(1);
}

#[test]
fn a_damaged_copy_fails_to_verify_is_not_fetched_and_is_repaired() {
    let project = finished(&["--steps=10", "--shard-size=100000"]);
    let saved = contents(&project, "ckpt/iter_0000010");
    let shard = project.dir.join("copies/iter_0000010/__0_0.distcp");
    let open = || fs::File::options().write(true).open(&shard).unwrap();
    let damages: [(&dyn Fn(), &str); 3] = [
        (&|| open().write_all_at(&[0; 64], 5000).unwrap(), "does not match its checksum"),
        (&|| open().set_len(5000).unwrap(), "has 5000 bytes"),
        (&|| fs::remove_file(&shard).unwrap(), "is missing"),
    ];
    let elsewhere = Project::empty(Process, "no config");
    let verify = || {
        let mut command = elsewhere.command("checkpoints verify");
        command.arg(shard.parent().unwrap());
        Running::spawn(command).finish()
    };
    for (damage, expected) in damages {
        project.ok("checkpoints copy 10 --to copies");
        verify().exits(0);
        damage();
        verify().exits(1).says(expected);
        fs::rename(project.dir.join("ckpt/iter_0000010"), project.dir.join("away")).unwrap();
        project.run("checkpoints fetch 10 --from copies").exits(1).says(expected);
        assert!(project.steps_on_disk().is_empty());
        fs::rename(project.dir.join("away"), project.dir.join("ckpt/iter_0000010")).unwrap();
    }

    // A checkpoint that has rotted never replaces its good copy, and is mended from it.
    project.ok("checkpoints copy 10 --to copies");
    project.rot(10);
    project.run("checkpoints copy 10 --to more").exits(1);
    assert!(!project.exists("more/iter_0000010"));
    project.ok("checkpoints fetch 10 --from copies");
    assert!(contents(&project, "ckpt/iter_0000010") == saved);
    assert_eq!(project.steps_set_aside(), [10]);
}

#[test]
fn a_copy_replaces_nothing_that_belongs_to_somebody_else() {
    let project = finished(&["--steps=10"]);
    project.write("theirs/iter_0000010/model.bin", "theirs");
    project.run("checkpoints copy 10 --to theirs").exits(1).says("not a copy that trainctl made");
    project.run("checkpoints copy 10 --to ckpt/inside").exits(2).says("within the run's own checkpoints");
    project.run("checkpoints copy 11 --to copies").exits(1).says("no checkpoint of step 11");
    project.run("checkpoints verify theirs/iter_0000010").exits(1).says("has no checksums");
    project.ok("checkpoints copy 10 --to copies");
    let before = project.files_in("copies");
    project.ok("start --foreground --set name=other --set checkpoints.dir=other");
    project
        .run("checkpoints copy 10 --to copies --set name=other --set checkpoints.dir=other")
        .exits(1)
        .says("run scripted");
    assert!(project.files_in("copies") == before && project.read("theirs/iter_0000010/model.bin") == "theirs");
}

#[test]
fn a_manifest_cannot_make_a_fetch_write_outside_the_checkpoint() {
    let project = finished(&["--steps=10"]);
    project.ok("checkpoints copy 10 --to copies");
    let manifest = project.read("copies/iter_0000010/trainctl-copy.json");
    lose_the_run(&project);
    for bad in [manifest.replace("metadata.json", "../../../escaped"), manifest[..100].to_owned(), String::new()] {
        project.write("copies/iter_0000010/trainctl-copy.json", bad);
        project.run("checkpoints fetch 10 --from copies").exits(1).says("trainctl-copy.json");
        project.run("checkpoints verify copies").exits(1);
        assert!(!project.exists("ckpt/iter_0000010"));
    }
}

#[test]
fn a_fetch_leaves_the_step_that_a_job_has_saved_again_meanwhile() {
    let project = finished(&["--steps=20", "--save-interval=10", "--shard-size=4000000"]);
    project.ok("checkpoints copy 20 --to copies");
    project.ok("rollback --to 10");
    let before = project.files_in("ckpt.trainctl/transfers");
    let fetch = project.spawn("checkpoints fetch 20 --from copies --bandwidth 1MB");
    eventually("the transfer", || (project.files_in("ckpt.trainctl/transfers").len() > before.len() + 1).then_some(()));
    send(fetch.pid(), Signal::SIGSTOP);

    project.hold("exit");
    project.ok("start");
    project.until_held("exit");
    let saved_again = contents(&project, "ckpt/iter_0000020");
    send(fetch.pid(), Signal::SIGCONT);
    fetch.finish().exits(1).says("a job is using the checkpoint folder");
    assert!(contents(&project, "ckpt/iter_0000020") == saved_again);
}

/// Begins a slow copy, and kills it once two parts have been logged as written.
fn interrupt_a_copy(project: &Project, to: &str) {
    let copy = project.spawn(&format!("checkpoints copy 1 --to {to} --bandwidth 8MB"));
    eventually("two parts", || {
        let logs = project.files_in("ckpt.trainctl/transfers");
        logs.values().any(|log| String::from_utf8_lossy(log).matches("distcp\",\"index").count() >= 2).then_some(())
    });
    send(copy.pid(), Signal::SIGKILL);
    assert_eq!(copy.finish().code, None);
}

#[test]
fn an_interrupted_copy_to_a_folder_is_not_visible_and_goes_on() {
    let project = finished(&["--steps=1", LARGE]);
    interrupt_a_copy(&project, "copies");
    assert!(!project.exists("copies/iter_0000001"));
    project.run("checkpoints fetch 1 --from copies").exits(1).says("never finished");

    // A power cut has lost one of the parts that were written.
    let staged = project.dir.join("copies/.trainctl-partial-iter_0000001/__0_0.distcp");
    let staged = fs::File::options().write(true).open(staged).unwrap();
    staged.write_all_at(&[0; 4096], PART).unwrap();
    project.ok("checkpoints copy 1 --to copies");
    assert!(contents(&project, "copies/iter_0000001") == contents(&project, "ckpt/iter_0000001"));
    // The file that was begun is the one that was finished.
    assert_eq!(staged.metadata().unwrap().len(), 45_000_000);
}

#[test]
fn an_interrupted_copy_to_minio_is_visibly_incomplete_and_sends_only_the_rest() {
    let mut project = finished(&["--steps=1", LARGE]);
    let mut minio = Minio::of(&mut project);
    interrupt_a_copy(&project, "s3://bucket");
    project.run("checkpoints verify s3://bucket").exits(1).says("never finished");
    let written = |part: &std::path::PathBuf| part.metadata().unwrap().modified().unwrap();
    let sent_before: Vec<_> = minio.parts(false).iter().map(written).collect();
    minio.kill();
    project.run("checkpoints verify s3://bucket").exits(1).says("s3://bucket");
    minio.start();

    project.ok("checkpoints copy 1 --to s3://bucket");
    project.ok("checkpoints verify s3://bucket/iter_0000001");
    assert!(minio.parts(true).iter().filter(|part| sent_before.contains(&written(part))).count() >= 2);
    assert_eq!(minio.parts(false), Vec::<std::path::PathBuf>::new());
}

#[test]
fn a_copy_keeps_to_its_bandwidth() {
    let project = finished(&["--steps=1", "--shard-size=2000000"]);
    assert!(
        project.ok("checkpoints copy 1 --to copies --bandwidth 1MB --json").json()["seconds"].as_f64() >= Some(2.0)
    );
    project.run("checkpoints copy 1 --to copies --bandwidth 200").exits(2).says("200MB");
}

#[test]
fn minio_a_login_comes_from_the_usual_files_and_each_mistake_is_named() {
    let mut project = finished(&["--steps=1"]);
    let minio = Minio::of(&mut project);
    project.run("checkpoints copy 1 --to s3://no-such-bucket/x").exits(1).says("bucket");
    project.env.retain(|(name, _)| !name.contains("ACCESS_KEY"));
    project.run("checkpoints copy 1 --to s3://bucket").exits(1).says("no login for S3");

    project.write(".aws/config", format!("[profile lab]\r\nendpoint_url = {}\r\n", minio.address()));
    project.env.retain(|(name, _)| name != "AWS_ENDPOINT_URL");
    project.env.push(("AWS_PROFILE".to_owned(), "lab".to_owned()));
    let login = |key: &str| {
        format!("\u{feff}# ours\r\n[lab]\r\naws_access_key_id={}\r\naws_secret_access_key = {key} \r\n", Minio::USER)
    };
    project.write(".aws/credentials", login("hunter2-wrong"));
    let refused = project.run("checkpoints copy 1 --to s3://bucket").exits(1).says("login");
    assert!(!refused.stderr.contains("hunter2"));
    project.write(".aws/credentials", login(Minio::PASSWORD));
    project.ok("checkpoints copy 1 --to s3://bucket");
}

#[test]
fn a_place_that_is_away_costs_no_step_and_no_checkpoint() {
    let project = Project::scripted(Process, &[]);
    project.set("checkpoints.keep_last = 1\n[[copy]]\nto = 'far/copies'");
    let before = project.start_training();
    project.write("far", "a file is in the way");
    let steps = [project.save_now(), project.save_now()];
    project.until("the warning", |status| status["warnings"].to_string().contains("far/copies"));
    project.assert_the_same_job_trains(&before);
    assert_eq!(project.steps_on_disk(), steps);
    project.remove("far");
    eventually("the pruning", || (project.steps_on_disk() == steps[1..]).then_some(()));
    project.ok(&format!("checkpoints verify far/copies/iter_{:07}", steps[0]));
}

#[test]
fn a_corrected_place_gets_the_checkpoints_that_were_waiting() {
    let project = Project::scripted(Process, &[]);
    project.set("checkpoints.keep_last = 1\n[[copy]]\nto = 'far/copies'").start_training();
    project.write("far", "a file is in the way");
    let steps = [project.save_now(), project.save_now()];
    project.ok("kill");
    project.set("[[copy]]\nto = 'near'").ok("prune");
    project.run("wait").exits(3);
    assert!(steps.iter().all(|step| project.exists(&format!("near/iter_{step:07}"))));
}

#[test]
fn a_lost_run_is_told_of_its_latest_save_and_of_a_copy_that_cannot_be_used() {
    let project = Project::scripted(Process, &["--save-interval=10", "--steps=40"]);
    project.set("[[copy]]\nto = 'copies'").ok("start");
    project.ok("wait");
    project.ok("rollback --to 10");
    project.ok("start -- --steps=25");
    project.ok("wait");
    lose_the_run(&project);
    project.run("start").exits(1).says("fetch 25");

    project.remove("copies/iter_0000030/trainctl-copy.json");
    project.run("checkpoints verify copies").exits(1).says("iter_0000030 has no trainctl-copy.json");
    project.glob("copies/iter_*/trainctl-copy.json").iter().for_each(|file| fs::write(file, "{").unwrap());
    project.run("start").exits(1).says("is damaged");
}
