"""Checks weights, or PyBullet, against laws of rigid bodies that have a closed form, and prints a table.

    python -m experiments.laws hybrid compact pybullet

Each law is written in units in which a body's size L, gravity and so T = sqrt(L / g) are 1. It is then run at each of
`SETTINGS`, and gives its worst error over its tolerance: 1 or less holds.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

import rigidformer_jax as rf
from rigidformer_jax.engines import accurate_bullet
from rigidformer_jax.geometry.overlap import depth_beyond
from rigidformer_jax.geometry.primitives import BOX_CORNERS
from rigidformer_jax.physics.flight import mean_velocities


class Setting(NamedTuple):
    size: float  # m
    gravity: float  # m/s²
    stride: int
    frame_rate: float  # Hz

    def __str__(self) -> str:
        return f"{self.size:g} m, {self.gravity:g} m/s², 1/{self.frame_rate / self.stride:g} s"


SETTINGS = (
    Setting(1, 10, 1, 240),
    Setting(0.3, 9.81, 10, 240),
    Setting(0.01, 9.81, 1, 24),
    Setting(0.01, 1.62, 1, 1000),
    Setting(10, 24.8, 1, 24),
    Setting(10, 9.81, 1, 1000),
)
CUBE, BALL, BRICK = rf.Box((1, 1, 1)), rf.Sphere(0.5), rf.Box((1, 0.6, 0.3))
PLAIN = rf.Floor(0, 1, 1)  # A body's own friction and restitution are then those of the contact.


class Run(NamedTuple):
    """In the laws' units, with frames first and then bodies."""

    time: np.ndarray
    position: np.ndarray
    rotation: Rotation
    velocity: np.ndarray
    spin: np.ndarray

    @property
    def moved(self) -> float:
        return float(np.linalg.norm(self.position - self.position[0], axis=-1).max())

    @property
    def turned(self) -> float:
        """In degrees."""
        return float(np.degrees((self.rotation * self.rotation[0].inv()).magnitude().max()))


@dataclasses.dataclass(frozen=True)
class Bench:
    """A model, or None for PyBullet, in one setting."""

    model: rf.Model | None
    setting: Setting

    @property
    def period(self) -> float:
        return math.sqrt(self.setting.size / self.setting.gravity)

    def steps(self, duration: float) -> int:
        return max(2, math.ceil(duration * self.period * self.setting.frame_rate / self.setting.stride))

    def scene(
        self,
        shapes: Sequence[Any],
        positions: Any,
        *,
        velocities: Any = 0,
        spins: Any = 0,
        floor: rf.Floor | None = PLAIN,
        **given: Any,
    ) -> rf.Scene:
        (size, gravity, stride, frame_rate), zeros = self.setting, np.zeros((len(shapes), 3))
        given = {"mass": 1, "friction": 0.5, "restitution": 0.3} | given
        if self.model and not self.model.network.limits.solver and floor in (PLAIN, None):
            # The learned networks know one floor. Where it touches a lone body, the products stay as they were.
            if floor and len(shapes) == 1:
                given |= {name: given[name] / getattr(rf.Floor(), name) for name in ("friction", "restitution")}
            floor = rf.Floor(0 if floor else -100 * size)
        moving: dict[str, Any] = {
            "velocities": (zeros + velocities) * size / self.period,
            "angular_velocities": (zeros + spins) / self.period,
        }
        world: dict[str, Any] = {"gravity": gravity, "floor": floor, "stride": stride, "frame_rate": frame_rate}
        return rf.Scene.from_meshes(shapes, positions=size * np.array(positions), size=size, **moving, **world, **given)

    def run(
        self,
        shapes: Sequence[Any],
        positions: Any,
        duration: float,
        *,
        force: Any = None,
        torque: Any = None,
        **given: Any,
    ) -> Run:
        (size, gravity, *_), scene, steps = self.setting, self.scene(shapes, positions, **given), self.steps(duration)
        loads = (force, gravity), (torque, gravity * size)
        controls = rf.Control(
            *(None if x is None else unit * np.broadcast_to(x, (steps, len(shapes), 3)) for x, unit in loads)
        )
        if self.model is None:
            positions, quaternions, *velocities = accurate_bullet.simulate(scene, steps, controls)
        else:
            result = rf.rollout(self.model, scene, steps + 1, controls=controls)
            positions, quaternions = result["positions"][0], result["quaternions"][0]
            if "velocities" in result:
                velocities = [result["velocities"][0], result["angular_velocities"][0]]
            else:  # Each frame gets the mean of the steps on its two sides.
                means = (
                    np.concatenate([x[:1], x, x[-1:]]) for x in mean_velocities(positions, quaternions, scene.time_step)
                )
                velocities = [(x[1:] + x[:-1]) / 2 for x in means]
        time, rotation = (
            np.arange(steps + 1) * scene.time_step / self.period,
            Rotation.from_quat(quaternions, scalar_first=True),
        )
        return Run(time, positions / size, rotation, velocities[0] * self.period / size, velocities[1] * self.period)


