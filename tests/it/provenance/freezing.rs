//! Tests `job.freeze_code`.

use super::*;

on_each_runtime!([
    process: Process, docker: Docker, docker_exec: Exec,
    slow_docker_hosts_as_root: Hosts, slow_slurm_as_root: Slurm, slow_ray_as_root: Ray
] {
    frozen_code_outlives_edits_and_keeps_its_paths
});
on_each_runtime!([bash: Process, bash_in_docker: Docker] { a_launch_script_is_frozen_or_its_edit_is_reported });

/// Runs before the scripted trainer, and appends to `seen` what it finds in each kind of code.
const PRELUDE: &str = r#"
import os, pathlib, sys, layers, package.model
here = pathlib.Path(__file__).resolve().parent
if os.environ["RANK"] == "0" and "LAUNCH" in os.environ:
    paths = {str(here), os.getcwd(), str(pathlib.Path(package.model.__file__).parents[1])}
    with open(here / "seen", "a") as seen:
        print("script-1", package.model.NAME, layers.NAME, (here / "conf/run.yaml").read_text(), *paths, file=seen)
"#;

fn frozen(runtime: Runtime) -> Project {
    let project = Project::scripted(runtime, &[]);
    project.write("trainer.py", PRELUDE.to_owned() + &project.read("trainer.py"));
    project.write("package/__init__.py", "");
    project.write("../library/pyproject.toml", "");
    write_version(&project, "1");
    let library = project.dir.with_file_name("library");
    project.set(&format!("job = {{ freeze_code = true, env.PYTHONPATH = {library:?} }}")).restart_at_once();
    if matches!(runtime, Docker | Runtime::Hosts) {
        project.set(&format!("docker.mounts = ['/usr:ro', '{}:/opt/lib:ro']", library.display()));
        project.set("job.env.PYTHONPATH = '/opt/lib'");
    }
    project
}

fn write_version(project: &Project, version: &str) {
    project.write("trainer.py", project.read("trainer.py").replace("script-1", &format!("script-{version}")));
    project.write("package/model.py", format!("NAME = 'model-{version}'"));
    project.write("../library/layers.py", format!("NAME = 'layers-{version}'"));
    project.write("conf/run.yaml", format!("yaml-{version}"));
}

fn copies(project: &Project) -> usize {
    fs::read_dir(project.dir.join(".runtime/trainctl/code")).unwrap().count()
}

fn frozen_code_outlives_edits_and_keeps_its_paths(runtime: Runtime) {
    let project = frozen(runtime);
    let seen = |version: &str| {
        format!("script-{version} model-{version} layers-{version} yaml-{version} {}", project.dir.display())
    };
    // The second commit is made while Python writes bytecode, and git fails on a temporary file that vanishes.
    project.write(".gitignore", ".runtime\nckpt*\n__pycache__\n");
    let first_commit = commit(&project, ".");
    // The first edit comes after the launch, and before the ranks have read anything.
    project.hold("launcher");
    project.ok("start");
    write_version(&project, "22");
    let second_commit = commit(&project, ".");
    project.release("launcher");
    project.until_step(3);

    for name in ["package", "trainer.py"] {
        fs::rename(project.dir.join(name), project.dir.with_file_name(name)).unwrap();
    }
    project.kill_supervisor();
    project.ok("start");
    crash_into(&project, 2);
    for name in ["package", "trainer.py"] {
        assert!(!project.exists(name));
        fs::rename(project.dir.with_file_name(name), project.dir.join(name)).unwrap();
    }
    let step = saved_step(&project, &project.ok("restart --json").json());
    project.until_attempt(3);

    assert_eq!(project.lines("seen"), [seen("1"), seen("1"), seen("22")]);
    let commits = [step, stop(&project)].map(|step| show(&project, step)["commit"].clone());
    assert_eq!(commits, [first_commit, second_commit]);
    assert!(project.events("code_changed").is_empty());
    assert_eq!(copies(&project), 1);
}

