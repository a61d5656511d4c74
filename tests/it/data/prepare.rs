//! Tests what `prepare` produces, and that a second run redoes only what has changed.

use std::fs;

use nix::sys::signal::Signal;

use super::*;

on_each_runtime!(start_prepares_the_data_and_hands_it_to_the_job);

/// Describes each dataset in the manifest by its split, category, text and weight.
pub fn blend(project: &Project) -> Vec<String> {
    let line = |entry: &serde_json::Value| {
        let (text, weight) = (project.text_of(entry["prefix"].as_str().unwrap()), entry["weight"].as_f64().unwrap());
        assert_eq!(
            (entry["tokens"].as_u64(), entry["documents"].as_u64()),
            (Some(text.len() as u64), Some(text.matches('$').count() as u64))
        );
        format!("{} {} {text} {weight:.3}", entry["split"].as_str().unwrap(), entry["category"].as_str().unwrap_or("-"))
    };
    project.manifest().iter().map(line).collect()
}

fn converted(project: &Project, options: &str) -> u64 {
    project.ok(format!("prepare --json {options}").trim()).json()["converted_files"].as_u64().unwrap()
}

#[test]
fn categories_get_shards_of_their_own_and_weights_that_hit_the_mix() {
    let project = with_data(Process);
    project.write("math/m.jsonl", r#"{"text": "1+1"}"#);
    project.set("[data]\nsources = ['corpus', { path = 'math', category = 'math' }]\nmix = { web = 55, math = 20 }\ntrain_tokens = '0.1K'");
    let printed = project.ok("prepare").stdout;
    let expected = [
        "train code code$ 0.250",
        "train web web one$web two$ 0.400",
        "train web web 3$ 0.150",
        "train math 1+1$ 0.200",
    ];
    assert_eq!(blend(&project), [&expected[..], &["valid - held$out$ 1.000"]].concat());
    let web: Vec<&str> = printed.lines().find(|line| line.ends_with("web")).unwrap().split_whitespace().collect();
    assert_eq!(web, ["2", "3", "22", "55.0%", "2.50", "web"]);
    assert!(project.read("prepared/prefix_category_stats.json").contains("\"math\""));
}

#[test]
fn only_what_has_changed_is_converted() {
    let project = with_data(Process);
    assert_eq!(
        [converted(&project, ""), converted(&project, ""), converted(&project, "--set data.mix.web=1")],
        [3, 0, 0]
    );
    project.write_rows("corpus/0.jsonl", &[("new", "web")]);
    assert_eq!(converted(&project, ""), 1);

    // Change the contents, but keep the size and the modification time.
    let (file, before) = (project.dir.join("corpus/b.jsonl"), project.files_in("prepared/shards"));
    let modified = file.metadata().unwrap().modified().unwrap();
    fs::write(&file, project.read("corpus/b.jsonl").replace('3', "4")).unwrap();
    fs::File::open(&file).unwrap().set_modified(modified).unwrap();
    assert_eq!(converted(&project, ""), 1);
    assert!(blend(&project).concat().contains("web 4$") && !blend(&project).concat().contains("web 3$"));
    assert!(before.iter().all(|(file, bytes)| fs::read(file).unwrap() == *bytes), "what a live run may read is gone");

    fs::remove_file(format!("{}.bin", project.manifest()[0]["prefix"].as_str().unwrap())).unwrap();
    assert_eq!([converted(&project, ""), converted(&project, "--set data.append_eod=false")], [1, 4]);
    project.write("tokenizer/tokenizer.json", project.read("tokenizer/tokenizer.json") + " ");
    assert_eq!(converted(&project, ""), 4);

    project.ok("prepare").says("`trainctl prepare --clean` deletes it");
    project.write("prepared/shards/mine.bin", "not trainctl's");
    project.ok("prepare --clean");
    assert_eq!(
        (project.files_in("prepared/shards").len(), converted(&project, "")),
        (2 * project.manifest().len() + 1, 0)
    );
}

#[test]
fn cleaning_spares_what_another_config_uses() {
    let project = with_data(Process);
    project.ok("prepare");
    project.ok("prepare --clean --set name=smoke --set data.append_eod=false").says("deleted 0 B");
    assert_eq!(converted(&project, ""), 0);
}

fn with_many_files() -> Project {
    let project = with_data(Process);
    for file in 0..70 {
        let text = format!("file {file} ").repeat(200 + file);
        project.write_rows(&format!("corpus/{file}.jsonl"), &[(text.as_str(), ["web", "code"][file % 2]); 8]);
    }
    project
}

#[test]
fn slow_killed_at_random_points_it_ends_with_the_same_bytes() {
    let (project, mut random) = (with_many_files(), fastrand::Rng::with_seed(4));
    project.ok("prepare --workers 1");
    let expected = project.files_in("prepared");
    fs::remove_dir_all(project.dir.join("prepared")).unwrap();
    let killer = Killer::new(&project);
    // A file takes about 20 changes, so four workers may need 80 before any of them has finished one.
    let is_killed = |_: &u32| killer.run(&project, "prepare --workers 4", random.u32(1..160)).is_none();
    let deaths = (0..500).take_while(is_killed).count();
    assert!((5..500).contains(&deaths), "{deaths} deaths");
    assert!(project.files_in("prepared") == expected);
    assert!(project.files_in("prepared/.trainctl/work").is_empty());
}

#[test]
fn machines_share_the_work_and_the_last_writes_the_manifest() {
    let project = with_many_files();
    project.ok("prepare");
    let expected = project.files_in("prepared");
    fs::remove_dir_all(project.dir.join("prepared")).unwrap();
    let first = converted(&project, "--shard 1/3");
    assert!((15..35).contains(&first) && !project.exists("prepared/manifest.json"));
    let rest = ["2/3", "3/3"].map(|share| project.spawn(&format!("prepare --json --shard {share}")));
    let rest = rest.map(|running| running.finish().exits(0).json()["converted_files"].as_u64().unwrap());
    assert!(first + rest[0] + rest[1] == 73 && project.files_in("prepared") == expected);
    project.run("prepare --shard 4/3").exits(2).says("I/N");
}

#[test]
fn a_fault_in_the_data_publishes_no_manifest() {
    let project = with_data(Process);
    project.write("corpus/c.jsonl", "{\"text\": \"a\", \"category\": \"web\"}\n{\"text\": \"b\"}");
    project.run("prepare").exits(1).says("c.jsonl, line 2: the row has no `category` field").says("data.skip_bad_rows");
    project.set("data.skip_bad_rows = true");
    project.run("prepare --set data.mix.cod=1").exits(1).says("Did you mean `code`?");
    assert!(!project.exists("prepared/manifest.json"));
    assert_eq!(project.ok("prepare --json").says("skipped 1 bad row, the first at").json()["skipped_rows"], 1);
}

#[test]
fn the_users_own_manifest_is_never_replaced() {
    let project = with_data(Process);
    project.write("prepared/prefix_category_stats.json", "{}");
    project.run("prepare").exits(1).says("trainctl did not write").says("data.output");
    assert_eq!(project.files_in("prepared").into_values().collect::<Vec<_>>(), [b"{}"]);
}

#[test]
fn validation_data_among_the_sources_is_not_trained_on() {
    let project = with_data(Process);
    project.set("[data]\nsources = ['corpus', 'corpus/a.jsonl']\nvalidation = ['corpus/b.jsonl']").ok("prepare");
    assert_eq!(blend(&project), ["train code code$ 0.250", "train web web one$web two$ 0.750", "valid - web 3$ 1.000"]);
}

fn start_prepares_the_data_and_hands_it_to_the_job(runtime: Runtime) {
    let (project, disk) = (with_data(runtime), Project::empty(runtime, "disk"));
    project.set(&format!("data.output = '{}/prepared'", disk.dir.display()));
    project.set("job.env = { BLEND = '{{data.blend}}', FILE = '{{data.blend_file}}', CACHE = '{{data.cache}}' }");
    project
        .wrap("set -e; cp $FILE per-split.json; touch $CACHE/made; cat ${BLEND##* }.bin >last; $TORCHRUN $JOB \"$@\"");
    project.ok("start --dry-run").says("{{data.blend_per_split}}");
    assert!(!disk.exists("prepared"));
    project.ok("start --foreground").says("converted 3 files").says("finished at step 3");

    let prefixes: Vec<String> =
        disk.manifest().iter().map(|entry| entry["prefix"].as_str().unwrap().to_owned()).collect();
    let expected =
        format!("0 [[[{}],[0.25,0.5454545455,0.2045454545]],[[{}],null],null]", prefixes[..3].join(","), prefixes[3]);
    assert_eq!((project.lines("launches"), project.read("last").len()), (vec![expected], 12));
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&project.read("per-split.json")).unwrap()["valid"][0],
        prefixes[3]
    );
    project.ok("start --dry-run").says(&prefixes[0]);
    project.ok("start").says("has finished");
    project.assert_nothing_left();
}