Law = Callable[[Bench], float]
LAWS: dict[str, Law] = {}


def law(function: Law) -> Law:
    LAWS[str(function.__doc__)] = function
    return function


def _inertia(box: rf.Box) -> np.ndarray:
    return (np.sum(np.square(box.extents)) - np.square(box.extents)) / 12


def _about_y(degrees: float) -> Rotation:
    return Rotation.from_euler("y", degrees, degrees=True)


@law
def free_flight(bench: Bench) -> float:
    "free flight is a parabola, also 3,000 L away"
    start, velocity = np.array([[0, 0, 20], [3000, -3000, 3000]]), np.array([[1, 2, 3], [0.01, 20, 20]])
    run = bench.run([CUBE] * 2, start, 4, velocities=velocity, floor=None)
    time = run.time[:, None, None]
    return float(
        np.linalg.norm(run.position - (start + velocity * time - time**2 / 2 * [0, 0, 1]), axis=-1).max() / 0.01
    )


@law
def tumbling(bench: Bench) -> float:
    "a tumbling body keeps its angular momentum and energy"
    run = bench.run([BRICK], [[0, 0, 60]], 9, spins=[0.3, 2.5, 0.3], floor=None)
    own = run.rotation.inv().apply(run.spin)
    momentum, energy = run.rotation.apply(own * _inertia(BRICK)), (own**2 * _inertia(BRICK)).sum(axis=-1)
    drift = np.linalg.norm(momentum - momentum[0], axis=-1).max() / np.linalg.norm(momentum[0])
    return float(max(drift / 0.02, abs(energy / energy[0] - 1).max() / 0.01))


@law
def bounce(bench: Bench) -> float:
    "a ball or a flat box rebounds with its restitution, from any height"
    errors = []
    for shape, (height, restitution) in itertools.product((BALL, CUBE), ((0.7, 0.5), (2.3, 0.9), (9, 0.25))):
        fall = math.sqrt(2 * height)
        run = bench.run([shape], [[0, 0, 0.5 + height]], fall * (1 + restitution), restitution=restitution)
        bounces = np.sum(fall * (2 * np.cumsum(restitution ** np.arange(9)) - 1) < run.time[-1])
        energy = max(0, run.position[-1, 0, 2] - 0.5 + run.velocity[-1, 0, 2] ** 2 / 2)
        errors.append(abs((energy / height) ** (0.5 / bounces) - restitution))
    return float(max(errors) / 0.05)


@law
def slide(bench: Bench) -> float:
    "a block slides as far as its friction gives, and does not turn"
    errors, heading = [], np.array([0.8, 0.6, 0])
    for friction in (0, 0.15, 0.6):
        run = bench.run([BRICK], [[0, 0, 0.15]], 5, velocities=1.5 * heading, friction=friction)
        time = min(run.time[-1], 1.5 / friction if friction else np.inf)
        way = 1.5 * time - friction * time**2 / 2
        errors += [
            np.linalg.norm(run.position[-1, 0] - run.position[0, 0] - way * heading) / way / 0.03,
            run.turned / 2,
        ]
    return float(max(errors))


@law
def ramp(bench: Bench) -> float:
    "it holds on a ramp under the friction angle, and slides over it"
    errors = []
    for friction, beyond in itertools.product((0.25, 0.8), (-4, 6)):
        tilt = _about_y(degrees := math.degrees(math.atan(friction)) + beyond)
        pose = {
            "quaternions": [tilt.as_quat(scalar_first=True)] * 2,
            "kinematic": [True, False],
            "friction": [1, friction],
        }
        run = bench.run([rf.Box((20, 4, 1)), BRICK], tilt.apply([[0, 0, -0.5], [-5, 0, 0.15]]), 6, floor=None, **pose)
        way = (
            max(0, math.sin(math.radians(degrees)) - friction * math.cos(math.radians(degrees))) * run.time[-1] ** 2 / 2
        )
        errors.append(abs(run.moved - way) / (0.1 * way or 0.01))
    return max(errors)


@law
def rolling(bench: Bench) -> float:
    "a sliding ball rolls on at 5/7 of its speed, and a cylinder at 2/3"
    lying, errors = Rotation.from_euler("x", 90, degrees=True).as_quat(scalar_first=True), []
    for shape, kept in ((BALL, 5 / 7), (rf.Cylinder(0.5, 1), 2 / 3)):
        run = bench.run([shape], [[0, 0, 0.5]], 15, quaternions=[lying], velocities=[2, 0, 0], friction=0.3)
        errors.append(abs(run.velocity[run.time > 4, 0, 0] / (2 * kept) - 1).max())
    return float(max(errors) / 0.03)


