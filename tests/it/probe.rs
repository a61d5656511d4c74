//! Tests the probe, and above all that it never breaks the job.

use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

/// Runs a Python program as the job, with or without the probe and its own `sitecustomize`, and returns its output.
fn output(probe: bool, site: Option<&str>, program: &str) -> String {
    let project = Project::scripted(Process, &[]);
    if let Some(site) = site {
        project.write("site/sitecustomize.py", site);
    }
    project.write("program.py", program);
    project
        .configure(toml! { [job] probe = probe command = [PLAIN_PYTHON, "program.py"] env = { PYTHONPATH = "site" } });
    project.ok("start --foreground");
    project.ok("logs").stdout.replace(project.dir.to_str().unwrap(), "")
}

#[test]
fn the_job_sees_the_same_python_with_it_as_without() {
    let program = "
import signal, sys, threading
print(sys.path, getattr(sys.modules.get('sitecustomize'), 'MARK', None))
print(signal.signal(signal.SIGINT, print), signal.signal(signal.SIGINT, signal.SIG_DFL))
def install(*arguments):
    try:
        signal.signal(*arguments)
    except Exception as error:
        print(repr(error))
install(signal.SIGKILL, print)
install(signal.SIGINT, 'nonsense')
threading.Thread(target=install, args=(signal.SIGINT, print)).start()
";
    for site in [None, Some("MARK = 'theirs'"), Some("import no_such_module"), Some("1 / 0")] {
        assert_eq!(output(true, site, program), output(false, site, program), "{site:?}");
    }
    assert!(output(true, Some("MARK = 'theirs'"), program).contains("theirs"));
}

#[test]
fn a_megatron_that_it_does_not_understand_runs_as_it_is() {
    let program = "
import os, pathlib
pathlib.Path('megatron/bridge/training').mkdir(parents=True)
pathlib.Path('megatron/bridge/training/state.py').write_text('class GlobalState:\\n def _set_signal_handler(self): return 1')
pathlib.Path('megatron/bridge/training/pretrain.py').write_text('def pretrain(): return 2')
os.remove(os.environ['PYTHONPATH'].split(':')[0] + '/../probe.events')
from megatron.bridge.training import pretrain, state
print(state.GlobalState()._set_signal_handler(), pretrain.pretrain())
";
    assert_eq!(output(true, None, program), "1 2\n");
}

#[test]
fn a_script_that_replaces_pythonpath_falls_back_on_the_log() {
    let project = Project::scripted(Process, &[]);
    project.wrap("export PYTHONPATH=.; $TORCHRUN $JOB \"$@\"").start_training();
    project.run("stacks").exits(3).says("probe is not loaded");
    assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
}

/// The job is a stub of the two Bridge functions that the probe hooks, and is held inside `numpy.save`.
#[test]
fn a_job_in_set_up_is_ended_but_not_while_it_writes_its_index_cache() {
    let project = Project::scripted(Process, &[]);
    project.write("numpy.py", "import os, time\ndef save():\n open('held', 'a').write('cache\\n')\n while os.path.exists('hold-cache'): time.sleep(0.01)\n open('cache', 'w')");
    project.write(
        "megatron/bridge/training/pretrain.py",
        "import numpy, time\ndef setup(): numpy.save(); time.sleep(1000)\ndef pretrain(): setup()",
    );
    project.write("trainer.py", "from megatron.bridge.training.pretrain import pretrain\npretrain()");
    project.hold("cache");
    project.ok("start --set job.nproc_per_node=1");
    project.until_held("cache");
    project.run("graceful-stop --timeout 1s").exits(1);
    let stop = project.spawn("graceful-stop --json");
    project.release("cache");
    assert_eq!(stop.finish().exits(0).json()["outcome"], "nothing_to_save");
    assert!(project.exists("cache"));
}

/// enroot's PyTorch hook sets a rank's variables for the whole task, including the launcher.
#[test]
fn ranks_have_stacks_though_the_launcher_has_a_ranks_variables() {
    let through_python =
        format!("{PLAIN_PYTHON} -c 'import subprocess, sys; subprocess.run(sys.argv[1:])' $TORCHRUN $JOB \"$@\"");
    for script in [None, Some(through_python)] {
        let project = Project::scripted(Process, &[]);
        script.inspect(|script| _ = project.wrap(script));
        project.set("job.env = { RANK = '0', LOCAL_RANK = '0' }").start_training();
        project.ok("stacks").says("in train");
        assert_eq!(saved_step(&project, &project.ok("graceful-stop --json").json()), project.trained());
    }
}

#[test]
fn a_launcher_with_a_ranks_variables_is_known_to_have_no_rank_yet() {
    let project = Project::scripted(Process, &[]);
    project.hold("launcher");
    project.set("job.env = { RANK = '0', LOCAL_RANK = '0' }").ok("start");
    assert_eq!(project.ok("graceful-stop --json --timeout 20s").json()["outcome"], "nothing_to_save");
}

#[test]
fn each_later_layout_of_torchtitan_saves_on_a_signal() {
    for layout in ["both-modules", "new-module", "engine"] {
        let project = Project::scripted(Process, &[layout]);
        project.copy_in("tests/later_torchtitan");
        project
            .set("job = { framework = 'torchtitan', script = 'titan.py', nproc_per_node = 1, save_on_signal = true }");
        project.ok("start");
        project.until("a step", |status| status["step"].as_u64() > Some(2));
        let receipt = project.ok("graceful-stop --json --timeout 20s").json();
        assert!(receipt["outcome"] == "saved" && receipt["step"] == project.trained(), "{layout}: {receipt}");
        assert_eq!(
            (project.lines("reductions").len() as u64, &project.status()["exit_code"]),
            (project.trained(), &0.into())
        );
    }
}
