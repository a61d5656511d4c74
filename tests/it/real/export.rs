//! Tests that `transformers` computes the training loss on a model that `export` has written.

use super::*;

/// A project that trains a Llama for 12 steps, saves at step 10, and records its samples.
fn llama(project: Project) -> Project {
    let project = with_env(with_env(with_env(project, "LLAMA", "1"), "STEP_SLEEP", "0"), "REAL_PYTHON", &python());
    project.configure(toml! {
        [job]
        python = (project.dir.join("converting-python").display().to_string())
        script = "record_batches.py"
        args = ["bridge_job", ".", "checkpoint.save={{checkpoints.dir}}", "checkpoint.load={{checkpoints.dir}}", "train.train_iters=12"]
    });
    project
}

fn assert_loss_of_step_11(project: &Project, model: &str) {
    let mut command = project.shell(python());
    command.args(["evaluate.py", "loss", model, "11"]);
    let computed = Running::spawn(command).finish().exits(0).json()["loss"].as_f64().unwrap();
    let logged: f64 = losses(&project.ok("logs").stdout)[&11].parse().unwrap();
    assert!((computed - logged).abs() < 1e-5, "{computed} and {logged}");
}

#[test]
fn slow_a_hook_in_docker_exports_a_model_that_was_split_over_two_ranks() {
    let project = llama(bridge(Docker, "run"));
    project.set("[[on_checkpoint]]\nname = 'hf'\nevery = 10\nexport = 'hf/{{name}}-{{checkpoint.step}}'");
    project.ok("start -- model.tensor_model_parallel_size=2");
    project.ok("wait");
    assert_loss_of_step_11(&project, "hf/bridge-10");
}

#[test]
fn slow_the_command_exports_on_old_bridges_and_refuses_what_does_not_fit() {
    for project in [old_bridge(bridge(Process, "run")), bridge_0_2::project(Process)].map(llama) {
        project.ok("start --foreground");
        for export in [project.spawn("export 10 --to model"), project.spawn("export 10 --to model")] {
            export.finish().exits(0).says("no tokenizer");
        }
        project.run("export 10 --to model/../ckpt/model").exits(2).says("outside the checkpoint folder");
        assert_loss_of_step_11(&project, "model");
        project.run("export 12 --to model").exits(1).says("not empty");

        let deeper = project.read("model/config.json").replace("\"num_hidden_layers\": 1", "\"num_hidden_layers\": 2");
        project.write("deeper/config.json", deeper);
        project.run("export 10 --to wrong --like deeper").exits(1);
        assert!(!project.exists("wrong"));
    }
}
