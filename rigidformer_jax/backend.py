"""Every choice that depends on the device: precision, the form of kernels, and the compiler's options and cache."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar, get_args

import jax
import loky
import threadpoolctl
from jax.experimental.layout import Layout, with_layout_constraint

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import cache_dir
from rigidformer_jax.jax_fixes import WITHOUT_CPU_LIBRARY

Precision = Literal["highest", "high", "bfloat16"]
KernelForm = Literal["plain", "split", "transposed"]
CompilerOptions = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")

# Up to this many bodies, a step takes the time of reading the weights and not that of the arithmetic.
_FEW_BODIES = 32
_TRITON = "xla_gpu_enable_triton_gemm"  # a search for the fastest matrix multiplications, which doubles compile time
# The compiler would join two multiplications by one kernel, and copy their rows to do so.
_UNMERGED: CompilerOptions = {"xla_gpu_dot_merger_threshold_mb": 0}
# For what runs once or multiplies little, a search for the fastest GPU kernels would cost a minute and gain nothing.
UNTUNED: CompilerOptions = {
    _TRITON: False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
# Two of the compiler's passes. The first spends seconds on kernels for norms, which gain up to 5%.
_NORM_KERNELS, _PADDING = "triton-softmax-rewriter", "cublas-pad-for-gemms"


def keep_compiled_programs() -> None:
    """In the user's cache, for later processes, unless JAX has been told where to keep them."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "compiled"))
        # JAX's default of a second would leave out the programs that fold weights and start a run.
        if jax.config.values["jax_persistent_cache_min_compile_time_secs"] == 1:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _platform() -> str:
    chosen = jax.config.values["jax_default_device"]  # a device, a platform's name, or None
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def _on_gpu() -> bool:
    return _platform() == "gpu"


def on_cpu() -> bool:
    return _platform() == "cpu"


def are_placed(arrays: Sequence[jax.Array]) -> bool:
    """Whether any was put on a particular device, where JAX then runs whatever reads it."""
    return any(getattr(array, "committed", False) for array in arrays)


def with_callers_settings(function: Callable[..., Result]) -> Callable[..., Result]:
    """For another thread, which would not inherit them."""
    in_float64, device = (jax.config.values[name] for name in ("jax_enable_x64", "jax_default_device"))

    def call(*args: object) -> Result:
        with jax.enable_x64(in_float64), jax.default_device(device):
            return function(*args)

    return call


def map_on_cores(function: Callable[[Item], Any], items: Iterable[Item]) -> list[Any]:
    """A solver's kernels are too small to be shared among a CPU's cores, so each core takes items of its own."""
    # Waiting keeps each core to one item at a time.
    finished = with_callers_settings(lambda item: jax.block_until_ready(function(item)))
    with ThreadPoolExecutor(loky.cpu_count() if on_cpu() else 1) as threads:
        return list(threads.map(finished, items))


def solver_device(
    weights: Sequence[jax.Array] = (), *, bodies: float, largest: int
) -> contextlib.AbstractContextManager:
    """A few small scenes stay on the host, unless the user has chosen a device. A GPU would only launch kernels.

    Args:
        bodies: of all scenes that are solved together.
        largest: the most in one scene.
    """
    is_chosen = jax.config.values["jax_default_device"] or are_placed(weights)
    is_small = largest <= 16 and bodies <= 256
    has_host = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    if _on_gpu() and has_host and not is_chosen and is_small:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


def resolve(precision: str) -> Precision:
    """The precision that this machine uses when asked for `precision`."""
    if precision not in get_args(Precision):
        raise InputError(f"precision is {precision!r}, but it must be one of {', '.join(get_args(Precision))}.")
    # Several 16-bit passes only pay where there are matrix units.
    if precision == "high" and on_cpu():
        return "highest"
    return "highest" if any(map(_lacks_bfloat16, jax.devices())) else precision  # type: ignore[return-value]


def _lacks_bfloat16(device: jax.Device) -> bool:
    """NVIDIA's GPUs before Ampere refuse the algorithm of `high`, and emulate `bfloat16` in float32."""
    # NVIDIA's capabilities read "7.5", and AMD's "gfx90a".
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return major.isdigit() and int(major) < 8


def kernel_form(precision: Precision, *, bodies: int) -> KernelForm:
    """How to store constant kernels for steps of this many bodies.

    "split" makes the passes of `high` one float16 multiplication.

    "transposed" is for few rows on a CPU, whose library repacks the right factor in every multiplication. That should
    be the rows and not the kernel.
    """
    if precision == "high":
        return "split"
    few = bodies <= _FEW_BODIES
    return "transposed" if few and precision == "highest" and on_cpu() else "plain"


