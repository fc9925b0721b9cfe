"""Refusing an elastic job that could not grow."""

import os

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.launcher import torchrun_command

_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
_PROGRAM_ENDINGS = ("torchrun", "distributed.run", "distributed.launch", "distributed/run.py")


def check_nodes_can_join() -> None:
    """Unless told otherwise, torchrun publishes its store's address only in the first round of a rendezvous.

    A node that joins later waits for it in vain, and takes the job down. The workers cannot mend that: by then
    torchrun has stopped them.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or not (command := torchrun_command()):
        return
    from torch.distributed.run import get_args_parser, parse_min_max_nnodes

    # The workers' variables do not show the range of nodes. torchrun's own parser knows every way to give it.
    program = next(index for index, word in enumerate(command) if word.endswith(_PROGRAM_ENDINGS))
    options, _ = get_args_parser().parse_known_args(command[program + 1 :])
    fewest, most = parse_min_max_nnodes(options.nnodes)
    if fewest < most and options.rdzv_backend != "static" and not options.standalone:
        raise UserError(
            f"This elastic job (--nnodes {options.nnodes}) would fail when a node joins, because torchrun does not "
            f"tell a late node where its store is. On every node, start torchrun with {_OWN_STORE}=1 in its "
            "environment. --env comes too late for that."
        )
