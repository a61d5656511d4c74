"""Records which datasets a Megatron job trains on."""


def install(node_folder: str) -> None:
    """Called once in each rank, as `pretrain()` begins."""
