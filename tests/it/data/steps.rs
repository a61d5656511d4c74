//! Tests the user's own `[[prepare]]` commands.

use super::*;

on_each_runtime!(a_step_runs_until_it_is_up_to_date, a_step_that_fails_or_hangs_shows_its_log_and_leaves_nothing);

fn with_step(runtime: Runtime, script: &str) -> Project {
    let project = Project::scripted(runtime, &[]);
    project.write("convert.sh", script);
    project.write("model/weights", "1");
    project.set("job.env.WHO = 'the job'");
    project.set(
        "prepare = [{ name = 'convert', command = ['sh', 'convert.sh'], inputs = ['model'], outputs = ['mcore'] }]",
    );
    project
}

fn a_step_runs_until_it_is_up_to_date(runtime: Runtime) {
    let script = "mkdir -p mcore; cp model/weights mcore; echo $WHO $(test -e /.trainctl && echo inside) >>runs";
    let project = with_step(runtime, script);
    let runs = || project.ok("prepare").code.map(|_| project.lines("runs").len());
    assert_eq!([runs(), runs()], [Some(1); 2]);
    assert_eq!(project.lines("runs")[0], if runtime == Process { "the job" } else { "the job inside" });
    project.write("model/weights", "2");
    assert_eq!(runs(), Some(2));
    project.write("convert.sh", format!("{script}\n"));
    assert_eq!(runs(), Some(3));
    project.remove("mcore/weights");
    project.start_training();
    assert_eq!((runs(), project.read("mcore/weights").as_str()), (Some(4), "2"));

    project.write("model/weights", "3");
    project.run("restart").exits(1).says("while the job is running").says("left running");
    project.run("prepare --shard 0/2").exits(1).says("--steps-only");
}

fn a_step_that_fails_or_hangs_shows_its_log_and_leaves_nothing(runtime: Runtime) {
    let project = with_step(runtime, "mkdir -p mcore; echo half of it; exit 3");
    project.run("start").exits(1).says("the preparation command `convert` exited with status 3").says("half of it");
    project.run("start").exits(1).says("status 3");
    project.write("convert.sh", "rmdir mcore");
    project.run("start").exits(1).says("did not make its output");
    project.write("convert.sh", "setsid sleep 1000 & sleep 1000");
    project.write("trainctl.toml", project.read("trainctl.toml").replace("[[prepare]]", "[[prepare]]\ntimeout = '1s'"));
    project.run("start").exits(1).says("was killed after 1s");
    project.set("prepare = [{ name = 'convert', command = ['no-such-program'] }]");
    project.run("start").exits(1).says("cannot run no-such-program").says("install it where the job runs");
    project.assert_nothing_left();
    assert!(!project.exists("launches"));
}

#[test]
fn a_step_may_make_the_data_and_check_knows_that_it_is_to_come() {
    let project = with_data(Process);
    project.set("data.sources = ['made/*.jsonl']");
    project.set("prepare = [{ name = 'make', command = ['cp', '-r', 'corpus', 'made'], inputs = ['corpus'], outputs = ['made'] }]");
    project.ok("check");
    assert!(!project.exists("made") && !project.exists("prepared"));
    project.ok("start --foreground").says("converted 3 files");
    project.set("prepare = [{ name = 'a', command = ['true'], outputs = ['raw/c4'] }, { name = 'b', command = ['true'], inputs = ['raw'] }]");
    project.ok("check");
    project.set("prepare = [{ name = 'make', command = ['true'], inputs = ['typo'] }]");
    project.run("check").exits(1).says("an input of the preparation command `make`");
}

#[test]
fn a_stop_wins_over_a_restart_that_is_still_preparing() {
    let project = Project::scripted(Process, &[]);
    project.start_training();
    project.set("prewarm = [{ kind = 'command', command = ['sh', '-c', 'touch began; until test -e go; do sleep 0.02; done'] }]");
    let restart = project.spawn("restart");
    eventually("the prewarm", || project.exists("began").then_some(()));
    project.hold("save");
    project.abandon_a_stop();
    project.write("go", "");
    restart.finish().exits(3).says("not restarted");
    project.release("save");
    project.run("wait").exits(3);
}

#[test]
fn no_scratch_run_starts_while_the_real_one_is_being_prepared() {
    let project = with_step(Process, "touch began; sleep 1000");
    let start = project.spawn("start");
    eventually("the prewarm", || project.exists("began").then_some(()));
    project.run("start --scratch").exits(3).says("the real run is active");
    project.ok("kill");
    start.finish();
}

#[test]
fn kill_ends_a_step_whose_trainctl_was_killed() {
    let project = with_step(Process, "touch began; sleep 1000");
    let start = project.spawn("start");
    eventually("the step", || project.exists("began").then_some(()));
    drop(start);
    project.run("kill").says("ended a preparation command");
    project.until_at_rest();
}

#[test]
fn a_restart_that_the_run_makes_during_a_prewarm_does_not_cancel_the_operators() {
    let project = Project::scripted(Process, &[]);
    project.restart_at_once().start_training();
    project.set("prewarm = [{ kind = 'command', command = ['sh', 'slow.sh'] }]");
    project.write("slow.sh", "touch began; until [ -e go ]; do sleep 0.05; done");
    let restart = project.spawn("restart");
    eventually("the step", || project.exists("began").then_some(()));
    project.write("crash-once", "");
    project.until_attempt(2);
    project.write("go", "");
    restart.finish().exits(0).says("attempt 3");
    project.ok("kill");
}
