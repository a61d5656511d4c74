//! Tests that `restart` tries a change before it stops the job, and that a launch says how it differs from the
//! checkpoint. A stub takes the place of Bridge.

use crate::harness::Runtime::Process;
use crate::harness::*;

on_each_runtime!([process: Process, docker: Docker, slow_slurm_as_root: Slurm] {
    a_broken_change_leaves_the_job_running
});

/// What the recipe adds to the stub's config. It takes Hydra's overrides for the optimizer, and passes its other
/// arguments on to the scripted trainer.
const RECIPE: &str = "
config.optimizer = Table(lr=0.01, adam_beta2=0.95)
config.scheduler = Table(lr_decay_style='cosine', override_opt_param_scheduler=False)
config.dataset.blend = [['data/a', 'data/b'], [0.7, 0.3]]
for word in [word for word in sys.argv if word.startswith('optimizer.')]:
    name, value = word[len('optimizer.'):].split('=')
    getattr(config.optimizer, name)
    setattr(config.optimizer, name, float(value))
    sys.argv.remove(word)
# more";

/// A stub of Bridge that runs the scripted trainer, and has it print and save the config as Bridge does.
const PRETRAIN: &str = r#"
import json, pathlib, runpy
def pretrain(config):
    tables = {name: vars(getattr(config, name)) for name in ("optimizer", "scheduler", "dataset")}
    print("\n".join(f"  {name}: {value}" for table in tables.values() for name, value in table.items()))
    write, saved = pathlib.Path.write_text, json.dumps(tables) + "\n"
    pathlib.Path.write_text = lambda path, text: write(path, saved if path.name == "run_config.yaml" else text)
    runpy.run_path("trainer.py", run_name="__main__")
"#;

fn with_a_recipe(runtime: Runtime) -> Project {
    let project = Project::scripted(runtime, &[]);
    // The probe would expect Bridge's own stop handler.
    project.set("job = { script = 'recipe.py', probe = false }").write_a_recipe(RECIPE);
    project.write("megatron/bridge/training/pretrain.py", PRETRAIN);
    for name in ["a", "b"] {
        project.write(&format!("data/{name}.idx"), "");
    }
    project
}

fn edit(project: &Project, old: &str, new: &str) {
    assert!(project.read("recipe.py").contains(old));
    project.write("recipe.py", project.read("recipe.py").replace(old, new));
}

#[track_caller]
fn assert_undisturbed(project: &Project) {
    let status = project.until_step(project.trained() + 1);
    assert!(status["attempt"] == 1 && !project.exists("signals") && !project.exists("two-jobs"), "{status}");
}

fn a_broken_change_leaves_the_job_running(runtime: Runtime) {
    let project = with_a_recipe(runtime);
    project.set("job.freeze_code = true").start_training();
    project.run("restart -- optimizer.lrr=1").exits(1).says("left running").says("lrr").says("--no-trial");
    for (broken, error) in [
        ("import no_such_module", "no_such_module"),
        ("def (", "SyntaxError"),
        ("open(os.environ.get('UNSET'))", "TypeError"),
        ("config.checkpoint.load = None", "loads from no folder"),
        ("config.dataset.blend = [['data/c'], None]", "data/c is missing"),
    ] {
        edit(&project, "# more", broken);
        project.run("restart").exits(1).says("left running").says(error);
        edit(&project, broken, "# more");
    }
    assert_undisturbed(&project);
    assert_eq!(std::fs::read_dir(project.dir.join(".runtime/trainctl/code")).unwrap().count(), 1);

    assert!(!project.ok("restart").stderr.contains("recipe"));
    project.until_attempt(2);
    edit(&project, "# more", "import no_such_module");
    project.ok("restart --no-trial");
    project.until_state("failed");
}

