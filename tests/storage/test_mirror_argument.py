"""What `mirror=` takes. Nothing here opens a store."""

from pathlib import Path, PureWindowsPath

import pytest

from hf_safe_save import SafeAdapterSave, SafeSaveError
from hf_safe_save.checkpointing.context import checked_mirror


class CloudPath:
    def __str__(self):
        return "s3://bucket/run"

    def __fspath__(self):
        return "/cache/bucket/run"


@pytest.mark.parametrize("form", [Path, PureWindowsPath, lambda url: str(Path(url))])
@pytest.mark.parametrize(
    "url", ["s3://bucket/run?sig=hush", "sftp://me:hush@host/run", "simplecache::gs://bucket/run"]
)
def test_a_url_that_went_through_pathlib_is_refused(url, form):
    with pytest.raises(SafeSaveError, match=r"bad-argument.*pathlib\.Path") as raised:
        SafeAdapterSave(mirror=form(url))
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("url", ["hf://me/model", "hf://datasets/me/data/run", "hf://buckets-inc/model"])
def test_a_hub_repository_is_refused(url):
    with pytest.raises(SafeSaveError, match="hf://buckets/OWNER"):
        SafeAdapterSave(mirror=url)


@pytest.mark.parametrize(
    "mirror",
    [
        CloudPath(),
        PureWindowsPath("C:/runs/one"),
        "c:/runs/one",
        "./s3:/on purpose",
        "runs/12:30:/one",
        "file:///runs/one",
        "simplecache::s3://bucket/run",
        "hf://buckets/me/bucket/run",
    ],
)
def test_paths_and_proper_urls_are_taken(mirror):
    assert checked_mirror(mirror) == str(mirror)
