"""All that stands in for CUDA. FlashInfer's tuner asks whether a graph is being captured, and times with events."""

import torch

own_timings = []  # the tactics that FlashInfer's own tuner has timed


def stand_in(assign=setattr):
    from flashinfer.autotuner import AutoTuner, get_autotune_process_group

    def time_once(self, runner, inputs, tactic, config, input_tensor_batches=None, **kwargs):
        own_timings.append(tactic)
        runner(inputs, tactic=tactic, **kwargs)
        cost = torch.tensor(float(runner.cost(tactic)))
        if (group := get_autotune_process_group()) is not None:
            torch.distributed.all_reduce(cost, group=group)
        return float(cost)

    assign(torch.cuda, "is_current_stream_capturing", lambda: False)
    assign(AutoTuner, "_profile_single_kernel", time_once)
