"""The benchmark's split of the seeds 1 to 1200. It is HopNet's, and serves all three datasets."""

from rigidformer_jax.errors import InputError

SPLITS = ("train", "validation", "test")

# Listed, because HopNet's way of drawing them depends on the iteration order of a Python set.
# fmt: off
_VALIDATION = (
    15, 16, 26, 27, 37, 39, 45, 46, 50, 52, 67, 74, 80, 87, 91, 95, 98, 101, 123, 129, 132, 154, 159, 173, 176, 183,
    188, 197, 207, 217, 222, 226, 256, 260, 261, 263, 265, 306, 311, 319, 350, 354, 379, 380, 383, 416, 433, 445,
    460, 463, 466, 479, 480, 489, 490, 494, 509, 522, 532, 587, 588, 598, 602, 607, 613, 623, 624, 646, 647, 667,
    669, 675, 676, 677, 687, 691, 693, 701, 703, 713, 775, 796, 802, 811, 829, 835, 837, 846, 851, 855, 863, 866,
    868, 870, 879, 887, 896, 902, 904, 917, 946, 961, 977, 1027, 1031, 1044, 1049, 1051, 1059, 1064, 1072, 1074,
    1083, 1085, 1093, 1131, 1158, 1164, 1184, 1192,
)
_TEST = (
    4, 40, 47, 54, 55, 72, 78, 82, 93, 124, 126, 131, 140, 143, 152, 172, 180, 203, 236, 255, 264, 271, 273, 281,
    290, 301, 309, 315, 316, 327, 330, 342, 348, 349, 381, 391, 415, 419, 423, 437, 469, 482, 487, 491, 499, 504,
    507, 542, 545, 547, 551, 553, 595, 599, 616, 626, 641, 652, 655, 672, 694, 716, 724, 729, 731, 747, 755, 764,
    772, 794, 804, 809, 812, 817, 826, 830, 849, 854, 860, 883, 905, 908, 924, 926, 944, 959, 969, 975, 982, 1000,
    1011, 1019, 1021, 1028, 1033, 1034, 1039, 1042, 1060, 1061, 1073, 1092, 1102, 1103, 1104, 1106, 1111, 1118,
    1121, 1124, 1136, 1139, 1144, 1150, 1167, 1169, 1175, 1179, 1190, 1197,
)
# fmt: on
SEEDS = {
    "train": tuple(sorted(set(range(1, 1201)) - {*_VALIDATION, *_TEST})),
    "validation": _VALIDATION,
    "test": _TEST,
}


def effective_limit(limit_per_split: int | None) -> int | None:
    """The limit, or None where it leaves nothing out."""
    if limit_per_split is not None and limit_per_split < 1:
        raise InputError(f"the limit per split must be at least 1, not {limit_per_split}.")
    return limit_per_split if limit_per_split and limit_per_split < len(SEEDS["train"]) else None