#[test]
fn a_changed_blend_is_called_out_and_the_live_job_keeps_its_data() {
    let project = with_data(Process);
    project.ok("start -- --steps=1000000");
    project.until_step(3);
    let is_called_out = |outcome: Outcome| outcome.stderr.contains("THE BLEND HAS CHANGED");
    assert!(!is_called_out(project.ok("restart")));
    project.until_step(project.trained() + 1);
    project.write_rows("corpus/b.jsonl", &[("other", "web")]);
    project.run("prepare --clean").exits(1).says("still uses the earlier data");
    assert!(is_called_out(project.ok("restart")));
    project.ok("prepare --clean");
}

#[test]
fn while_it_prepares_the_run_says_so_and_can_be_stopped() {
    for (stop, foreground) in [("graceful-stop --json", ""), ("kill --json", " --foreground")] {
        let project = with_data(Process);
        project.set("prepare = [{ name = 'long', command = ['sleep', '1000'] }]");
        let start = project.spawn(&format!("start{foreground}"));
        project.until("the step", |status| {
            status["state"] == "preparing" && status["preparing"].as_str().unwrap().contains("`long`")
        });
        project.run("start").exits(3).says("already preparing");
        project.run("wait --timeout 200ms").exits(1).says("still preparing");
        assert_eq!(project.ok(stop).json()["outcome"], "nothing_to_save");
        start.finish().exits(foreground.is_empty().into());
        assert_eq!(project.status()["state"], "new");
        project.assert_nothing_left();
    }
}

#[test]
fn a_start_that_dies_while_it_prepares_holds_nothing_up() {
    let project = with_data(Process);
    project
        .set("prepare = [{ name = 'long', command = ['sh', '-c', 'touch began; test -e quick || exec sleep 1000'] }]");
    let start = project.spawn("start");
    eventually("the step", || project.exists("began").then_some(()));
    send(start.pid(), Signal::SIGKILL);
    start.finish();
    assert_eq!(project.status()["state"], "new");
    project.write("quick", "");
    project.ok("start --foreground");
    project.assert_nothing_left();
}
