"""Megatron-LM's loop, which Bridge imports and never runs. This version is one that the probe cannot steer."""

pretrain = train = train_step = evaluate_and_print_results = print