@law
def rest(bench: Bench) -> float:
    "a lone body and a tower of five stay at rest"
    run = bench.run([CUBE] * 6, [[4, 0, 0.5], *([0.03 * (-1) ** k, 0, 0.5 + k] for k in range(5))], 40)
    return max(run.moved / 0.02, run.turned / 0.5)


@law
def heavy_on_light(bench: Bench) -> float:
    "a body rests on one of a hundredth of its mass"
    return bench.run([CUBE] * 2, [[0, 0, 0.5], [0.1, 0, 1.5]], 10, mass=[1, 100]).moved / 0.02


@law
def collision(bench: Bench) -> float:
    "a collision keeps momentum, and has its restitution"
    errors, mass = [], np.array([1, 3])
    for shape, restitution in ((BALL, 0.8), (CUBE, 0.3)):
        start = {"velocities": [[2, 0, 0], [-0.3, 0, 0]], "mass": mass, "restitution": math.sqrt(restitution)}
        run = bench.run([shape] * 2, [[-1.1, 0, 20], [1, 0, 20]], 2, floor=None, **start)
        before, after = run.velocity[[0, -1], :, 0]
        errors += [abs(after @ mass / (before @ mass) - 1) / 0.005, abs(np.diff(after)[0] / 2.3 - restitution) / 0.05]
    return float(max(errors))


@law
def wall(bench: Bench) -> float:
    "a body at 25 L / T does not pass a wall of 0.1 L"
    errors = []
    for shape in (BALL, CUBE):
        start = {"velocities": [[0, 0, 0], [25, 0, 0]], "kinematic": [True, False], "floor": None}
        run = bench.run([rf.Box((0.1, 12, 12)), shape], [[0, 0, 0], [-4.3, 0, 0]], 1, **start)
        errors.append(max(0, run.position[:, 1, 0].max() + 0.55) / 0.05)
    return float(max(errors))


@law
def fast_spin(bench: Bench) -> float:
    "a spin of 40 / T does not alias"
    run = bench.run([BRICK], [[0, 0, 20]], 1, spins=[0, 0, 40], floor=None)
    error = (run.rotation * Rotation.from_rotvec(run.time[:, None, None] * [0, 0, -40])).magnitude().max()
    return float(max(0.5 * error / 0.05, abs(run.spin[:, 0, 2] / 40 - 1).max() / 0.02))


@law
def sunk(bench: Bench) -> float:
    "a body that starts 0.02 L deep settles, and is not thrown"
    run = bench.run([CUBE] * 2, [[0, 0, 0.48], [0.1, 0, 1.46]], 10, restitution=0.9)
    heights = run.position[..., 2] - [0.5, 1.5]
    return float(max(heights.max(), abs(heights[-1]).max()) / 0.01)


@functools.cache
def _bowl() -> trimesh.Trimesh:
    """One shell, 3 wide, whose inner bottom is at a height of 0.3."""
    return trimesh.creation.revolve([[0, 0], [1.1, 0], [1.5, 1.5], [1.25, 1.5], [0.9, 0.3], [0, 0.3]], sections=12)


@law
def bowl(bench: Bench) -> float:
    "a bowl in one piece holds what is dropped into it"
    errors = []
    for shape in (BALL, CUBE):
        run = bench.run([_bowl(), shape], [[0, 0, 0], [0.05, 0, 2.3]], 8, kinematic=[True, False])
        errors.append(abs(run.position[-1, 1, 2] - 0.8) / 0.05)
    return float(max(errors))


@law
def pusher(bench: Bench) -> float:
    "a kinematic pusher keeps its path, and moves a box"
    start = {"velocities": [[0.2, 0, 0], [0, 0, 0]], "kinematic": [True, False], "restitution": 0, "friction": 0.4}
    run = bench.run([rf.Box((0.2, 1.4, 0.5)), CUBE], [[-0.8, 0, 0.3], [0, 0, 0.5]], 8, **start)
    path = np.linalg.norm(run.position[:, 0] - run.position[0, 0] - np.outer(run.time, [0.2, 0, 0]), axis=-1).max()
    return float(max(path / 0.002, np.linalg.norm(run.position[-1, 1] - [0.2 * run.time[-1] - 0.2, 0, 0.5]) / 0.03))


