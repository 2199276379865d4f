import numpy as np
import pinhold
import pytest
from pinhold import _native
from pinhold._sizes import parse_size, whole


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (4096, 4096),
        (np.int32(7), 7),
        (1e9, 10**9),
        ("4096", 4096),
        ("8GiB", 8 * 2**30),
        ("512 mb", 512 * 10**6),
        ("1.5G", 3 * 2**29),
        ("2Gi", 2**31),
        (" .5 KiB\r\n", 512),
        ("8\N{NO-BREAK SPACE}GiB", 8 * 2**30),
        ("1_000 bytes", 1000),
        ("2e9", 2 * 10**9),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_a_size_is_read_exactly(size, expected):
    assert pinhold.HostAllocator(limit=size).limit == expected


def test_a_percentage_is_of_the_containers_memory():
    assert pinhold.HostAllocator(limit="25 %").limit == _native.memory()[0] // 4


@pytest.mark.parametrize(
    "size", [-1, 0, 0.5, float("nan"), "", "GiB", "-1G", "1,5G", "0.25", "8 gigs", "101%", "1e999"]
)
def test_a_bad_limit_is_named(size):
    with pytest.raises(ValueError, match=r"^limit "):
        pinhold.HostAllocator(limit=size)


@pytest.mark.parametrize("size", [True, None, [1], b"1", np.array(1.5), np.arange(2)])
def test_a_size_of_the_wrong_type_is_named(host, size):
    with pytest.raises(TypeError, match=r"^nbytes "):
        host.allocate(size)


def test_a_number_too_long_to_print_is_named():
    with pytest.raises(ValueError, match=r"^size cannot be negative"):
        parse_size(-(10**5000), "size")
    with pytest.raises(ValueError, match=r"^rank is .* from 0 to 7"):
        whole(10**5000, "rank", 0, 7)


def test_a_percentage_of_memory_that_cannot_be_read_is_refused(monkeypatch):
    monkeypatch.setattr(_native, "memory", lambda: (2**64 - 1, 2**64 - 1))
    with pytest.raises(ValueError, match=r"^limit is '25%', but .* cannot be read"):
        pinhold.HostAllocator(limit="25%")
