"""The official dataset and weights, downloaded at pinned revisions and verified before use."""

from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from rigidformer_jax.data.manifest import MANIFEST, SHARED_MESH_TABLE, Manifest, Origin
from rigidformer_jax.data.splits import SEEDS, effective_limit
from rigidformer_jax.data.tables import read_meshes
from rigidformer_jax.data.writer import writing
from rigidformer_jax.engines import kubasic
from rigidformer_jax.engines.movi import variant_named
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike, sha256
from rigidformer_jax.terminal import notify


class Repository(NamedTuple):
    repo_id: str
    repo_type: str
    revision: str


class PinnedFile(NamedTuple):
    filename: str
    sha256: str


DATASET = Repository("frankzydou/RigidFormer-MOVi", "dataset", "e78514b479b11acfa5d23d28f1211d7830646ff9")
MODEL = Repository("frankzydou/RigidFormer", "model", "8f2c0a3a157b64e4b310c64a01eee6e4e7e25af6")
WEIGHTS = {
    "movi_sphere": PinnedFile(
        "rigidformer_movisphere.pth", "ffb0efc6904b5a63504a5005bb6c4df2e79e8de20641dc205885593747fcf7d9"
    ),
    "movi_a": PinnedFile("rigidformer_movia.pth", "db2e560f132933e2169ec9f90330e6b0595b3c1656684ca7f31adf95b0bc3d19"),
    "movi_b": PinnedFile("rigidformer_movib.pth", "7db1dacf8850939a6398028fea71d9d58e75eebd7fc5079e75bd8475e6acf1ec"),
}
# By name, since the client's HTTP library differs between its versions.
_NO_CONNECTION = ("ConnectError", "ConnectTimeout", "ProxyError", "OfflineModeIsEnabled")


class UnavailableError(InputError):
    """A file is not in the cache, and the hub cannot be asked for it."""


def fetch_weights(name: str, *, local_files_only: bool = False) -> Path:
    """The author's `.pth` file for a dataset, in Hugging Face's cache."""
    if name not in WEIGHTS:
        raise InputError(f"there are no official weights {name!r}. Choose one of {', '.join(WEIGHTS)}.")
    return _Fetcher(MODEL, local_files_only=local_files_only).fetch(*WEIGHTS[name])


def download_dataset(
    name: str, out: PathLike, *, limit_per_split: int | None = None, local_files_only: bool = False
) -> Path:
    """Adds the official dataset `name` to the folder `out`, unless it is there already, and returns that folder."""
    variant_named(name)
    limit, out = effective_limit(limit_per_split), Path(out)
    with writing(out, name, Origin("official", limit)) as writer:
        if writer is None:
            return out
        fetcher = _Fetcher(DATASET, local_files_only=local_files_only)
        official = Manifest.read(fetcher.fetch(MANIFEST, None).parent)

        def fetch(relative: str) -> Path:
            return fetcher.fetch(relative, official.checksum(relative))

        writer.add_meshes(kubasic.without_floor(read_meshes(fetch(SHARED_MESH_TABLE))))
        for relative in official.files:
            if relative.startswith(f"{kubasic.FOLDER_IN_DATASET}/"):
                writer.add_file(relative, fetch(relative).read_bytes())

        for split, seeds in SEEDS.items():
            shards = official.listed_files(name, split)
            if not shards:
                raise InputError(f"{official.folder / MANIFEST} lists no {split} scenes of {name}.")
            if limit is None or limit >= len(seeds):
                writer.add_scenes(split, [fetch(shard) for shard in shards])
                continue
            parts: list[pa.Table] = []
            while shards and sum(map(len, parts)) < limit:
                table = pq.ParquetFile(fetch(shards.pop(0))).read()
                parts.append(table.filter(pc.field("seed").isin(seeds[:limit])))
            writer.add_scenes(split, [pa.concat_tables(parts).sort_by("seed")])
    return out


class _Fetcher:
    """Gets one repository's files. Waiting and retrying are left to the hub's client."""

    def __init__(self, repository: Repository, *, local_files_only: bool) -> None:
        self._repository, self._local_files_only = repository, local_files_only
        self._has_connected = False

    def fetch(self, filename: str, checksum: str | None) -> Path:
        """A verified file of Hugging Face's cache. A corrupt one there is downloaded again."""
        where = {"filename": filename, **self._repository._asdict()}
        label = f"{filename} of {self._repository.repo_id}"
        cached = huggingface_hub.try_to_load_from_cache(**where)
        is_cached = isinstance(cached, str)
        if isinstance(cached, str) and (checksum is None or sha256(cached) == checksum):
            return Path(cached)

        state = f"{cached} is corrupt (its SHA-256 is wrong)" if is_cached else f"{label} is not in the cache"
        if self._local_files_only:
            raise UnavailableError(f"{state}, and only local files may be used.")
        if offline := self._connection_error(huggingface_hub.hf_hub_url(**where)):
            raise UnavailableError(f"{state}, and the hub cannot be reached ({_brief(offline)}).")
        if not filename.startswith(kubasic.FOLDER_IN_DATASET):
            notify(f"Downloading {label}.")
        try:
            if isinstance(cached, str):
                # A forced download is not retried if the hub is busy. An ordinary one waits, and only links the file.
                Path(cached).unlink(missing_ok=True)
                # Even when forced, the client would leave that link on the old content.
                Path(huggingface_hub.hf_hub_download(**where)).unlink()
            path = Path(huggingface_hub.hf_hub_download(**where, force_download=is_cached))
        except (EntryNotFoundError, HfHubHTTPError) as error:
            raise UnavailableError(
                f"{state}, and the hub does not provide it ({_brief(error.__cause__ or error)})."
            ) from None
        except Exception as error:
            raise InputError(f"the download of {label} failed ({_brief(error)}). Run the command again.") from None
        if checksum is not None and (found := sha256(path)) != checksum:
            raise InputError(
                f"{label} arrived corrupt: its SHA-256 is {found}, not {checksum}. "
                "It is not used. Run the command again."
            )
        return path

    def _connection_error(self, url: str) -> Exception | None:
        """Offline, the client would keep trying for minutes. This tries once, and only whether it can connect."""
        try:
            if not self._has_connected:
                huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            if type(error).__name__ in _NO_CONNECTION:
                return error
        self._has_connected = True
        return None


def _brief(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
