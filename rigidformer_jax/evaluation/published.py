"""The figures in the README of the author's release (Dou et al., arXiv 2605.09196)."""

from rigidformer_jax.data.dataset import Dataset

# By dataset, stride and frame: position RMSE in metres, and rotation RMSE in degrees.
_FIGURES = {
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


def published_for(dataset: Dataset) -> dict[int, dict[int, dict[str, float]]]:
    """The author's errors by stride and frame, or none unless these are exactly the scenes that they were taken on."""
    if not dataset.is_benchmark or dataset.is_subset or dataset.split != "test":
        return {}
    return {
        stride: {frame: {"position_rmse": metres, "rotation_rmse_deg": angle} for frame, (metres, angle) in row.items()}
        for stride, row in _FIGURES.get(dataset.name, {}).items()
    }
