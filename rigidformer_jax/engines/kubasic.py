"""Facts about KuBasic, the shapes of Kubric (Greff et al., 2022). The meshes themselves are not shipped."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rigidformer_jax.errors import InputError
from rigidformer_jax.geometry.mesh import Mesh, read_mesh

FLOOR_SHAPE = "dome"
FOLDER_IN_DATASET = "assets/kubasic"
MESH_FILE = "collision_geometry.obj"
WHERE_TO_GET = (
    "The KuBasic meshes are in RigidFormer/data_generation/objects of\n"
    "https://github.com/Frank-ZY-Dou/Dynamics-Modeling, and in assets/kubasic of a downloaded dataset."
)


class Asset(NamedTuple):
    """Constants of Kubric's asset files. They come from the render mesh, so the collision mesh cannot give them."""

    mass: float
    lower: tuple[float, float, float]
    upper: tuple[float, float, float]


# In the order in which Kubric draws from them.
ASSETS = {
    "cube": Asset(0.9936, (-0.5, -0.5, -0.5), (0.5, 0.5, 0.5)),
    "cylinder": Asset(0.7808, (-0.5, -0.5, -0.5), (0.5, 0.5, 0.5)),
    "sphere": Asset(0.5225, (-0.5, -0.5, -0.5), (0.5, 0.5, 0.5)),
    "cone": Asset(0.4774, (-0.6007, -0.6007, -0.3062), (0.6007, 0.6007, 0.8997)),
    "torus": Asset(0.2627, (-0.75, -0.75, -0.15), (0.75, 0.75, 0.15)),
    "gear": Asset(0.2842, (-0.7494, -0.7494, -0.1386), (0.7494, 0.7494, 0.1386)),
    "torus_knot": Asset(0.2724, (-0.8092, -0.748, -0.3458), (0.5908, 0.7481, 0.3455)),
    "sponge": Asset(0.5476, (-0.5, -0.5, -0.5), (0.5, 0.5, 0.5)),
    "spot": Asset(0.2763, (-0.3429, -0.626, -0.5283), (0.3429, 0.6234, 0.7011)),
    "teapot": Asset(0.3227, (-0.4649, -0.7021, -0.291), (0.4649, 0.7933, 0.4412)),
    "suzanne": Asset(0.3113, (-0.7135, -0.4408, -0.6414), (0.7135, 0.4191, 0.3852)),
}

SHA256 = {
    "cube": "3cf6780cff4fe1a8156dd442cc943067e704f9436355655567acbb143a727f4e",
    "cylinder": "96ccec6bd37f843acacf690106d66c54b606f7e055f626581e04e0ce1f54965f",
    "sphere": "96a605690ddc8eda2cce2f5245537d4a8ebc3c7866f415f159fa7cd634c72307",
    "cone": "de2a2c2bc742bace10e25c78cdddddeb49c9aff5d2f82f3fd5952a09348ad171",
    "torus": "24f171da80765d3c74da06553cec7e928f20874ae8b9d43bc8e7e1db73a4b062",
    "gear": "e68f98add410359408885710c9690a4bd59778e149ee282073ae108c6cf2ea7c",
    "torus_knot": "e3957dcbb790e293ae490513266f2304b9eb908a6a2af2e5b3a1d0b51c8ecdab",
    "sponge": "a154ee2060f643e522a5f78a1016e7970f24d6e0f58afc040fe8af3927992cb0",
    "spot": "3e761ded81a8c69d5d8462b5eb8a45a4166d64f6bf53ae762a8ddabc8286a5fc",
    "teapot": "8c25f84d4eea68cdbc65dbc817480c2ad0553e72fee6a9d193091418a4d9d741",
    "suzanne": "eb145c75aab68a71616ec4a9b8c9adfc508795dc65ca736fb699e10f342920f1",
    "dome": "bd6ee564a8f8657e5e87addc83407bcabe644002d2d091ff85619c614b166825",
}


def read_kubasic(folder: Path) -> dict[str, bytes]:
    """The twelve files `<shape>/collision_geometry.obj` of `folder`, which may also be a dataset's folder."""
    if (folder / FOLDER_IN_DATASET).is_dir():
        folder = folder / FOLDER_IN_DATASET
    paths = {shape: folder / shape / MESH_FILE for shape in SHA256}
    for path in paths.values():
        if not path.is_file():
            raise InputError(f"{path} is missing. All of {', '.join(SHA256)} are needed.\n{WHERE_TO_GET}")
        if not len(read_mesh(path).faces):
            raise InputError(f"{path} has no faces, so nothing can collide with it.")
    return {shape: path.read_bytes() for shape, path in paths.items()}


def path_in_dataset(shape: str) -> str:
    return f"{FOLDER_IN_DATASET}/{shape}/{MESH_FILE}"


def without_floor(meshes: Mapping[str, Mesh]) -> dict[str, Mesh]:
    """The floor is no body, and the official table lists its vertices otherwise than its file does."""
    return {shape: mesh for shape, mesh in meshes.items() if shape != FLOOR_SHAPE}


def altered_shapes(objs: Mapping[str, bytes]) -> list[str]:
    """The shapes whose files are not KuBasic's, byte for byte."""
    return [shape for shape, obj in objs.items() if hashlib.sha256(obj).hexdigest() != SHA256[shape]]
