import datetime
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from rigidformer_jax.cli.main import main
from rigidformer_jax.data.dataset import open_dataset
from rigidformer_jax.geometry.mesh import format_obj
from tests.recordings import MESHES

CUBE = {"shape": "cube", "size": 0.1, "mass": 0.4, "friction": 0.2, "restitution": 0.1}
NAMES = "time,x,y,z,qw,qx,qy,qz"
TIMES = np.arange(40) / 120
EPOCH = 1_700_000_000


def flight(times=TIMES, start=0.0):
    """Rows of time, position and wxyz."""
    t = times[:, None]
    turned = Rotation.from_rotvec(t * [3, 9, 12]) * Rotation.from_rotvec([0.3, 0, start])
    return np.hstack([t, [start, 0.2, 1] + t * [1, -0.5, 0.4] + t**2 * [0, 0, -5], turned.as_quat(scalar_first=True)])


A, B = flight(), flight(start=0.5)
XYZW = [1, 2, 3, 5, 6, 7, 4]


def text(header, rows, delimiter=","):
    return "".join(line + "\n" for line in [header, *(delimiter.join(map(str, row)) for row in rows)])


def replaced(rows, values):
    changed = A.astype(object)
    changed[rows, 1:] = values
    return text(NAMES, changed)


def nanoseconds(time):
    return EPOCH * 10**9 + round(time * 1e9)


def y_up(rows):
    turn = Rotation.from_euler("x", -90, degrees=True)
    turned = turn * Rotation.from_quat(rows[:, 4:], scalar_first=True)
    return np.hstack([rows[:, :1], turn.apply(rows[:, 1:4]), turned.as_quat(scalar_first=True)])


def in_mm(rows):
    """As Motive and Vicon order them."""
    return np.hstack([rows[:, [5, 6, 7, 4]], 1000 * rows[:, 1:4]])


def ros(kind, position, rotation):
    fields = [f"{position}.{axis}" for axis in "xyz"] + [f"{rotation}.{axis}" for axis in "xyzw"]
    return ",".join(f"field.{kind}.{field}" for field in fields)