@law
def forces(bench: Bench) -> float:
    "a force under the friction limit moves nothing; Newton's law holds"
    held, pushed = (bench.run([BRICK], [[0, 0, 0.15]], 4, mass=2, force=[x, 0, 0]) for x in (0.9, 1.6))
    turned = bench.run([BRICK], [[0, 0, 20]], 2, mass=2, torque=[0, 0, 0.1], floor=None)
    way, spin = 0.3 * pushed.time[-1] ** 2 / 2, 0.05 / _inertia(BRICK)[2] * turned.time[-1]
    return float(
        max(held.moved / 0.01, abs(pushed.moved / way - 1) / 0.03, abs(turned.spin[-1, 0, 2] / spin - 1) / 0.03)
    )


@law
def tumbling_boxes(bench: Bench) -> float:
    "bouncy boxes that tumble onto one another do not overlap, or gain energy"
    errors = []
    for seed, (friction, restitution) in enumerate(((0.5, 0.8), (1, 0.98))):
        random = np.random.default_rng(seed)
        positions = random.uniform(-0.2, 0.2, (3, 3)) + np.outer([1, 2.7, 4.4], [0, 0, 1])
        turns = {
            "quaternions": Rotation.random(3, random).as_quat(scalar_first=True),
            "spins": random.normal(size=(3, 3)),
        }
        run = bench.run([BRICK] * 3, positions, 8, friction=friction, restitution=restitution, **turns)
        spinning = (run.rotation.inv().apply(run.spin) ** 2 * _inertia(BRICK)).sum(axis=-1)
        energy = (run.position[..., 2] + ((run.velocity**2).sum(axis=-1) + spinning) / 2).sum(axis=-1)
        corners = BOX_CORNERS * BRICK.extents @ run.rotation.as_matrix().mT + run.position[:, :, None]
        frames = corners[:: 1 + len(corners) // 200, :, None]
        depths = [depth_beyond(a, b, 1e-3) or 0 for frame in frames for a, b in itertools.combinations(frame, 2)]
        errors += [max(*depths, -corners[..., 2].min()) / 0.05, (energy / energy[0] - 1).max() / 0.01]
    return float(max(errors))


@jax.jit
def _slopes(model: rf.Model, world: rf.World, state: rf.State, steps: int, change: rf.State) -> jax.Array:
    def last(state: rf.State) -> jax.Array:
        return jax.lax.fori_loop(0, steps, lambda _, state: rf.step(model, world, state), state).positions

    return jax.jvp(last, (state,), (change,))[1]


@law
def gradients(bench: Bench) -> float:
    "derivatives have a physical size at rest, and match a slide's and a bounce's"
    if (model := bench.model) is None:
        raise rf.InputError("it has no derivatives")

    def slope(height: float, duration: float, name: str, axis: int, **given: Any) -> tuple[float, float]:
        world, state = rf.reset(model, bench.scene([CUBE], [[0, 0, height]], **given))
        change = jax.tree.map(np.zeros_like, state)
        getattr(change, name)[0, axis] = 1
        steps = bench.steps(duration)
        return float(_slopes(model, world, state, steps, change)[0, axis]), steps * float(
            world.time_step
        ) / bench.period

    resting, time = slope(0.5, 2, "velocities", 0)
    sliding, _ = slope(0.5, 5, "velocities", 0, velocities=[1, 0, 0], friction=0.25)
    # From a height H, it is at e sqrt(2 H) s - s² / 2, with s = t - sqrt(2 H).
    bouncing, end = slope(2.5, 2.7, "positions", 2, restitution=0.5)
    right = 0.5 * (end - 2) / 2 - 0.5 + (end - 2) / 2
    return max(
        abs(resting) / bench.period / time,
        abs(sliding / bench.period / 4 - 1) / 0.1,
        abs(bouncing - right) / 0.1 / max(abs(right), 0.2),
    )


def verdict(model: rf.Model | None, check: Law, settings: Sequence[Setting] = SETTINGS) -> str:
    """In how many settings the law holds, of those that the model takes, and its worst error over the tolerance."""
    errors = []
    for setting in settings:
        try:
            errors.append(check(Bench(model, setting)))
        except rf.InputError:
            continue
    return f"{sum(error <= 1 for error in errors)} of {len(errors)}; {np.max(errors):.2g}" if errors else "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", nargs="+", help="as `rf.load` takes them, or pybullet")
    names = parser.parse_args().weights
    warnings.simplefilter("ignore")  # of the starts that overlap on purpose
    models = [None if name == "pybullet" else rf.load(name) for name in names]
    print(f"Settings: {'; '.join(map(str, SETTINGS))}.\n\n| law | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for title, check in LAWS.items():
        print(f"| {title} | {' | '.join(verdict(model, check) for model in models)} |", flush=True)


if __name__ == "__main__":
    main()