fn a_launch_script_is_frozen_or_its_edit_is_reported(runtime: Runtime) {
    for beginning in ["", "cd \"$(dirname \"$0\")\"; "] {
        let project = frozen(runtime);
        project.wrap(&format!("{beginning}echo old >>wrapper; $TORCHRUN $JOB \"$@\"")).start_training();
        project.write("launch.sh", project.read("launch.sh").replace("old", "new"));
        write_version(&project, "22");
        crash_into(&project, 2);

        // Outside a container, a script that looks for its own folder cannot be run from the copy.
        let is_frozen = runtime == Docker || beginning.is_empty();
        assert_eq!(project.lines("wrapper"), ["old", if is_frozen { "old" } else { "new" }]);
        let reported: Vec<Value> = project.events("code_changed").iter().map(|event| event["files"].clone()).collect();
        assert_eq!(json!(reported), if is_frozen { json!([]) } else { json!([["launch.sh"]]) });
        assert!(project.lines("seen")[1].starts_with("script-1 model-1"));
    }
}

#[test]
fn a_script_that_replaces_the_python_path_is_called_out() {
    let project = frozen(Process);
    project
        .wrap("export PYTHONPATH=../library\n$TORCHRUN $JOB \"$@\"")
        .ok("start")
        .says("launch.sh replaces PYTHONPATH");
    project.until_step(3);
    project.write("package/model.py", "NAME = 'model-22'");
    crash_into(&project, 2);
    assert_eq!(project.until_event("code_changed", 1)["files"], json!(["package/model.py"]));
}

#[test]
fn a_child_that_the_script_spawns_runs_the_frozen_script_too() {
    let project = Project::empty(Process, "run");
    let script = "import inspect, multiprocessing, os, pickle, sys
def version(): return 'old'
if __name__ == '__main__':
    os.system('sed -i s/ol[d]/new/ job.py')
    with multiprocessing.get_context('spawn').Pool(1) as pool:
        source = inspect.getsource(version).split()[-1]
        can_pickle_open = pickle.loads(pickle.dumps(open)) is open
        print(pool.apply(version), source, sys.argv, sys.path[0] == os.getcwd(), can_pickle_open)";
    project.write("job.py", script);
    project.set(&format!(
        "name = 'n'\njob = {{ framework = 'generic', command = ['{PLAIN_PYTHON}', 'job.py', 'x'], freeze_code = true }}"
    ));
    project.ok("start --foreground");
    project.ok("logs").says("old 'old' ['job.py', 'x'] True True");
    assert!(project.read("job.py").contains("'new'"));
}

#[test]
fn only_code_is_copied_and_too_much_of_it_is_refused() {
    let project = frozen(Process);
    for file in ["venv/pyvenv.cfg", "venv/lib/a.py", ".cache/a.py", "ckpt/a.py", "data/a.json", "data/a.bin", ".env"] {
        project.write(file, "");
    }
    fs::File::create(project.dir.join("table.py")).unwrap().set_len(1 << 40).unwrap();
    project.write("shards/later/hidden_by_data.py", "");
    for shard in 0..5_000 {
        fs::write(project.dir.join(format!("shards/{shard}.bin")), "").unwrap();
    }
    std::os::unix::fs::symlink("/usr", project.dir.join("link")).unwrap();
    project.ok("start --foreground -- --steps=1");
    let copy = project.glob(".runtime/trainctl/code/*/manifest.json")[0].with_file_name("copy");
    let copy = copy.join(project.dir.strip_prefix("/").unwrap());
    let mut names: Vec<_> = fs::read_dir(&copy).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["conf", "package", "segments.py", "steerable", "timed", "torch", "trainer.py", "witness.py"]);

    fs::create_dir(project.dir.join("generated")).unwrap();
    for module in 0..65 {
        fs::File::create(project.dir.join(format!("generated/{module}.py"))).unwrap().set_len(4 << 20).unwrap();
    }
    project.run("start -- --steps=2").exits(1).says("cannot be frozen").says("generated").says("job.code");
    assert_eq!(copies(&project), 1);
    project
        .set("job.code = ['trainer.py', 'package', 'typo']")
        .ok("start --foreground -- --steps=2")
        .says("names typo");
}

#[test]
fn a_damaged_copy_is_never_replaced_by_the_edited_code_unasked() {
    let project = frozen(Process);
    project.start_training();
    fs::remove_file(&project.glob(".runtime/trainctl/code/*/copy/**/model.py")[0]).unwrap();
    project.write("crash-once", "");
    project.until_state("failed");
    project.ok("events").says("the frozen code cannot be run");
    assert_eq!(project.lines("seen").len(), 1);
    project.start_training();
}
