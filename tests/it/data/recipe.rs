//! Tests reading a recipe that uses a GPU or other ranks before `pretrain()`, with stubs for Bridge and PyTorch.

use super::*;

/// A stub of `torch.cuda` on a machine with no GPU.
const CUDA: &str = "
def _lazy_init(): raise RuntimeError('No CUDA GPUs are available')
def is_available(): return False
def get_device_properties(device): _lazy_init()
def get_device_capability(device=None): return get_device_properties(device).major, get_device_properties(device).minor
def synchronize(): _lazy_init()";

fn with_a_recipe(code: &str) -> Project {
    let project = Project::scripted(Process, &[]);
    project.write("torch/cuda.py", CUDA);
    project.set("job.script = 'recipe.py'").write_a_recipe(&format!("import torch.cuda\n{code}"));
    project
}

#[test]
fn a_recipe_that_asks_for_the_kind_of_gpu_gets_this_machines_or_an_h200() {
    let mut project = with_a_recipe(
        "open('seen', 'w').write(f'{torch.cuda.get_device_properties(0).name} {torch.cuda.get_device_capability()}')",
    );
    project.ok("check --recipe").says("The recipe reached pretrain()");
    assert_eq!(project.read("seen"), "NVIDIA H200 (9, 0)");
    let answers =
        "case $1 in *compute_cap*) echo 'NVIDIA B200, 10.0, 183359';; *index*) printf '0, a, 0, 0\\n1, b, 0, 0';; esac";
    project.script_a_tool("nvidia-smi", answers);
    project.ok("check --recipe");
    assert_eq!(project.read("seen"), "NVIDIA B200 (10, 0)");
}

#[test]
fn a_recipe_that_cannot_be_run_alone_is_said_to_be_unchecked_and_is_launched() {
    for (code, why) in [
        ("if os.environ.get('CUDA_VISIBLE_DEVICES') == '': torch.cuda.synchronize()", "it needs a GPU"),
        ("assert 'LAUNCH' in os.environ or torch.cuda.is_available()", "it needs a GPU"),
        ("assert os.environ['WORLD_SIZE'] == '2', 'the world size must be 2'", "it needs its other ranks"),
        ("del config.train.exit_signal_handler", "trainctl does not know this version"),
    ] {
        let project = with_a_recipe(code);
        let report = project.ok("check --recipe --json").json();
        let warning = report["warnings"][0].as_str().unwrap();
        assert!(
            report["recipe"].is_null() && warning.starts_with(&format!("the recipe is not checked, since {why}")),
            "{report}"
        );
        project
            .set("prewarm = [{ kind = 'megatron-index' }]")
            .ok("start --foreground")
            .says(why)
            .says("left for the ranks");
        project.ok("logs").says("trained");
    }
    with_a_recipe("").wrap("$TORCHRUN $JOB").ok("check --recipe").says("the recipe is not checked, since only a");
}

#[test]
fn an_error_of_the_recipes_own_still_blocks_the_launch() {
    for (code, error) in [("config.trian.train_iters = 2", "trian"), ("import no_such_module", "no_such_module")] {
        let project = with_a_recipe(code);
        project.run("check --recipe").exits(1).says(error);
        project.set("prewarm = [{ kind = 'megatron-index' }]").run("start").exits(1).says(error);
    }
}