def quick_options(*, solver: bool) -> CompilerOptions:
    """With these, a GPU's compiler searches for no kernels."""
    if _on_gpu():
        return UNTUNED | {"xla_disable_hlo_passes": _NORM_KERNELS}
    # A CPU's library takes longer to start than a solver's small sums do. Later versions may not know the option.
    return dict(WITHOUT_CPU_LIBRARY) if solver and jax.__version_info__ < (0, 13) else {}


def rollout_options(precision: Precision, *, bodies: int, tuned: bool) -> CompilerOptions:
    """For a learned network. A solver has `quick_options`."""
    if not _on_gpu():
        return {}
    # Split kernels are aligned already. That pass would copy their inputs and outputs to pad the rows as well.
    skipped = [_PADDING] * (precision == "high") + [_NORM_KERNELS] * (not tuned)
    # Many kernels are too small to fill the card, so those that do not depend on each other run side by side.
    options = _UNMERGED | {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
    options |= {"xla_disable_hlo_passes": ",".join(skipped)} if skipped else {}
    if not tuned:
        return UNTUNED | options
    if bodies > _FEW_BODIES:
        # Only attention needs the search: without it, each of its three passes at `high` is a kernel of its own.
        return options | {_TRITON: precision == "high", "xla_gpu_triton_gemm_any": False}
    if jax.__version_info__ >= (0, 11, 2):
        # A search triples the compiler's work, to gain 3% over the kernels that a cost model picks.
        options |= UNTUNED | {"xla_gpu_experimental_cost_model_gemm_tiling_default": True}
    return options | {_TRITON: precision != "highest"}


def update_options() -> CompilerOptions:
    # Without the first, the compiler picks kernels by timing them, and a continued run could round differently.
    options = {"xla_gpu_deterministic_ops": True, _TRITON: False, "xla_disable_hlo_passes": _NORM_KERNELS}
    return options | _UNMERGED if _on_gpu() else {}


def multiplies_alone(*, rows: int) -> bool:
    """A large multiplication is fastest in cuBLAS, where it does not go if it is fused with what follows."""
    return rows >= 768


def sums_by_multiplying(entries: int) -> bool:
    """A GPU adds up the rows of a large bfloat16 array faster by multiplying it with ones."""
    return entries > 2**22 and _on_gpu()


def row_major(x: jax.Array) -> jax.Array:
    """Keeps a GPU's compiler from storing `x` in another order, which it would pay for with float32 copies."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if _on_gpu() else x


def unrolls_reduction(length: int) -> bool:
    """On a GPU, chains of elementwise operations fuse into one pass, six times as fast as short reductions."""
    return length <= 64 and _on_gpu()


def attends_elementwise(*, keys: int, masked_scores: int | None) -> bool:
    """With this few keys, or scores of one head, a GPU is faster elementwise than with a batch of tiny matrices."""
    return _on_gpu() and (keys <= 4 if masked_scores is None else masked_scores <= 1024)


def contact_batches() -> tuple[int, int]:
    """How many pairs of parts are examined at once, and how many contact manifolds are solved at once.

    A CPU gains by skipping empty batches, and a GPU by launching few kernels.
    """
    return (8192, 8192) if _on_gpu() else (32, 32)


def slots_per_core() -> int | None:
    """The most bodies of different scenes that one core of a CPU solves together. A GPU takes all at once."""
    return 128 if on_cpu() else None


@functools.cache
def keep_lapack_to_one_thread() -> None:
    """On a CPU, JAX factorises with SciPy's OpenBLAS, which from 200 rows on uses threads that spin as they wait.

    Beside any other work, that makes a pile's solve a hundred times as slow. The limit holds for the whole process.
    """
    importlib.import_module("scipy.linalg")
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    blas.select(filepath=[own["filepath"] for own in blas.info() if "numpy" not in own["filepath"]]).limit(limits=1)


def clouds_at_once() -> int:
    """A GPU needs this many point clouds to be busy, and a CPU is fastest on what stays in its cache."""
    return 4 if on_cpu() else 512


def prunes_search(partners: int) -> bool:
    """Whether tiles with this many partners are faster to sort and bound than to search in full."""
    return partners > (768 if _on_gpu() else 192)


def search_blocking() -> tuple[int, int, int]:
    """For the neighbour search: into how many parts a thread splits its two tiles, and the pairs of tiles at once.

    The last bounds the memory of a backend that writes out the distances before it takes their minimum.
    """
    return (4, 8, 2**19) if _on_gpu() else (1, 1, 2**8)