#[test]
fn a_trial_changes_none_of_the_jobs_files() {
    let project = with_a_recipe(Process);
    let writes = "open('pid', 'w').write(str(os.getpid())); assert open('pid').read() == str(os.getpid()); \
                  open('../outside', 'a').write('launched')";
    edit(&project, "# more", &format!("if os.environ['RANK'] == '0': {writes}\n# more"));
    project.start_training();
    let pid = project.read("pid");
    project.run("restart -- optimizer.lr=1").exits(2).says("lr has changed");

    edit(&project, "# more", "open('data/a.idx', 'r+b')");
    project.run("restart -- optimizer.lr=1").exits(2).says("not fully tried, since it would change");
    edit(&project, "open('data/a.idx', 'r+b')", "# more");

    edit(&project, "# more", "import shutil; shutil.rmtree('data')");
    project.run("restart -- optimizer.lr=1").exits(2).says("not fully tried, since it would change");
    assert_eq!(project.read("../outside"), "launched");
    assert!(project.read("pid") == pid && project.exists("data/a.idx"));
    assert_undisturbed(&project);
}

#[test]
fn a_script_that_is_no_recipe_is_tried_without_being_allowed_to_train() {
    let project = Project::scripted(Process, &[]);
    project.start_training();
    project.run("restart -- --no-such-flag").exits(1).says("left running").says("--no-such-flag");
    assert_undisturbed(&project);
    project.ok("restart").says("not fully tried");
    project.until_attempt(2);
    assert!(project.lines("launches").len() == 2 && !project.exists("two-jobs"));

    project.write("broken.py", "def (");
    let other_framework = "restart --set job.framework=generic --set job.script=broken.py";
    project.run(other_framework).exits(1).says("left running").says("SyntaxError");
}

#[test]
fn a_rate_that_is_edited_in_the_recipe_is_compared_with_the_job_and_then_with_the_checkpoint() {
    let project = with_a_recipe(Process);
    project.start_training();
    edit(&project, "lr=0.01", "lr=0.005");
    let advice = "Set lr back to 0.01, and run `trainctl lr --scale 0.5`";
    let refused = project.run("restart").exits(2).says("left running").says("will fail to load").says(advice);
    assert!(!refused.stderr.contains("load_optim"));
    assert_undisturbed(&project);

    project.ok("graceful-stop");
    std::fs::remove_dir_all(project.dir.join(".runtime")).unwrap();
    project.ok("check --recipe").says(advice);
    project.ok("start").says(advice);
}

#[test]
fn other_settings_are_refused_only_if_they_would_end_the_run() {
    let project = with_a_recipe(Process);
    project.start_training();
    edit(&project, "'cosine'", "'linear'");
    project.run("restart").exits(2).says("lr_decay_style has changed").says("override_opt_param_scheduler=true");
    edit(&project, "scheduler=False", "scheduler=True");
    project.ok("restart -- optimizer.adam_beta2=0.9").says("applies at once").says("0.95 to 0.9, which has no effect");
}

#[test]
fn a_new_blend_is_noticed_against_the_checkpoint_of_an_attached_job() {
    let project = with_a_recipe(Process);
    let line = format!("exec {PLAIN_PYTHON} -m torch.distributed.run --nproc-per-node=2 recipe.py ckpt >log 2>&1");
    let _job = ExternalJob::launch(&project, &line, "", &[]);
    eventually("a step", || (project.trained() > 0).then_some(()));
    project.ok("attach");
    let step = saved_step(&project, &project.ok("graceful-stop --json").json());
    assert_eq!(project.ok(&format!("checkpoints show {step} --json")).json()["blend"][1]["weight"], 0.3);

    edit(&project, "[0.7, 0.3]", "[70, 30]");
    assert!(!project.ok("check --recipe").stderr.contains("BLEND"));
    edit(&project, "[70, 30]", "[30, 70]");
    project.ok("start").says("THE BLEND HAS CHANGED");
}

#[test]
fn a_plain_start_names_the_arguments_that_it_drops() {
    let project = Project::scripted(Process, &["--log-interval=1"]);
    project.ok("start --foreground -- --steps=1 --save-interval 7 --log-interval=1 --tag=api_key=hunter2");
    project.ok("start --foreground -- --steps=2").says("drops `-- --save-interval 7 '--tag=api_key=<hidden>'`");
    assert!(!project.ok("start --foreground -- --steps=3").stderr.contains("drops"));
}