ROS = "%time,field.header.seq,field.header.stamp,field.header.frame_id,"
CLEAN = text(NAMES, A)
ONE_BODY = {
    "order and spelling": text("Timestamp (s),PosX,PosY,PosZ,quat_x,quat_y,quat_z,quat_w", A[:, [0, *XYZW]]),
    "units": text("t [ms],x [mm],y [mm],z_cm,qw,qx,qy,qz", A * [1e3, 1e3, 1e3, 100, 1, 1, 1, 1]),
    "row of units": text(f"{NAMES}\ns,mm,mm,mm,,,,", A * [1, 1e3, 1e3, 1e3, 1, 1, 1, 1]),
    "other columns": text(f"id,{NAMES},vx,vel_y,roll", [(i, *row, 1, 2, 3) for i, row in enumerate(A)]),
    "bare quaternion": text("time,px,py,pz,w,x,y,z", A),
    "spreadsheet": ("Take 1\n\n" + CLEAN.replace(",", ";").replace(".", ",")).replace("\n", "\r\n").encode("utf-16"),
    "tabs and BOM": CLEAN.replace(",", "\t").encode("utf-8-sig"),
    "TUM": text("# ground truth\n# timestamp tx ty tz qx qy qz qw", [(EPOCH + r[0], *r[XYZW]) for r in A], " "),
    "EuRoC": text(
        "#timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], q_RS_z [], "
        "b_w_RS_S_x [rad s^-1]",
        [(nanoseconds(row[0]), *row[1:], 0) for row in A],
    ),
    "ROS": text(
        ROS + ros("pose", "position", "orientation"),
        [(nanoseconds(i // 3 / 40), i, nanoseconds(row[0]), "world", *row[XYZW]) for i, row in enumerate(A)],
    ),
    "ROS without stamps": text(
        ROS + ros("pose", "position", "orientation"), [(nanoseconds(r[0]), 0, 0, "world", *r[XYZW]) for r in A]
    ),
    "two-part stamps": text(
        "header.stamp.secs,header.stamp.nsecs,x,y,z,qw,qx,qy,qz",
        [(*divmod(nanoseconds(row[0] + 0.9), 10**9), *row[1:]) for row in A],
    ),
    "dates": text(NAMES, [(datetime.datetime.fromtimestamp(EPOCH + r[0], datetime.UTC), *r[1:]) for r in A]),
    "rounded times": text(NAMES, [(f"{row[0]:.3f}", *row[1:]) for row in A]),
    "late arrival": text(NAMES, [(row[0] + 0.003 * (i * 0.618 % 1), *row[1:]) for i, row in enumerate(A)]),
    "uneven capture": text(NAMES, flight(TIMES + 0.003 * np.sin(np.arange(40) ** 2))),
    "signs and lengths": text(NAMES, [(*row[:4], *(-1) ** (i + 1) * 1.004 * row[4:]) for i, row in enumerate(A)]),
    "lost rows": text(NAMES, np.delete(A, [1, 7, 8, 9, 20], axis=0)),
    "most rows lost": text(NAMES, A[np.isin(np.arange(40) % 13, (0, 2, 4, 5, 7, 9, 11))]),
    "a burst": text(NAMES, [(A[21, 0] - 1e-4 * (21 - i) if i in (19, 20) else r[0], *r[1:]) for i, r in enumerate(A)]),
    "blank rows": replaced([3, 4, 30], ""),
    "NaN": replaced([3, 4, 30], "NaN"),
    "zeros": replaced([3, 4, 30], 0),
    "at the origin": replaced([3, 4, 30], [0, 0, 0, 1, 0, 0, 0]),
    "held": replaced([4, 5], A[3, 1:]),
    "repeats and disorder": text(NAMES, A[[0, 1, 1, 3, 2, *range(4, 40), 5]]),
}
TWO_BODIES = {
    "prefixes": text(
        "time," + ",".join(f"{body}_{name}" for body in ("box_1", "Lid") for name in NAMES.split(",")[1:]),
        np.hstack([A, B[:, 1:]]),
    ),
    "a column": text(f"body,{NAMES}", [("Lid", *row) for row in B[B[:, 0] != B[5, 0]]] + [("box_1", *r) for r in A]),
    "ROS": text(
        ROS + "field.child_frame_id," + ros("transform", "translation", "rotation"),
        [
            (nanoseconds(row[0]), 0, nanoseconds(row[0]), "world", name, *row[XYZW])
            for pair in zip(A, B, strict=True)
            for name, row in zip(("box_1", "Lid"), pair, strict=True)
        ],
    ),
    "Motive": text(
        "Format Version,1.23,Take Name,a,Export Frame Rate,120.0,Rotation Type,Quaternion,Length Units,Millimeters\n\n"
        f",Type{',Rigid Body' * 15}{',Marker' * 3}\n,Name{',box_1' * 8}{',Lid' * 7}{',Lid:1' * 3}\n,ID{',1' * 18}\n"
        f",{',Rotation' * 4}{',Position' * 3},Mean Marker Error{',Rotation' * 4}{',Position' * 6}\n"
        "Frame,Time (Seconds),X,Y,Z,W,X,Y,Z,,X,Y,Z,W,X,Y,Z,X,Y,Z",
        [(i, f"{i / 120:.6f}", *in_mm(y_up(A))[i], 0.1, *in_mm(y_up(B))[i], 1, 2, 3) for i in range(40)],
    ),
    "Vicon": text(
        "Objects\n120\n,,Global Angle (Quaternion) box_1:box_1,,,,,,,Global Angle (Quaternion) Lid:Lid,,,,,,\n"
        f"Frame,Sub Frame{',RX,RY,RZ,RW,TX,TY,TZ' * 2}\n,{',,,,,mm,mm,mm' * 2}",
        [(i + 1, 0, *in_mm(A)[i], *(in_mm(B)[i] if i != 9 else ())) for i in range(40)],
    ),
}


@pytest.fixture(autouse=True)
def mesh_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cube.obj").write_bytes(format_obj(MESHES["cube"]))


def run(content, setup=CUBE, *flags):
    Path("take.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    if setup is not None:
        Path("setup.json").write_text(json.dumps(setup))
    return main(["import", "take.csv", "--out", "out", "--split", "test", *flags])


def assert_imported(*bodies, frame_rate=120):
    (scene,) = open_dataset("out", split="test").recordings
    expected = np.stack(bodies, axis=1)
    assert scene.frame_rate == frame_rate
    np.testing.assert_allclose(scene.positions, expected[..., 1:4], atol=1e-6)
    signs = np.sign(np.sum(scene.quaternions[0] * expected[0, :, 4:], axis=-1, keepdims=True))
    np.testing.assert_allclose(scene.quaternions * signs, expected[..., 4:], atol=1e-6)
    return scene


def test_an_even_file_keeps_its_values_and_gets_the_setups(capsys):
    world = {"gravity": 9.81, "floor_height": -0.1, "floor_friction": 1}
    assert run(CLEAN, CUBE | world | {"inertia": 8e-4, "centre_of_mass": [0, 0, 0.01]}) == 0
    scene = assert_imported(A)
    np.testing.assert_array_equal(np.dstack([scene.positions, scene.quaternions])[:, 0], np.float32(A[:, 1:]))
    assert (scene.environment, scene.properties) == (((0, 0, -9.81), 1, 0.5, -0.1), [(0.4, 0.2, 0.1)])
    np.testing.assert_equal(scene.details, {"inertia": 8e-4 * np.eye(3)[None], "centres_of_mass": np.eye(3)[2:] / 100})
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("form", ONE_BODY)
def test_files_as_tools_write_them_give_the_clean_result(form):
    assert run(ONE_BODY[form]) == 0
    assert_imported(A)


@pytest.mark.parametrize("form", TWO_BODIES)
def test_bodies_are_found_by_name(form):
    assert run(TWO_BODIES[form], CUBE | {"bodies": {"box_1": {}, "Lid": {"mass": 2, "kinematic": True}}}) == 0
    scene = assert_imported(A, B)
    assert (scene.mass.tolist(), scene.kinematic.tolist()) == ([0.4, 2], [False, True])


@pytest.mark.parametrize(
    ("content", "setup", "flags"),
    [
        (
            text(NAMES, y_up(A) * [1e3, 100, 100, 100, 1, 1, 1, 1]),
            {"time_unit": "ms", "length_unit": "cm", "up": "y"},
            (),
        ),
        (text("time,x,y,z,q0,q1,q2,q3", A[:, [0, *XYZW]]), {}, ("--quaternions", "xyzw")),
        (text("frame,x,y,z,qw,qx,qy,qz", [(i, *row[1:]) for i, row in enumerate(A)]), {}, ("--frame-rate", "120")),
        (replaced(slice(10, 28), ""), {"max_gap": 0.2}, ()),
        (TWO_BODIES["prefixes"], {"bodies": {"box_1": {}, "Lid": None}}, ()),
        (TWO_BODIES["a column"], {"bodies": {"box_1": {}, "Lid": None}}, ()),
    ],
    ids=range(6),
)
def test_what_a_file_leaves_open_can_be_stated(content, setup, flags):
    assert run(content, CUBE | setup, *flags) == 0
    assert_imported(A)


def test_a_body_may_rest_at_the_origin_or_stop_and_go_on():
    rows = np.zeros((40, 8))
    rows[:, 0], rows[:, 4] = TIMES, 1
    rows[:, 1] = np.cumsum(np.repeat([0, 0.01, 0, 0.01], [10, 10, 3, 17]))
    assert run(text(NAMES, rows), CUBE | {"floor_height": -0.05}) == 0
    assert_imported(rows)


def test_a_csv_that_nothing_describes_is_passed_over_beside_other_recordings(capsys):
    arrays = {key: [value] for key, value in CUBE.items()}
    np.savez("a.npz", positions=A[:, None, 1:4], quaternions=A[:, None, 4:], frame_rate=120, **arrays)
    Path("index.csv").write_text("file,date")
    assert main(["import", ".", "--out", "out", "--split", "test"]) == 0
    assert_imported(A)
    assert "such as index.csv, are not imported" in capsys.readouterr().err


def test_another_rate_can_be_asked_for():
    assert run(CLEAN, CUBE, "--frame-rate", "50") == 0
    assert_imported(flight(np.arange(17) / 50), frame_rate=50)


def test_folders_share_a_setup_and_a_rate(capsys):
    for path, rows in {"train/a.csv": A, "train/b.tsv": A, "test/c.csv": flight(np.arange(31) / 100)}.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text(NAMES, rows))
    Path("setup.json").write_text(json.dumps(CUBE))
    assert main(["import", ".", "--out", "out"]) == 0
    assert_imported(A[:37])
    assert "2 train, 1 test" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "setup", "cause"),
    [
        (CLEAN, None, 'setup.json beside it, or name one with --setup, such as {"shape": "cube", "mass"'),
        (CLEAN, {"shape": "cube", "mass": 1}, 'lacks friction, restitution. Add, for example, "friction": 0.2'),
        (CLEAN, CUBE | {"gravty": 3}, "nearly 'gravity'"),
        (CLEAN, CUBE | {"table": 3}, "the key 'table' is unknown"),
        (CLEAN, CUBE | {"mass": "1 kg"}, "mass must hold real numbers"),
        (CLEAN, CUBE | {"up": "x"}, "its up is 'x'"),
        (TWO_BODIES["ROS"], {"bodies": {"box_1": CUBE, "lid": CUBE}}, "lists box_1, lid, but not 'Lid'"),
        ("", CUBE, "no header"),
        (text("", A), CUBE, "no header"),
        (NAMES, CUBE, "no poses"),
        (text(NAMES, A[:2]), CUBE, "only 2 rows"),
        (text(NAMES[5:], A[:, 1:]), CUBE, "no column for the time"),
        (text("time,x,y,z,roll,pitch,yaw", A[:, :7]), CUBE, "no column for qw, qx, qy, qz"),
        (text("time,x,y,z,q0,q1,q2,q3", A), CUBE, "do not tell which is w"),
        (text("time,x,y,z,x,y,z,w", A), CUBE, "columns 2 ('x') and 5 ('x') seem to hold the same"),
        (CLEAN.replace("x,", "x [px],", 1), CUBE, "the unit of 'x [px]'"),
        (CLEAN.replace(".", ","), CUBE, "line 2 has 16 cells"),
        (replaced(slice(None), ""), CUBE, "no row has a number in the column 'x'"),
        (replaced(5, "lost"), CUBE, "line 7: 'x' is 'lost'"),
        (replaced(5, '"1,234"'), CUBE, "line 7: 'x' is '1,234', which is not a number. Other cells have a decimal"),
        (replaced(5, 1), CUBE, "line 7: its quaternion has length 2"),
        (CLEAN + ",0,0,1,1,0,0,0", CUBE, "line 42 has a pose, but no time"),
        (replaced(slice(10, 28), ""), CUBE, "no pose for 0.1583 s, between lines 11 and 30"),
        (replaced(slice(5, 33), ""), CUBE | {"max_gap": 1}, "more than half a turn"),
        (text(NAMES, [*A[:5], [A[4, 0], *A[5, 1:]], *A[6:]]), CUBE, "lines 6 and 7 have the same time"),
        (text(NAMES, [*A, *flight(TIMES + 0.001, start=1)]), CUBE, "line 42: the time goes back by 0.324 s"),
        (text(NAMES, A * [1e3, 1, 1, 1, 1, 1, 1, 1]), CUBE, "advances by 8.33333 from row to row, and states no unit"),
        (text(NAMES, A * [1, 1e3, 1e3, 1e3, 1, 1, 1, 1]), CUBE, '"length_unit"'),
        (text(NAMES, y_up(A) + [0, 0, 0, 2, 0, 0, 0, 0]), CUBE, "accelerate at (0, -10, 0)"),
        (text(NAMES, y_up(A)), CUBE, '"up" as "y" or "z"'),
    ],
    ids=range(30),
)
def test_a_file_that_cannot_be_read_gets_one_message(capsys, content, setup, cause):
    assert run(content, setup) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not Path("out").exists()
