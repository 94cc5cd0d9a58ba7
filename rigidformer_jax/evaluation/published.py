"""The figures of the author's release (Dou et al., arXiv 2605.09196), for the scenes that they were taken on."""

from collections.abc import Iterator, Mapping

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.evaluation.formats import Cells
from rigidformer_jax.networks.model import View

# From its README. By dataset, stride and frame: position RMSE in metres, and rotation RMSE in degrees.
_PUBLISHED = {
    "movi_a": {
        1: {50: (0.040, 4.81), 75: (0.086, 10.64), 100: (0.145, 17.57)},
        5: {50: (0.029, 2.94), 75: (0.068, 7.76), 100: (0.120, 13.76)},
        10: {50: (0.016, 1.43), 100: (0.092, 11.26)},
    },
    "movi_b": {
        1: {50: (0.030, 3.29), 75: (0.061, 7.16), 100: (0.108, 12.65)},
        5: {50: (0.020, 2.71), 75: (0.048, 6.32), 100: (0.090, 11.52)},
        10: {50: (0.012, 1.22), 100: (0.071, 8.74)},
    },
    "movi_sphere": {
        1: {50: (0.022, 2.93), 75: (0.045, 6.28), 100: (0.078, 10.74)},
        5: {50: (0.017, 2.02), 75: (0.040, 4.83), 100: (0.073, 8.85)},
        10: {50: (0.010, 0.88), 100: (0.062, 6.58)},
    },
}
# From its `docs/partial_point_clouds.md`, which has only stride 1. By dataset and view, at frames 50, 75 and 100: the
# errors of the released weights, and of those fine-tuned on that view.
_PARTIAL = {
    "movi_a": {
        "seen": ([(0.055, 4.84), (0.111, 10.69), (0.182, 17.84)], [(0.055, 4.82), (0.110, 10.52), (0.182, 17.53)]),
        "completed": ([(0.052, 5.24), (0.097, 10.73), (0.162, 18.02)], [(0.047, 4.71), (0.092, 9.78), (0.156, 16.44)]),
    },
    "movi_b": {
        "seen": ([(0.041, 3.75), (0.083, 8.04), (0.142, 14.29)], [(0.040, 3.67), (0.080, 7.90), (0.136, 13.90)]),
        "completed": ([(0.036, 3.75), (0.075, 7.88), (0.129, 13.48)], [(0.034, 3.54), (0.069, 7.54), (0.120, 13.21)]),
    },
    "movi_sphere": {
        "seen": ([(0.053, 3.30), (0.110, 7.15), (0.184, 12.65)], [(0.053, 3.26), (0.108, 7.11), (0.180, 12.60)]),
        "completed": ([(0.023, 3.08), (0.048, 6.54), (0.083, 11.10)], [(0.026, 2.92), (0.054, 6.23), (0.093, 10.63)]),
    },
}
_OBSERVED = {"movi_a": "751 of 772", "movi_b": "796 of 804", "movi_sphere": "756 of 772"}


def published_for(dataset: Dataset, view: View = "full", *, fine_tuned: bool = False) -> Cells:
    """The author's errors, or none unless these are exactly the scenes that they were taken on."""
    if not dataset.is_benchmark or dataset.is_subset or dataset.split != "test" or dataset.name not in _PUBLISHED:
        return {}
    rows: Mapping[int, Mapping[int, tuple[float, float]]] = _PUBLISHED[dataset.name]
    if view != "full":
        rows = {1: dict(zip((50, 75, 100), _PARTIAL[dataset.name][view][fine_tuned], strict=True))}
    return {
        str(stride): {str(frame): {"position_rmse": m, "rotation_rmse_deg": deg} for frame, (m, deg) in row.items()}
        for stride, row in rows.items()
    }


def published_notes(dataset: Dataset, view: View, *, fine_tuned: bool) -> Iterator[str]:
    """What `published_for` gives, and for a partial view the author's other row."""
    if not published_for(dataset):
        yield "No published figures are shown, since they hold only for a benchmark's whole test split."
        return
    yield f"Published: the author's model trained on {dataset.name} (Dou et al., arXiv 2605.09196)."
    if view != "full":
        shown, other = ("after", "Before") if fine_tuned else ("before", "After")
        errors = " and ".join(f"{m:.3f} / {deg:.2f}" for m, deg in _PARTIAL[dataset.name][view][not fine_tuned])
        yield (
            f"Those figures are for the {view} view of {_OBSERVED[dataset.name]} bodies, {shown} fine-tuning on it. "
            f"{other} that, they are {errors.replace(' and ', ', ', 1)} at frames 50, 75 and 100."
        )
