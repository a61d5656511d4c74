"""Runs bridge_job.py or megatron_lm_job.py, and records the samples that the model really gets.

    torchrun --nproc-per-node=2 record_batches.py bridge_job WORKDIR [that job's arguments]

For each micro-batch of training, a rank appends a line of JSON to the file batches.RANK. The line has the step, and
each sample's tokens followed by its last label.
"""

import functools
import importlib
import inspect
import json
import os
import sys

import bridge_job

step = None


def follow_steps(loop):
    train_step = loop.train_step

    @functools.wraps(train_step)
    def call(*args, **kwargs):
        global step
        named = inspect.signature(train_step).bind(*args, **kwargs).arguments
        step = 1 + (named["global_state"].train_state.step if "global_state" in named else named["iteration"])
        return train_step(*args, **kwargs)

    loop.train_step = call


def record_samples():
    from megatron.core.models.gpt import GPTModel

    forward = GPTModel.forward

    @functools.wraps(forward)
    def call(self, input_ids, *args, labels, **kwargs):
        if self.training:
            samples = [tokens + last for tokens, last in zip(input_ids.tolist(), labels[:, -1:].tolist())]
            with open(f"batches.{os.environ['RANK']}", "a") as file:
                print(json.dumps({"step": step, "samples": samples}), file=file)
        return forward(self, input_ids, *args, labels=labels, **kwargs)

    GPTModel.forward = call


def install():
    is_bridge = job is bridge_job
    follow_steps(sys.modules["megatron.bridge.training.train" if is_bridge else "megatron.training.training"])
    record_samples()


if __name__ == "__main__":
    # Both jobs call this function once they have imported Megatron.
    bridge_job.delay_setup_and_saves = install
    job = importlib.import_module(sys.argv.pop(1))
    bridge_job.main(job.train, __doc__)
