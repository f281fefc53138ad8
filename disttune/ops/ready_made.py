"""What the runners of the ready-made ops have in common."""

from disttune.spec import TunableRunner
from disttune.spec.traits import MinGain, Traits

# What a sample leaves out: the op's neighbours in a CUDA graph, or the host's checks before a pick.
_MIN_GAINS = {"cuda": MinGain(0.7, 0.03), "cpu": MinGain(1.0, 0.03)}


class ReadyMadeRunner(Traits, TunableRunner):
    is_ready_made = True

    def min_gain(self, bucket: tuple[int, ...], device_type: str) -> MinGain:
        us, share = _MIN_GAINS.get(device_type, MinGain())
        return MinGain(us, max(share, self.least_lead(bucket, device_type)))

    def least_lead(self, bucket: tuple[int, ...], device_type: str) -> float:
        """The share by which a lead may shrink between its timing and its use. A smaller lead isn't trusted."""
        return 0.0
