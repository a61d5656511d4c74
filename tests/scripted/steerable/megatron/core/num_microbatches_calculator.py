def get_num_microbatches():
    return 1


def get_current_running_global_batch_size():
    return 4
