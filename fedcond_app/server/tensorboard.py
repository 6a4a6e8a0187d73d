"""A run's learning curves, for TensorBoard."""

from functools import partial

from fedcond.errors import InputError
from fedcond_app.server.results import Results
from fedcond_app.storage.run_folder import RunFolder


class TensorBoard:
    def __init__(self, folder: RunFolder) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError("tensorboard=true needs fedcond's `tensorboard` extra") from None
        self._open = partial(SummaryWriter, str(folder.path / "tensorboard"))
        self._logged = 0

    def log(self, results: Results) -> None:
        curve, metric = results.curve(), results.metric
        with self._open() as writer:
            for point in curve[self._logged :]:
                for tag, key in (("training", metric), ("unseen", f"unseen_{metric}")):
                    if point[key] is not None:
                        writer.add_scalar(f"{metric}/{tag}", point[key], point["round"])
        self._logged = len(curve)
